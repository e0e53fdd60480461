"""A long string that is being edited in place."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.store.value import INLINE_LIMIT, STRING, Value

_OVERHEAD: Final = 160


@final
class Text(Value):
    def __init__(self, data: bytearray) -> None:
        super().__init__(STRING)
        self.data = data

    def size(self) -> i64:
        return len(self.data)

    def footprint(self) -> i64:
        return len(self.data) + _OVERHEAD

    def clone(self) -> "Text":
        return Text(bytearray(self.data))

    def encoding(self) -> bytes:
        return b"raw"

    def inline(self) -> bytes | None:
        return bytes(self.data) if len(self.data) <= INLINE_LIMIT else None

    def is_gone(self) -> bool:
        return False

"""A long string that is being edited in place."""

from collections.abc import Callable
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, mypyc_attr

from shardkv.store.limits import DEFAULT_LIMITS
from shardkv.store.value import INLINE_LIMIT, STRING, Value

_OVERHEAD: Final = 160
_COPIED_BY_BYTE: Final = 32  # Up to this length, a loop is faster than assigning to a slice.
_scratch: Final = BytesWriter()


@final
@mypyc_attr(acyclic=True)
class Text(Value):
    def __init__(self, data: bytearray) -> None:
        super().__init__(STRING, DEFAULT_LIMITS)
        self.data = data

    def grow(self, size: i64) -> None:
        """Pad with zeros to at least `size` bytes."""
        if size > len(self.data):
            self.data += bytes(size - len(self.data))

    def write(self, at: i64, piece: bytes) -> None:
        size: i64 = len(piece)
        data = self.data
        if at >= len(data):
            self.grow(at)
            data += piece
        elif size > _COPIED_BY_BYTE or at + size > len(data):
            data[at : at + size] = piece
        else:
            for offset in range(size):
                data[at + offset] = piece[offset]

    def size(self) -> i64:
        return len(self.data)

    def footprint(self) -> i64:
        return len(self.data) + _OVERHEAD

    def clone(self) -> "Text":
        return Text(bytearray(self.data))

    def encoding(self) -> bytes:
        return b"raw"

    def inline(self) -> bytes | None:
        return _frozen(self.data) if len(self.data) <= INLINE_LIMIT else None

    def can_flatten(self) -> bool:
        return True

    def flatten(self) -> bytes:
        return _frozen(self.data)

    def unflattener(self) -> Callable[[bytes], object]:
        return _unflatten

    def is_gone(self) -> bool:
        return False


def _unflatten(data: bytes) -> object:
    return Text(bytearray(data))


# A string is bytes until it is edited. The functions below read either form without copying it.
String = bytes | Text


def length_of(string: String) -> i64:
    return len(string) if isinstance(string, bytes) else len(string.data)


def buffer_of(string: String) -> bytes | bytearray:
    return string if isinstance(string, bytes) else string.data


def slice_of(string: String, start: i64, end: i64) -> bytes:
    return string[start:end] if isinstance(string, bytes) else _frozen(string.data[start:end])


def byte_of(string: String, at: i64) -> i64:
    """The byte at an offset, or zero past the end."""
    if at >= length_of(string):
        return 0
    return string[at] if isinstance(string, bytes) else string.data[at]


def editable(string: String) -> Text:
    return Text(bytearray(string)) if isinstance(string, bytes) else string


def _frozen(data: bytearray) -> bytes:
    """Convert to bytes. For short data, copying twice is faster than calling `bytes`."""
    if len(data) > INLINE_LIMIT:
        return bytes(data)
    _scratch.truncate(0)
    _scratch.write(data)
    return _scratch.getvalue()

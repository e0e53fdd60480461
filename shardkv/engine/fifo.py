"""A queue on a list, since a deque's methods cost several times as much when compiled."""

from typing import Any, Final, final

from mypy_extensions import i64

_COMPACT_AT: Final = 256


@final
class Fifo:
    def __init__(self) -> None:
        self._items: list[Any] = []
        self._head: i64 = 0

    def size(self) -> i64:
        return len(self._items) - self._head

    def items(self) -> list[Any]:
        return self._items[self._head :]

    def push(self, item: Any) -> None:
        self._items.append(item)

    def pop(self) -> Any:
        items = self._items
        item = items[self._head]
        items[self._head] = None
        self._head += 1
        if self._head == len(items):
            items.clear()
            self._head = 0
        elif self._head >= _COMPACT_AT and self._head * 2 >= len(items):
            self._items = items[self._head :]
            self._head = 0
        return item

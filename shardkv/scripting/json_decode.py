"""JSON to Lua values, as cjson reads it."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.scripting.heap import ITEM_OVERHEAD, Heap, NoRoom
from shardkv.scripting.json_tokens import (
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COLON,
    COMMA,
    END,
    NULL,
    OPEN_ARRAY,
    OPEN_OBJECT,
    STRING,
    JsonError,
    Tokens,
)

_TOO_LITTLE_TO_CHECK: Final = 1024**2


@final
class _Container:
    """An array or an object whose end is still to come."""

    def __init__(self, is_object: bool) -> None:
        self.is_object = is_object
        self.closer: i64 = CLOSE_OBJECT if is_object else CLOSE_ARRAY
        self.items: list[object] = []  # an object's keys and values alternate
        self.size: i64 = 2 * ITEM_OVERHEAD

    def add(self, item: object) -> i64:
        """Returns what the item will take in Lua."""
        size: i64 = ITEM_OVERHEAD
        if isinstance(item, bytes):
            size += len(item)
        self.items.append(item)
        self.size += size
        return size

    def table(self, heap: Heap) -> object:
        items = self.items
        if not self.is_object:
            return heap.table(items, self.size)
        members: dict[object, object] = {}
        for at in range(0, len(items), 2):
            members[items[at]] = items[at + 1]
        return heap.table(members, self.size)


@final
class JsonReader:
    """It keeps a stack of its own, since a script chooses how deep a document may be."""

    def __init__(self, heap: Heap, tokens: Tokens, null: object, deepest: i64) -> None:
        self._heap = heap
        self._tokens = tokens
        self._null = null
        self._deepest = deepest
        self._open: list[_Container] = []
        self._waiting: i64 = 0  # the size of what has been read and is not in Lua yet

    def read(self) -> object:
        """Raises JsonError or NoRoom."""
        tokens = self._tokens
        value = self._innermost_value(tokens.next())
        while len(self._open):
            container = self._open[-1]
            self._reserve(container.add(value))
            token = tokens.next()
            if token == COMMA:
                value = self._innermost_value(self._past_key(container, tokens.next()))
            elif token == container.closer:
                value = self._close()
            else:
                kind = b"object" if container.is_object else b"array"
                raise tokens.unexpected(b"comma or " + kind + b" end")
        if tokens.next() != END:
            raise tokens.unexpected(b"the end")
        if isinstance(value, bytes) and not self._heap.has_room(len(value) + ITEM_OVERHEAD):
            raise NoRoom
        return value

    def _innermost_value(self, token: i64) -> object:
        """Opens containers until a value is complete."""
        tokens = self._tokens
        while token in (OPEN_ARRAY, OPEN_OBJECT):
            if len(self._open) >= self._deepest:
                words = (len(self._open) + 1, tokens.start + 1)
                raise JsonError(
                    b"Found too many nested data structures (%d) at character %d" % words
                )
            container = _Container(token == OPEN_OBJECT)
            self._open.append(container)
            self._reserve(container.size)
            token = tokens.next()
            if token == container.closer:
                return self._close()
            token = self._past_key(container, token)
        if token < STRING or token > NULL:
            raise tokens.unexpected(b"value")
        return self._null if token == NULL else tokens.value

    def _past_key(self, container: _Container, token: i64) -> i64:
        """The first token of the value in a member that starts with `token`."""
        if not container.is_object:
            return token
        tokens = self._tokens
        if token != STRING:
            raise tokens.unexpected(b"object key string")
        self._reserve(container.add(tokens.value))
        if tokens.next() != COLON:
            raise tokens.unexpected(b"colon")
        return tokens.next()

    def _close(self) -> object:
        container = self._open.pop()
        self._waiting -= container.size
        return container.table(self._heap)

    def _reserve(self, size: i64) -> None:
        """Python holds no more than Lua could take."""
        self._waiting += size
        if self._waiting > _TOO_LITTLE_TO_CHECK and not self._heap.has_room(self._waiting):
            raise NoRoom

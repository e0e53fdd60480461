"""A command's reply as Lua values, converted as Redis does."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.scripting.heap import ITEM_OVERHEAD, Heap

BULK: Final = ord("$")
INTEGER: Final = ord(":")
STATUS: Final = ord("+")
ERROR: Final = ord("-")
_ARRAY: Final = ord("*")
_MAP: Final = ord("%")
_SET: Final = ord("~")
_ATTRIBUTES: Final = ord("|")
_VERBATIM: Final = ord("=")
_DOUBLE: Final = ord(",")
_BOOLEAN: Final = ord("#")
_BIG_NUMBER: Final = ord("(")
_CARRIAGE_RETURN: Final = ord("\r")
_MINUS: Final = ord("-")
_ZERO: Final = ord("0")


@final
class ReplyReader:
    """Reads the server's own replies, so it trusts their form and their depth."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._reply = b""
        self._at: i64 = 0

    def read(self, reply: bytes) -> object:
        """Raises NoRoom if a table does not fit."""
        self._reply = reply
        self._at = 0
        try:
            return self._value()
        finally:
            self._reply = b""

    def _value(self) -> object:
        kind: i64 = self._reply[self._at]
        self._at += 1
        if kind == BULK:
            length = self._integer()
            return False if length < 0 else self._bytes(length)
        if kind == INTEGER:
            return self._integer()
        if kind in (_ARRAY, _MAP, _SET, _ATTRIBUTES):
            return self._aggregate(kind)
        if kind == _VERBATIM:
            text = self._bytes(self._integer())
            fields = self._heap.table({b"format": text[:3], b"string": text[4:]}, len(text))
            return self._heap.table({b"verbatim_string": fields}, 0)
        line = self._line()
        if kind == STATUS:
            return self._heap.table({b"ok": line}, len(line))
        if kind == ERROR:
            return self._heap.table({b"err": line, b"ignore_error_stats_update": True}, len(line))
        if kind == _DOUBLE:
            return self._heap.table({b"double": float(line)}, 0)
        if kind == _BIG_NUMBER:
            return self._heap.table({b"big_number": line}, len(line))
        return line == b"t" if kind == _BOOLEAN else None

    def _aggregate(self, kind: i64) -> object:
        start = self._at
        count = self._integer()
        if count < 0:
            return False
        if kind in (_MAP, _ATTRIBUTES):
            count *= 2
        items = [self._value() for _ in range(count)]
        size = self._at - start + count * ITEM_OVERHEAD
        if kind == _ARRAY:
            return self._heap.table(items, size)
        if kind == _ATTRIBUTES:
            return self._value()
        entries: dict[object, object] = (
            dict(zip(items[::2], items[1::2], strict=True))
            if kind == _MAP
            else dict.fromkeys(items, True)
        )
        # lupa would turn this key into a Python object.
        entries.pop(None, None)
        tag = b"map" if kind == _MAP else b"set"
        return self._heap.table({tag: self._heap.table(entries, size)}, 0)

    def _integer(self) -> i64:
        reply = self._reply
        at = self._at
        negative = reply[at] == _MINUS
        if negative:
            at += 1
        # Counting downwards reaches the most negative integer without overflow.
        value: i64 = 0
        while reply[at] != _CARRIAGE_RETURN:
            value = value * 10 - (i64(reply[at]) - _ZERO)
            at += 1
        self._at = at + 2
        return value if negative else -value

    def _bytes(self, length: i64) -> bytes:
        start = self._at
        self._at = start + length + 2
        return self._reply[start : start + length]

    def _line(self) -> bytes:
        return self._bytes(self._reply.index(b"\r\n", self._at) - self._at)

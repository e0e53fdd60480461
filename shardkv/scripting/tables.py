"""Passing nested tables from Python to Lua, within the memory limit.

Making a table through lupa takes as long as a short command. So a value is written in the
serialization format of LuaJIT's `string.buffer`, and lua/tables.lua has LuaJIT read it in one call.
"""

from typing import Final, final

from librt.strings import BytesWriter, write_f64_le, write_i32_le
from mypy_extensions import i32, i64, u8

from shardkv.protocol.spans import write_span
from shardkv.scripting.lua_memory import SMALL, LuaMemory, NoRoom
from shardkv.scripting.outcomes import SERIALIZED, WITH_HOLES

# The format's tags. A string's is STRING plus its length.
NIL: Final = 0
FALSE: Final = 1
TRUE: Final = 2
NULL: Final = 3  # cjson.null
NUMBER: Final = 7
MAP: Final = 9
ARRAY: Final = 12
STRING: Final = 32
# A tag or a count takes one byte if it is below TWO_BYTES. FIVE_BYTES comes before a 32-bit one.
TWO_BYTES: Final = 0xE0
FIVE_BYTES: Final = 0xFF

BY_NAME: Final = {b"NULL": NULL, b"MAP": MAP, b"ARRAY": ARRAY}

# The most that Lua's memory grows by, besides a string's bytes. Those count twice, since Lua holds
# the serialized form until it has read it.
_VALUE_COST: Final = 32
_STRING_COST: Final = 80
_TABLE_COST: Final = 160
_LONGEST_SERIALIZED: Final = 2**31 - 1024


@final
class Builder:
    """Serializes values. A table's header is followed by its items, or by its keys and values.

    Any method may raise NoRoom.
    """

    def __init__(self, memory: LuaMemory) -> None:
        self._memory = memory
        self._out = BytesWriter()
        self._has_nil = False
        self._cost: i64 = 0
        self._room: i64 = SMALL  # Lua's memory is measured when the cost passes this.

    def add_nil(self) -> None:
        self._add_tag(NIL)
        self._has_nil = True

    def add_null(self) -> None:
        self._add_tag(NULL)

    def add_boolean(self, value: bool) -> None:
        self._add_tag(i64(TRUE) if value else i64(FALSE))

    def add_number(self, number: float) -> None:
        self._add_tag(NUMBER)
        write_f64_le(self._out, number)

    def add_text(self, text: bytes) -> None:
        self.add_span(text, 0, len(text))

    def add_span(self, data: bytes, start: i64, end: i64) -> None:
        """Add `data[start:end]` as a string."""
        size = end - start
        self._take_room(2 * size + _STRING_COST)
        out = self._out
        if STRING + size < TWO_BYTES:
            out.append(u8(STRING + size))
        else:
            out.append(FIVE_BYTES)
            write_i32_le(out, i32(STRING + size))
        write_span(out, data, start, end)

    def begin_array(self, size: i64) -> i64:
        """Returns the position for `set_size`."""
        return self._begin_table(ARRAY, size + 1)  # The count includes the unused index 0.

    def begin_map(self, size: i64) -> i64:
        return self._begin_table(MAP, size)

    def set_size(self, position: i64, size: i64) -> None:
        """Correct the size with which a table was begun."""
        out = self._out
        count = size + 1 if out[position] == ARRAY else size
        for offset in range(i64(4)):
            out[position + 2 + offset] = u8(count >> 8 * offset & 0xFF)

    def finish(self) -> tuple[bytes, int]:
        """What Python returns to Lua (see outcomes.py), if one value has been added."""
        return self._out.getvalue(), WITH_HOLES if self._has_nil else SERIALIZED

    def _begin_table(self, tag: i64, count: i64) -> i64:
        self._take_room(_TABLE_COST)
        out = self._out
        position: i64 = len(out)
        out.append(u8(tag))
        out.append(FIVE_BYTES)
        # A larger count is never met: the input or the room runs out first.
        write_i32_le(out, i32(count & 0x7FFFFFFF))
        return position

    def _add_tag(self, tag: i64) -> None:
        self._take_room(_VALUE_COST)
        self._out.append(u8(tag))

    def _take_room(self, size: i64) -> None:
        self._cost += size
        if self._cost > self._room:
            self._measure_room()

    def _measure_room(self) -> None:
        self._room = min(self._memory.room_for(self._cost), i64(_LONGEST_SERIALIZED))
        if self._cost > self._room:
            raise NoRoom

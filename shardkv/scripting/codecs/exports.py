"""The Python functions that Lua's cjson, cmsgpack and struct libraries call."""

from typing import final

from librt.strings import read_f32_be, read_f64_be
from mypy_extensions import i64

from shardkv.scripting.codecs import json_quote, msgpack_decode
from shardkv.scripting.codecs.json_decode import read_json
from shardkv.scripting.codecs.json_tokens import Tokens
from shardkv.scripting.lua_memory import ITEM_OVERHEAD, LuaMemory
from shardkv.scripting.outcomes import SEVERAL
from shardkv.scripting.tables import Builder
from shardkv.scripting.watchdog import Watchdog


@final
class Codecs:
    def __init__(self, memory: LuaMemory, watchdog: Watchdog) -> None:
        self._memory = memory
        self._watchdog = watchdog
        self._null: object = None
        self._deepest: i64 = 0
        self._lenient = False

    def set_json_null(self, null: object) -> None:
        self._null = null

    def configure_json(self, deepest: i64, lenient: bool) -> None:
        self._deepest = deepest
        self._lenient = lenient

    def decode_json(self, text: bytes) -> object:
        try:
            out = Builder(self._memory)
            read_json(Tokens(text, self._lenient, self._null, out), out, self._deepest)
            return out.only_value()
        except BaseException as fault:
            return self._watchdog.answer_for(fault)

    def quote_json(self, text: bytes) -> object:
        """Returns None if Lua has no room for the result."""
        size = json_quote.quoted_size(text)
        if not self._memory.has_room(size + ITEM_OVERHEAD):
            return None
        try:
            return json_quote.quoted(text, size)
        except MemoryError:
            return None

    def decode_msgpack(self, data: bytes, at: i64 = 0, limit: i64 = -1) -> object:
        """Decode up to `limit` values, or all if it is negative.

        With no limit, a single value is returned as it is. Otherwise the result is a table of the
        values, SEVERAL, their count, and the offset of the remaining data or -1.
        """
        try:
            out = Builder(self._memory)
            count: i64 = 0
            while at < len(data) and count != limit:
                at = msgpack_decode.read_value(data, at, out)
                count += 1
            if count == 1 and limit < 0:
                return out.only_value()
            out.make_array(count)
            return out.only_value(), SEVERAL, count, at if at < len(data) else i64(-1)
        except BaseException as fault:
            return self._watchdog.answer_for(fault)

    def unpack_float(self, data: bytes) -> float:
        return read_f32_be(data, 0) if len(data) == 4 else read_f64_be(data, 0)

"""The Python functions that Lua's cjson, cmsgpack and struct libraries call."""

from typing import Final, final

from librt.strings import read_f32_be, read_f64_be
from mypy_extensions import i64

from shardkv.scripting.codecs import json_quote, msgpack_decode
from shardkv.scripting.codecs.json_decode import read_json
from shardkv.scripting.codecs.json_tokens import Tokens
from shardkv.scripting.lua_memory import ITEM_OVERHEAD, LuaMemory, NoRoom
from shardkv.scripting.tables import Builder
from shardkv.scripting.watchdog import Watchdog

_LONG_INPUT: Final = 4096


@final
class Codecs:
    def __init__(self, memory: LuaMemory, watchdog: Watchdog) -> None:
        self._memory = memory
        self._watchdog = watchdog
        self._deepest: i64 = 0
        self._lenient = False

    def configure_json(self, deepest: i64, lenient: bool) -> None:
        self._deepest = deepest
        self._lenient = lenient

    def decode_json(self, text: bytes) -> object:
        try:
            out = self._builder_for(text)
            read_json(Tokens(text, self._lenient, out), out, self._deepest)
            return out.finish()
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

    def decode_msgpack(self, data: bytes) -> object:
        """The value in the data or, unless there is just one, what `decode_msgpack_from` gives."""
        try:
            out = self._builder_for(data)
            if len(data) and msgpack_decode.read_value(data, 0, out) == len(data):
                return out.finish()
        except BaseException as fault:
            return self._watchdog.answer_for(fault)
        return self.decode_msgpack_from(data, 0, len(data))

    def decode_msgpack_from(self, data: bytes, at: i64, limit: i64) -> object:
        """An array of up to `limit` values, their count, and the offset of the rest or -1."""
        try:
            out = self._builder_for(data)
            array = out.begin_array(0)
            count: i64 = 0
            while at < len(data) and count != limit:
                at = msgpack_decode.read_value(data, at, out)
                count += 1
            out.set_size(array, count)
            return *out.finish(), count, at if at < len(data) else i64(-1)
        except BaseException as fault:
            return self._watchdog.answer_for(fault)

    def unpack_float(self, data: bytes) -> float:
        return read_f32_be(data, 0) if len(data) == 4 else read_f64_be(data, 0)

    def _builder_for(self, data: bytes) -> Builder:
        """Long input takes few of Lua's instructions, so the hook would be slow to see a kill."""
        if len(data) > _LONG_INPUT and self._watchdog.must_stop():
            raise NoRoom  # `answer_for` reports the stop, whatever is raised.
        return Builder(self._memory)

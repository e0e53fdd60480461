"""Redis's Lua 5.1 as source that means the same to LuaJIT.

LuaJIT accepts more than Lua 5.1 does: `goto`, `!=`, `+=`, and literals such as `1LL` that would
load its foreign function interface. So Lua 5.1's own parser judges each text first, which also
gives syntax errors Redis's words. Nothing that it compiles is ever run.

What it accepts is then rewritten, on the same lines, where LuaJIT would read it differently:

- In a string, Lua 5.1 drops the backslash of an escape that it does not know, such as `\\x`.
- A function with `...` has a local variable `arg`.
- The length of `{...}` counts the nils before its last value.
- A hexadecimal number or an exponent ends before `..`.
- A library function that is called in a `return` statement can name the line in its errors.
  LuaJIT drops the caller's frame in every tail call, and Lua 5.1 only in those to Lua functions.
"""

import re
from typing import Any, Final, final

from shardkv.scripting.lua_memory import SMALL, NoRoom
from shardkv.scripting.outcomes import BadInput

# The global functions that rewritten source calls. lua/globals.lua defines them.
PASS: Final = b"__shardkv_pass"
LIST: Final = b"__shardkv_list"
ARG: Final = b"__shardkv_arg"

_LONG_BRACKETS: Final = rb"\[(?P<%b>=*+)\[.*?\](?P=%b)\]"
_COMMENT: Final = rb"--(?:" + _LONG_BRACKETS % (b"level", b"level") + rb"|[^\r\n]*+)"
_LIBRARY_FUNCTION: Final = (
    rb"(?:redis|cjson|cmsgpack|struct|bit|string|table|math|coroutine)\.\w++"
    rb"|assert|collectgarbage|error|i?pairs|load(?:string)?|next|raw[gs]et|select|setmetatable"
    rb"|tonumber|tostring|unpack"
    rb"|(?:[\w.\[\]]++|\([^()]*+\)):(?:byte|find|format|g?match|g?sub|len|lower|rep|reverse|upper)"
)
_TOKEN: Final = re.compile(
    rb"""(?=[-\["'\d.{};defiru])(?:"""  # Looking at one byte first makes the search much faster.
    rb"""(?P<string>"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')"""
    rb"|(?P<function>\bfunction\b(?:[^-).]++|(?P<dots>\.\.\.)|\.|"
    + _COMMENT.replace(b"level", b"inner")
    + rb")*\))"
    rb"|(?P<list>(?:(?<=[=(,#])|(?<=[=(,] )|(?<=\breturn ))"
    rb"\{[ ]*+\.\.\.[ ]*+\}(?!\s*+[-(]))"
    rb"|(?P<open>\b(?:do|if|repeat)\b|\{)|(?P<close>\b(?:end|until)\b|\})"
    rb"|(?P<separator>\belse(?:if)?\b|;)|(?P<vararg>\.\.\.)"
    rb"|(?P<command>\breturn(?=\s++redis\.p?call\())"
    rb"|(?P<tail>\breturn(?=\s++(?:" + _LIBRARY_FUNCTION + rb""")\s*+[("'{]))"""
    rb"|(?P<number>\b\d[\d.]*+(?:[eE][-+]?)?\w*+(?=\.))"
    rb"|" + _COMMENT + rb"|" + _LONG_BRACKETS % (b"equals", b"equals") + rb")",
    re.DOTALL,
)
_ESCAPE: Final = re.compile(rb"""(\\[abfnrtv\\"'\r\n\d])|\\(.)""", re.DOTALL)
_NAMES_ARG: Final = re.compile(rb"\barg\b")


@final
class Dialect:
    def __init__(self, memory_limit: int) -> None:
        from lupa import lua51

        self._parser: Any = lua51.LuaRuntime(encoding=None, max_memory=memory_limit)
        self._syntax_error: type[Exception] = lua51.LuaSyntaxError
        self._memory_error: type[Exception] = lua51.LuaMemoryError

    def translate(self, source: bytes, chunk_name: bytes) -> bytes:
        """Raises BadInput with Lua's message, or NoRoom."""
        # Both parsers take a text for bytecode if its first byte is an escape character.
        source = b" " + source
        try:
            self._parser.compile(source, name=chunk_name)
        except self._syntax_error as error:
            raise BadInput(error.args[0]) from None
        except self._memory_error:
            raise NoRoom from None
        finally:
            if len(source) > SMALL:
                self._parser.gccollect()
        return _rewrite(source)


@final
class _Block:
    """A function, a table constructor or a statement's body that has not been closed yet."""

    def __init__(self, function: "_Function") -> None:
        self.function = function
        self.in_return = False  # whether a call of PASS awaits its closing parenthesis


@final
class _Function:
    def __init__(self, has_dots: bool, body_start: int, first_piece: int) -> None:
        self.has_dots = has_dots
        self.uses_dots = False
        self.body_start = body_start
        self.first_piece = first_piece

    def declare_arg(self, pieces: list[bytes]) -> None:
        value = b"nil" if self.uses_dots else ARG + b"(...)"
        pieces[self.first_piece] += b" local arg = %b;" % value


def _rewrite(source: bytes) -> bytes:
    """The source must be valid Lua 5.1."""
    pieces: list[bytes] = []
    blocks = [_Block(_Function(False, 0, 0))]
    copied = 0
    for token in _TOKEN.finditer(source):
        kind, text, block = token.lastgroup, token[0], blocks[-1]
        pieces.append(source[copied : token.start()])
        copied = token.end()
        if kind == "string":
            if b"\\" in text:
                text = _ESCAPE.sub(rb"\1\2", text)
        elif kind == "function":
            blocks.append(_Block(_Function(token["dots"] is not None, copied, len(pieces))))
        elif kind == "open":
            blocks.append(_Block(block.function))
        elif kind == "close" or kind == "separator":
            if block.in_return:
                text, block.in_return = b") " + text, False
            if kind == "close":
                function = blocks.pop().function
                has_arg = function.has_dots and function is not blocks[-1].function
                if has_arg and _NAMES_ARG.search(source, function.body_start, copied):
                    function.declare_arg(pieces)
        elif kind == "vararg":
            block.function.uses_dots = True
        elif kind == "list":
            text, block.function.uses_dots = LIST + b"(...)", True
        elif kind == "command":
            # `nil or f()` is no tail call either. It is cheaper than PASS, but keeps only one
            # result.
            text = b"return nil or"
        elif kind == "tail":
            text, block.in_return = b"return %b(" % PASS, True
        elif kind == "number":
            text += b" "
        pieces.append(text)
    pieces.append(source[copied:])
    if blocks[0].in_return:
        pieces.append(b"\n)")
    return b"".join(pieces)

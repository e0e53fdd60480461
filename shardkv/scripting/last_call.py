"""A script that ends in `return redis.call(...)` leaves that command to Python.

The command then needs no call out of Lua, and its reply goes to the client without becoming
Lua values and back.
"""

import re
import secrets
from typing import Final

from mypy_extensions import i64

from shardkv.protocol.reply import ARRAY, BULK, Reply
from shardkv.scripting import replies
from shardkv.scripting.results import write_value
from shardkv.scripting.source import COMMENT_OR_STRING

# Of the function in lua/redis.lua that hands the command over. No script can name it.
NAME: Final = b"last_call_" + secrets.token_hex(16).encode()

# A `return` in a function may not end the script. With the other words, `redis` may be something
# else, or replies may be in RESP3.
_TOKEN: Final = re.compile(
    rb"(?P<doubt>\b(?:function|setresp|load|loadstring|_G|redis(?!\.))\b)"
    rb"|(?P<call>\breturn[ \t]++redis\.call\((?=\s*+[^\s)-]))"
    rb"|(?P<open>\()|(?P<close>\)(?P<last>(?=\s*+(?:;|\Z|(?:end|else|elseif|until)\b)))?)|"
    + COMMENT_OR_STRING,
    re.DOTALL,
)
_LINE_END: Final = re.compile(rb"\r\n?|\n\r?")
_EXACT_INTEGER_LINE: Final = 18  # a double holds any 15 digits


def delegate(source: bytes) -> bytes:
    """The same script on the same lines, with each such `redis.call` replaced."""
    if b"redis.call(" not in source:
        return source
    pieces: list[bytes] = []
    copied, line, depth = 0, 1, 0
    call: re.Match[bytes] | None = None
    for token in _TOKEN.finditer(source):
        if token["doubt"]:
            return source
        if token["call"]:
            call, depth = token, 1
        elif token["open"]:
            depth += 1
        elif token["close"]:
            depth -= 1
            if depth == 0 and call is not None:
                if token["last"] is not None:
                    pieces.append(source[copied : call.start()])
                    line += len(_LINE_END.findall(pieces[-1]))
                    pieces.append(b"return %b(%d," % (NAME, line))
                    copied = call.end()
                call = None
    return b"".join(pieces) + source[copied:]


def relay(encoded: bytes, reply: Reply) -> None:
    """Copies a reply in RESP2 with the changes that a trip through Lua makes."""
    copied: i64 = 0
    at: i64 = 0
    while at < len(encoded):
        start = at
        kind = i64(encoded[at])
        if kind not in (BULK, ARRAY, replies.INTEGER):
            at = replies.line_end(encoded, at) + 2
            continue
        number, at = replies.read_integer(encoded, at + 1)
        if kind == replies.INTEGER:
            if at - start > _EXACT_INTEGER_LINE:
                reply.raw(encoded[copied:start])
                write_value(reply, float(number), False)
                copied = at
        elif number < 0:
            reply.raw(encoded[copied:start])
            reply.null()
            copied = at
        elif kind == BULK:
            at += number + 2
    reply.raw(encoded[copied:] if copied else encoded)

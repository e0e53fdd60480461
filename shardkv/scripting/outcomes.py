"""What Python answers to Lua: a value alone, or a value and one of these outcomes."""

from typing import Final

from shardkv.protocol.errors import ReplyError

OK: Final = 1
STATUS: Final = 2
ERROR: Final = 3
BAD_WORDS: Final = 4
NO_ROOM: Final = 5
STOPPED: Final = 6
SEVERAL: Final = 7

BY_NAME: Final = {
    b"OK": OK,
    b"STATUS": STATUS,
    b"ERROR": ERROR,
    b"BAD_WORDS": BAD_WORDS,
    b"NO_ROOM": NO_ROOM,
    b"SEVERAL": SEVERAL,
}


class BadInput(ReplyError):
    """Its text has no code, and becomes an error at the script's line."""


class BadWords(ReplyError):
    """The arguments of redis.call are no command."""

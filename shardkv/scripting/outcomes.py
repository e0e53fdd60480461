"""The codes with which Python functions tell Lua how a call went.

A plain value is returned alone. Anything else is returned as a value followed by one of these
codes.
"""

from typing import Final

from shardkv.protocol.errors import ReplyError

OK: Final = 1
STATUS: Final = 2
ERROR: Final = 3
BAD_WORDS: Final = 4
NO_ROOM: Final = 5
STOPPED: Final = 6
SERIALIZED: Final = 7  # See tables.py.
WITH_HOLES: Final = 8  # The same, with a nil somewhere.

BY_NAME: Final = {
    b"OK": OK,
    b"STATUS": STATUS,
    b"ERROR": ERROR,
    b"BAD_WORDS": BAD_WORDS,
    b"NO_ROOM": NO_ROOM,
    b"SERIALIZED": SERIALIZED,
    b"WITH_HOLES": WITH_HOLES,
}


class BadInput(ReplyError):
    """Becomes a Lua error at the script's line. Its text has no code such as ERR."""


class BadWords(ReplyError):
    """The arguments of redis.call cannot be converted to a command."""

"""How far a worker has applied a master's stream, as its log records it.

A position is an ECHO in the same batch as the writes that it covers. So a crash keeps both or
neither, and the log stays a series of commands that Redis could replay.
"""

from typing import Final

from shardkv.formats.errors import FormatError

# The master's replication id, the offset in its stream, and the db that is selected there.
Position = tuple[bytes, int, int]

_PREFIX: Final = b"position"


def encode_position(scope: bytes, position: Position | None) -> bytes:
    """None says that the dbs no longer match any master's stream."""
    if position is None:
        return _PREFIX + b":" + scope
    return b"%b:%b:%b:%d:%d" % (_PREFIX, scope, position[0], position[1], position[2])


def decode_position(text: bytes) -> tuple[bytes, Position | None]:
    fields = text.split(b":")
    if fields[0] == _PREFIX and len(fields) == 2:
        return fields[1], None
    if fields[0] == _PREFIX and len(fields) == 5 and fields[3].isdigit() and fields[4].isdigit():
        return fields[1], (fields[2], int(fields[3]), int(fields[4]))
    raise FormatError("corrupt: an ECHO holds no replication position")

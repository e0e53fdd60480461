"""What only shardkv understands in a replication stream, sent as PUBLISH so that Redis can follow.

The message is a msgpack list whose first item is a tenant's name. No client may publish on these
channels, and they count only in the stream of a master that is shardkv.
"""

from typing import Any, Final

import msgpack

from shardkv.formats.errors import FormatError

RESERVED: Final = b"__shardkv__:"
TENANT_CHANNEL: Final = RESERVED + b"tenant"  # Then its dbs and options, or nothing once deleted.
FUNCTION_CHANNEL: Final = RESERVED + b"function"  # Then the arguments of FUNCTION.
MESSAGE_CHANNEL: Final = RESERVED + b"message"  # Then PUBLISH or SPUBLISH, a channel and a message.


def pack_fields(fields: list[Any]) -> bytes:
    packed: bytes = msgpack.packb(fields, unicode_errors="surrogateescape")
    return packed


def unpack_fields(message: bytes) -> list[Any]:
    try:
        fields = msgpack.unpackb(message, unicode_errors="surrogateescape")
    except (ValueError, TypeError):
        fields = None
    if not isinstance(fields, list) or not fields or not isinstance(fields[0], bytes):
        raise FormatError("a message on a reserved channel is malformed")
    return fields


def unpack_words(message: bytes) -> list[bytes]:
    fields = unpack_fields(message)
    if not all(isinstance(field, bytes) for field in fields):
        raise FormatError("a message on a reserved channel is malformed")
    return fields

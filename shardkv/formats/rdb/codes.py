"""The versions, value types and opcodes of the RDB format."""

from typing import Final

from mypy_extensions import i64

HEADER_SIZE: Final = 9
REDIS_MAGIC: Final = b"REDIS"
VALKEY_MAGIC: Final = b"VALKEY"

FIRST_CHECKSUM_VERSION: Final = 5
USUAL_VERSION: Final = 11  # Redis 7.2 and later read it, and so does Valkey
FIELD_DEADLINE_VERSION: Final = 12
REDIS_8_STREAM_VERSION: Final = 14
NEWEST_REDIS_VERSION: Final = 14
VALKEY_VERSION: Final = 80

TYPE_STRING: Final = 0
TYPE_LIST: Final = 1
TYPE_SET: Final = 2
TYPE_ZSET_TEXT: Final = 3
TYPE_HASH: Final = 4
TYPE_ZSET: Final = 5
TYPE_MODULE_OLD: Final = 6
TYPE_MODULE: Final = 7
TYPE_HASH_ZIPMAP: Final = 9
TYPE_LIST_ZIPLIST: Final = 10
TYPE_SET_INTSET: Final = 11
TYPE_ZSET_ZIPLIST: Final = 12
TYPE_HASH_ZIPLIST: Final = 13
TYPE_LIST_ZIPLISTS: Final = 14
TYPE_HASH_LISTPACK: Final = 16
TYPE_ZSET_LISTPACK: Final = 17
TYPE_LIST_NODES: Final = 18
TYPE_SET_LISTPACK: Final = 20
TYPE_STREAM: Final = 21
TYPE_VALKEY_HASH_DEADLINES: Final = 22
TYPE_HASH_DEADLINES: Final = 24
TYPE_HASH_LISTPACK_DEADLINES: Final = 25
TYPE_REDIS_8_STREAM: Final = 27
TYPE_ARRAY: Final = 28
STREAM_TYPES: Final = (15, 19, TYPE_STREAM, 26, TYPE_REDIS_8_STREAM)

FIRST_OPCODE: Final = 0xF3
OP_KEY_METADATA: Final = 0xF3  # in Redis
OP_SLOT_IMPORT: Final = 0xF3  # in Valkey
OP_SLOT_SIZES: Final = 0xF4
OP_FUNCTION: Final = 0xF5
OP_MODULE_DATA: Final = 0xF7
OP_IDLE: Final = 0xF8
OP_FREQUENCY: Final = 0xF9
OP_AUXILIARY: Final = 0xFA
OP_TABLE_SIZES: Final = 0xFB
OP_DEADLINE: Final = 0xFC
OP_DEADLINE_SECONDS: Final = 0xFD
OP_SELECT: Final = 0xFE
OP_END: Final = 0xFF


def is_known_version(version: int) -> bool:
    return version <= NEWEST_REDIS_VERSION or version == VALKEY_VERSION


def version_for(rdb_type: i64) -> i64:
    """The oldest version that shardkv can write a value of this type in."""
    if rdb_type == TYPE_HASH_DEADLINES:
        return FIELD_DEADLINE_VERSION
    return REDIS_8_STREAM_VERSION if rdb_type == TYPE_REDIS_8_STREAM else USUAL_VERSION


def header_for(version: int) -> bytes:
    return REDIS_MAGIC + b"%04d" % version

"""Conditions on a string's value or digest, and the deletions that depend on them."""

from typing import Final

from xxhash import xxh3_64_hexdigest

from shardkv.engine.call import Call
from shardkv.engine.command import FAST, READONLY, WRITE
from shardkv.engine.keyspec import key, varying_key
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import ReplyError, wrong_arity
from shardkv.store.value import MISSING, STRING

command: Final = Family("string", "string")

COMPARISONS: Final = "IFEQ value | IFNE value | IFDEQ digest | IFDNE digest"
_DIGEST_SIZE: Final = 16


def satisfies(value: bytes | None, comparison: bytes, operand: bytes) -> bool:
    """Whether a value passes IFEQ, IFNE, IFDEQ or IFDNE. A missing value equals nothing."""
    if comparison == b"IFEQ":
        return value is not None and value == operand
    if comparison == b"IFNE":
        return value is None or value != operand
    if comparison != b"IFDEQ" and comparison != b"IFDNE":
        raise ReplyError(b"ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE")
    if value is not None and len(operand) != _DIGEST_SIZE:
        raise ReplyError(b"ERR must be exactly 16 hexadecimal characters")
    is_equal = value is not None and _digest_of(value) == operand.lower()
    return is_equal == (comparison == b"IFDEQ")


def _digest_of(value: bytes) -> bytes:
    return xxh3_64_hexdigest(value).encode()


@command(
    "DIGEST key",
    "Returns a string's XXH3 hash, for IFDEQ and IFDNE.",
    arity=2,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def digest(call: Call) -> None:
    value = call.db.string(call.args[0])
    call.reply.bulk_or_null(None if value is None else _digest_of(value))


def _delex_access(args: list[bytes]) -> list[tuple[int, str]]:
    return [(1, "RW delete" if len(args) > 1 else "RM delete")]


@command(
    f"DELEX key [{COMPARISONS}]",
    "Deletes a key, or a string only if it passes a comparison.",
    arity=-2,
    flags=WRITE | FAST,
    keys=varying_key("RW delete", _delex_access),
)
def delex(call: Call) -> None:
    args = call.args
    if len(args) == 1:
        _delete_if(call, True)
        return
    if len(args) != 3:
        raise wrong_arity(call.command.name)
    kind = call.db.kind(args[0])
    if kind != MISSING and kind != STRING:
        raise ReplyError(b"ERR Key should be of string type if conditions are specified")
    value = call.db.string(args[0])
    _delete_if(call, value is not None and satisfies(value, upper_case(args[1]), args[2]))


@command(
    "DELIFEQ key value",
    "Deletes a string if it has this value.",
    arity=3,
    flags=WRITE | FAST,
    keys=key("RM delete"),
)
def delifeq(call: Call) -> None:
    _delete_if(call, satisfies(call.db.string(call.args[0]), b"IFEQ", call.args[1]))


def _delete_if(call: Call, wanted: bool) -> None:
    deleted = wanted and call.db.delete(call.args[0])
    if deleted:
        call.log(b"DEL", call.args[:1])
    call.reply.integer(1 if deleted else 0)

"""Whole dbs over the wire: SYNC, DUMPDB, DUMPALL and RESTOREDB."""

from shardkv.commands.admin.server import ServerCall, Transfer
from shardkv.engine.argspec import ALL_DBS
from shardkv.engine.call import Call
from shardkv.engine.client import CLOSING
from shardkv.engine.command import (
    ADMIN,
    ANY_TIME,
    BUSY_OK,
    CONNECTION,
    NO_MULTI,
    NO_SCRIPT,
    OWN,
    READONLY,
    SERVER,
    TAKES_SOCKET,
    WRITE,
)
from shardkv.engine.registry import Family
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int_between

command = Family("server", scope=SERVER)
_FLAGS = TAKES_SOCKET | NO_SCRIPT | NO_MULTI


def _transfer_of(call: ServerCall) -> Transfer:
    assert call.transfer is not None
    return call.transfer


@command(
    "REPLCONF [option value ...]",
    "Accepts what `redis-cli --rdb` sends before SYNC, and turns a replica away.",
    arity=-1,
    flags=ADMIN | NO_SCRIPT | ANY_TIME | BUSY_OK,
    scope=CONNECTION,
    in_tenant=OWN,
)
def replconf(call: Call) -> None:
    if len(call.args) % 2:
        raise ReplyError(SYNTAX)
    for option in call.args[::2]:
        if option.lower() == b"listening-port":
            # A replica would ignore the error, go on to SYNC, and then never hear of a write.
            call.client.mode |= CLOSING
            raise ReplyError(b"ERR shardkv does not support replicas")
        if option.lower() not in (b"capa", b"rdb-only"):
            raise ReplyError(b"ERR Unrecognized REPLCONF option: " + option[:128])
    call.reply.ok()


@command(
    "SYNC",
    "Sends one RDB file of every db, then closes the connection.",
    arity=1,
    flags=ADMIN | _FLAGS,
    dbs=ALL_DBS,
)
async def sync(call: ServerCall) -> None:
    await _transfer_of(call).send_rdb(None, framed=False)


@command(
    "DUMPALL",
    "Sends one RDB file of every db in pieces, then closes the connection.",
    arity=1,
    flags=ADMIN | _FLAGS,
    dbs=ALL_DBS,
    every_key="access",
    implies=lambda args: [b"sync"],
)
async def dumpall(call: ServerCall) -> None:
    await _transfer_of(call).send_rdb(None, framed=True)


@command(
    "DUMPDB",
    "Sends an RDB file of the selected db in pieces, then closes the connection.",
    arity=1,
    flags=READONLY | _FLAGS,
    categories="keyspace dangerous",
    every_key="access",
    implies=lambda args: [b"dump"],
)
async def dumpdb(call: ServerCall) -> None:
    await _transfer_of(call).send_rdb(call.client.db, framed=True)


def _implied_by_restoredb(args: list[bytes]) -> list[bytes]:
    replaces = any(arg.upper() == b"REPLACE" for arg in args)
    return [b"restore", b"flushdb"] if replaces else [b"restore"]


@command(
    "RESTOREDB size [FROM db] [REPLACE]",
    "Takes an RDB file and makes one of its dbs the selected db, then closes the connection.",
    arity=-2,
    flags=WRITE | _FLAGS,
    categories="keyspace dangerous",
    every_key="update",
    implies=_implied_by_restoredb,
)
async def restoredb(call: ServerCall) -> None:
    size = parse_int_between(call.args[0], 0, INT64_MAX)
    from_db, replace = None, False
    words = iter(call.args[1:])
    for word in words:
        if word.upper() == b"REPLACE":
            replace = True
        elif word.upper() == b"FROM":
            from_db = parse_int_between(next(words, b""), 0, INT64_MAX)
        else:
            raise ReplyError(SYNTAX)
    call.reply.tree(await _transfer_of(call).restore(call.client.db, size, from_db, replace))

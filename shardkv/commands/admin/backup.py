"""Whole dbs and tenants over the wire: the DUMP and RESTORE commands, and TENANT's."""

from dataclasses import replace
from functools import partial

from shardkv.commands.admin.server import Selection, ServerCall, Transfer, Upload
from shardkv.commands.scripts.functions import prepare_libraries
from shardkv.config.tenant import Tenant
from shardkv.config.tenant_options import check_name
from shardkv.config.text import to_text
from shardkv.engine.argspec import ALL_DBS
from shardkv.engine.client import client_from
from shardkv.engine.command import (
    ADMIN,
    NO_MULTI,
    NO_SCRIPT,
    OWN,
    READONLY,
    REFUSED,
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


def _own(call: ServerCall, db: int | None) -> Selection:
    """That db of the client's own namespace, or all of it."""
    return Selection(call.tenant, db, by_tenant=call.tenant is not None)


def _of_tenant(call: ServerCall, options: dict[bytes, bytes]) -> Selection:
    """The tenant that a subcommand of TENANT names, or one of its dbs."""
    name = _tenant_name(call.args[1])
    tenant = call.server.tenants.named(name)
    if tenant is None:
        raise ReplyError(b"ERR there is no tenant " + name.encode())
    if b"DB" not in options:
        return Selection(tenant, None, by_tenant=False)
    number = _number(options[b"DB"])
    if number >= len(tenant.dbs):
        raise ReplyError(b"ERR tenant %b has no db %d" % (name.encode(), number))
    return Selection(tenant, tenant.dbs[number], by_tenant=False)


def _tenant_name(word: bytes) -> str:
    try:
        return check_name(to_text(word))
    except ValueError as error:
        raise ReplyError(f"ERR {error}".encode()) from None


def _number(word: bytes) -> int:
    return parse_int_between(word, 0, INT64_MAX)


def _options(args: list[bytes], *known: bytes) -> dict[bytes, bytes]:
    """Each option but REPLACE takes a value."""
    options = {}
    words = iter(args)
    for word in words:
        if word.upper() not in known:
            raise ReplyError(SYNTAX)
        options[word.upper()] = b"" if word.upper() == b"REPLACE" else next(words, b"")
    return options


async def _restore(
    call: ServerCall, selection: Selection, size: bytes, options: dict[bytes, bytes]
) -> None:
    if b"FROM" in options and selection.db is None:
        raise ReplyError(b"ERR FROM needs DB")
    if b"FROMTENANT" in options and selection.tenant is None:
        raise ReplyError(b"ERR FROMTENANT needs a tenant to restore into")
    upload = Upload(
        _number(size),
        _number(options[b"FROM"]) if b"FROM" in options else None,
        _tenant_name(options[b"FROMTENANT"]) if b"FROMTENANT" in options else None,
        b"REPLACE" in options,
    )
    prepare = partial(prepare_libraries, _inside(call, selection.tenant))
    call.reply.tree(await _transfer_of(call).restore(selection, upload, prepare))


def _inside(call: ServerCall, tenant: Tenant | None) -> ServerCall:
    """The call as if a client of that tenant had made it."""
    client = client_from(call.client.export())
    if tenant is not None:
        client.tenant = tenant.id
    return replace(call, client=client)


@command(
    "DUMPALL",
    "Sends one RDB file of every db in pieces, then closes the connection.",
    arity=1,
    flags=ADMIN | _FLAGS,
    dbs=ALL_DBS,
    every_key="access",
    implies=lambda args: [b"sync"],
    in_tenant=OWN,
)
async def dumpall(call: ServerCall) -> None:
    await _transfer_of(call).send_rdb(_own(call, None), framed=True)


@command(
    "DUMPDB",
    "Sends an RDB file of the selected db in pieces, then closes the connection.",
    arity=1,
    flags=READONLY | _FLAGS,
    categories="keyspace dangerous",
    every_key="access",
    implies=lambda args: [b"dump"],
    in_tenant=OWN,
)
async def dumpdb(call: ServerCall) -> None:
    await _transfer_of(call).send_rdb(_own(call, call.client.db), framed=True)


def _implied_by_restoredb(args: list[bytes]) -> list[bytes]:
    replaces = any(arg.upper() == b"REPLACE" for arg in args)
    return [b"restore", b"flushdb"] if replaces else [b"restore"]


@command(
    "RESTOREDB size [FROM db] [FROMTENANT name] [REPLACE]",
    "Takes an RDB file and makes one of its dbs the selected db, then closes the connection.",
    arity=-2,
    flags=WRITE | _FLAGS,
    categories="keyspace dangerous",
    every_key="update",
    implies=_implied_by_restoredb,
    in_tenant=OWN,
)
async def restoredb(call: ServerCall) -> None:
    options = _options(call.args[1:], b"FROM", b"FROMTENANT", b"REPLACE")
    await _restore(call, _own(call, call.client.db), call.args[0], options)


def _implied_by_restoreall(args: list[bytes]) -> list[bytes]:
    replaces = any(arg.upper() == b"REPLACE" for arg in args)
    return [b"restore", b"function", *([b"flushall"] if replaces else [])]


@command(
    "RESTOREALL size [FROMTENANT name] [REPLACE]",
    "In a tenant, takes every db and library from an RDB file, then closes the connection.",
    arity=-2,
    flags=WRITE | _FLAGS,
    categories="keyspace dangerous",
    dbs=ALL_DBS,
    every_key="update",
    implies=_implied_by_restoreall,
    in_tenant=OWN,
)
async def restoreall(call: ServerCall) -> None:
    if call.tenant is None:
        raise ReplyError(b"NOTARGET The host restores one db or one tenant at a time.")
    options = _options(call.args[1:], b"FROMTENANT", b"REPLACE")
    await _restore(call, _own(call, None), call.args[0], options)


@command(
    "TENANT|DUMP name [DB db]",
    "Sends an RDB file of a tenant in pieces, then closes the connection.",
    arity=-3,
    flags=ADMIN | _FLAGS,
    dbs=ALL_DBS,
    every_key="access",
    implies=lambda args: [b"sync"],
    in_tenant=REFUSED,
)
async def tenant_dump(call: ServerCall) -> None:
    selection = _of_tenant(call, _options(call.args[2:], b"DB"))
    await _transfer_of(call).send_rdb(selection, framed=True)


@command(
    "TENANT|RESTORE name size [DB db [FROM db]] [FROMTENANT name] [REPLACE]",
    "Takes a tenant's dbs and libraries from an RDB file, then closes the connection.",
    arity=-4,
    flags=ADMIN | WRITE | _FLAGS,
    dbs=ALL_DBS,
    every_key="update",
    implies=_implied_by_restoreall,
    in_tenant=REFUSED,
)
async def tenant_restore(call: ServerCall) -> None:
    options = _options(call.args[3:], b"DB", b"FROM", b"FROMTENANT", b"REPLACE")
    await _restore(call, _of_tenant(call, options), call.args[2], options)

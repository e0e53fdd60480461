"""Whole dbs and tenants over the wire: the DUMP, RESTORE and HISTORY commands, and TENANT's."""

from dataclasses import replace
from functools import partial

from shardkv.acl.selector import READ
from shardkv.commands.admin.server import Past, Selection, ServerCall, Transfer, Upload
from shardkv.commands.scripts.functions import prepare_libraries
from shardkv.config.tenant import Tenant
from shardkv.config.tenant_options import check_name
from shardkv.config.text import to_text
from shardkv.config.times import LAST_TIME
from shardkv.engine.access.permissions import selector_refusal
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
from shardkv.engine.registry import COMMANDS, Family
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
    tenant = _tenant_named(call, call.args[1])
    db = _db_of(tenant, _number(options[b"DB"])) if b"DB" in options else None
    return Selection(tenant, db, by_tenant=False)


def _tenant_named(call: ServerCall, word: bytes) -> Tenant:
    tenant = call.server.tenants.named(_tenant_name(word))
    if tenant is None:
        raise ReplyError(b"ERR there is no tenant " + word)
    return tenant


def _db_of(tenant: Tenant, number: int) -> int:
    if number >= len(tenant.dbs):
        raise ReplyError(b"ERR tenant %b has no db %d" % (tenant.name.encode(), number))
    return tenant.dbs[number]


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


def _restore_options(args: list[bytes], *known: bytes) -> dict[bytes, bytes]:
    """They follow the file's size, which becomes SIZE, or else begin with UNTIL."""
    if args[0].upper() == b"UNTIL":
        return _options(args[:2], b"UNTIL") | _options(args[2:], *known)
    return {b"SIZE": args[0]} | _options(args[1:], *known)


async def _restore(call: ServerCall, selection: Selection, options: dict[bytes, bytes]) -> None:
    if b"FROM" in options and selection.db is None:
        raise ReplyError(b"ERR FROM needs DB")
    if b"FROMTENANT" in options and selection.tenant is None:
        raise ReplyError(b"ERR FROMTENANT needs a tenant to restore into")
    prepare = partial(prepare_libraries, _inside(call, selection.tenant))
    if b"UNTIL" in options:
        until = parse_int_between(options[b"UNTIL"], -LAST_TIME, LAST_TIME)
        past = Past(until, _source(call, selection, options), b"REPLACE" in options)
        call.reply.tree(await _transfer_of(call).restore_past(selection, past, prepare))
        return
    upload = Upload(
        _number(options[b"SIZE"]),
        _number(options[b"FROM"]) if b"FROM" in options else None,
        _tenant_name(options[b"FROMTENANT"]) if b"FROMTENANT" in options else None,
        b"REPLACE" in options,
    )
    call.reply.tree(await _transfer_of(call).restore(selection, upload, prepare))


def _source(call: ServerCall, target: Selection, options: dict[bytes, bytes]) -> Selection:
    """Whose past a restore takes. The client has brought no file, so it may take only its own."""
    tenant = target.tenant
    if b"FROMTENANT" in options:
        assert tenant is not None
        if target.by_tenant and options[b"FROMTENANT"] != tenant.name.encode():
            raise ReplyError(b"NOPERM A tenant can restore only its own past")
        tenant = _tenant_named(call, options[b"FROMTENANT"])
    if target.db is None:
        source = replace(target, tenant=tenant)
        number = 0
    else:
        own = target.db if target.tenant is None else target.tenant.dbs.index(target.db)
        number = _number(options[b"FROM"]) if b"FROM" in options else own
        source = replace(target, tenant=tenant, db=_db_of(tenant, number) if tenant else number)
    if source != target:
        _require_right_to_copy(call, target, number)
    return source


def _require_right_to_copy(call: ServerCall, target: Selection, number: int) -> None:
    """The user must be able to restore the db of that number too, and to read all its keys."""
    names_tenant = target.tenant is not None and not target.by_tenant
    used = COMMANDS[b"tenant"].subcommands[b"restore"] if names_tenant else COMMANDS[b"restoredb"]
    # That db is not replaced.
    args = [word for word in call.args if word.upper() != b"REPLACE"]
    if not any(
        selector.grants_all(READ) and selector_refusal(selector, used, args, number, 0) is None
        for selector in call.user.selectors
    ):
        raise ReplyError(b"NOPERM No permissions to read the past of that db")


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
    "RESTOREDB <size | UNTIL time> [FROM db] [FROMTENANT name] [REPLACE]",
    "Fills the selected db from an RDB file or from history, then closes the connection.",
    arity=-2,
    flags=WRITE | _FLAGS,
    categories="keyspace dangerous",
    every_key="update",
    implies=_implied_by_restoredb,
    in_tenant=OWN,
)
async def restoredb(call: ServerCall) -> None:
    options = _restore_options(call.args, b"FROM", b"FROMTENANT", b"REPLACE")
    await _restore(call, _own(call, call.client.db), options)


def _implied_by_restoreall(args: list[bytes]) -> list[bytes]:
    replaces = any(arg.upper() == b"REPLACE" for arg in args)
    return [b"restore", b"function", *([b"flushall"] if replaces else [])]


@command(
    "RESTOREALL <size | UNTIL time> [FROMTENANT name] [REPLACE]",
    "In a tenant, fills every db from an RDB file or from history, then closes the connection.",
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
    options = _restore_options(call.args, b"FROMTENANT", b"REPLACE")
    await _restore(call, _own(call, None), options)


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
    "TENANT|RESTORE name <size | UNTIL time> [DB db [FROM db]] [FROMTENANT name] [REPLACE]",
    "Fills a tenant's dbs from an RDB file or from history, then closes the connection.",
    arity=-4,
    flags=ADMIN | WRITE | _FLAGS,
    dbs=ALL_DBS,
    every_key="update",
    implies=_implied_by_restoreall,
    in_tenant=REFUSED,
)
async def tenant_restore(call: ServerCall) -> None:
    options = _restore_options(call.args[2:], b"DB", b"FROM", b"FROMTENANT", b"REPLACE")
    await _restore(call, _of_tenant(call, options), options)


@command(
    "HISTORYDB",
    "Lists the selected db's history, then closes the connection.",
    arity=1,
    flags=READONLY | _FLAGS,
    categories="keyspace dangerous",
    in_tenant=OWN,
)
async def historydb(call: ServerCall) -> None:
    call.reply.tree(await _transfer_of(call).list_history(_own(call, call.client.db)))


@command(
    "HISTORYALL",
    "Lists the history of every db, then closes the connection.",
    arity=1,
    flags=ADMIN | _FLAGS,
    dbs=ALL_DBS,
    in_tenant=OWN,
)
async def historyall(call: ServerCall) -> None:
    call.reply.tree(await _transfer_of(call).list_history(_own(call, None)))


@command(
    "TENANT|HISTORY name [DB db]",
    "Lists a tenant's history, then closes the connection.",
    arity=-3,
    flags=ADMIN | _FLAGS,
    dbs=ALL_DBS,
    in_tenant=REFUSED,
)
async def tenant_history(call: ServerCall) -> None:
    selection = _of_tenant(call, _options(call.args[2:], b"DB"))
    call.reply.tree(await _transfer_of(call).list_history(selection))

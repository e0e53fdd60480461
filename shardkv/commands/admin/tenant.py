"""TENANT SET, LIST and DELETE."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardkv.commands.admin.server import ServerCall
from shardkv.config.errors import ConfigError
from shardkv.config.master_address import without_password
from shardkv.config.tenant import Tenant
from shardkv.config.tenant_options import OPTIONS, PASSWORD_HASH, check_name, parse_options
from shardkv.config.text import to_bytes, to_text
from shardkv.engine.argspec import secrets_from, shared_by_all_dbs
from shardkv.engine.command import ADMIN, ANY_TIME, NO_MULTI, NO_SCRIPT, REFUSED, SERVER, STALE_OK
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import COUNT_KEYS
from shardkv.engine.registry import Family
from shardkv.engine.roles import READ_ONLY, WHOLE_SERVER, role_of
from shardkv.protocol.errors import SYNTAX, ReplyError

command = Family("server", scope=SERVER)

_CHANGING = ADMIN | NO_SCRIPT | NO_MULTI | STALE_OK


@contextmanager
def _as_reply() -> Iterator[None]:
    try:
        yield
    except (ValueError, ConfigError) as error:
        raise ReplyError(b"ERR " + to_bytes(str(error))) from None


def _require_master(call: ServerCall) -> None:
    """A replica has its master's tenants, even if it takes other writes."""
    if role_of(call.server.shared, WHOLE_SERVER).follows:
        raise ReplyError(READ_ONLY)


@command(
    "TENANT|SET name [option=value [option=value ...]]",
    "Creates a tenant, or changes the options that are named.",
    arity=-3,
    flags=_CHANGING,
    dbs=shared_by_all_dbs(),
    secrets=secrets_from(3),
    in_tenant=REFUSED,
)
async def set_(call: ServerCall) -> None:
    name, *words = map(to_text, call.args[1:])
    with _as_reply():
        options = parse_options(words)
        if options.keys() != {"worker"}:  # A replica places its tenants itself.
            _require_master(call)
        await call.server.tenants.set(check_name(name), options)
    if "replicaof" in options:
        await call.server.replication.insist(name.encode(), wait=True)
    call.reply.ok()


@command(
    "TENANT|DELETE name [FORCE]",
    "Deletes a tenant and its users. FORCE deletes its data too.",
    arity=-3,
    flags=_CHANGING,
    dbs=shared_by_all_dbs(),
    in_tenant=REFUSED,
)
async def delete(call: ServerCall) -> None:
    options = [arg.upper() for arg in call.args[2:]]
    if options not in ([], [b"FORCE"]):
        raise ReplyError(SYNTAX)
    _require_master(call)
    with _as_reply():
        await call.server.tenants.delete(check_name(to_text(call.args[1])), force=bool(options))
    call.reply.ok()


@COUNT_KEYS.implement
def _count_keys(context: ServerContext, dbs: list[int]) -> int:
    return sum(context.keyspace.database(db).size() for db in dbs if context.owns(db))


@command(
    "TENANT|LIST",
    "Describes the tenants.",
    arity=2,
    flags=ADMIN | NO_SCRIPT | ANY_TIME,
    dbs=shared_by_all_dbs(),
    in_tenant=REFUSED,
)
async def list_(call: ServerCall) -> None:
    tenants = sorted(call.server.tenants.all(), key=lambda tenant: tenant.name)
    call.reply.tree([_described(tenant) for tenant in tenants])


def _described(tenant: Tenant) -> dict[str, object]:
    """An option that has its default is empty."""
    shown = (option for option in OPTIONS if option not in ("password", PASSWORD_HASH))
    return {
        "name": tenant.name,
        "password": "yes" if tenant.text(PASSWORD_HASH) else "no",
        **{option: to_bytes(tenant.text(option)) for option in shown},
        "replicaof": tenant.text("replicaof") and without_password(tenant.text("replicaof")),
        "server-dbs": tenant.dbs,
        "workers": sorted(set(tenant.workers)),
    }

"""CONFIG GET, SET, REWRITE and RESETSTAT."""

from collections.abc import Set
from dataclasses import replace

from shardkv.commands.admin.acl import settings_with_users
from shardkv.commands.admin.server import Server, ServerCall
from shardkv.commands.admin.stats_collector import collector_of
from shardkv.config.errors import ConfigError
from shardkv.config.live import config_get, config_set
from shardkv.config.settings import Settings
from shardkv.config.tenant import Tenant
from shardkv.config.tenant_view import tenant_view
from shardkv.config.text import to_bytes
from shardkv.engine.access.reserve import most_connections
from shardkv.engine.argspec import secrets_after
from shardkv.engine.command import ADMIN, ANY_TIME, NO_SCRIPT, OWN, REFUSED, SERVER
from shardkv.engine.procedures import LACK_OF_LOG_ROOM
from shardkv.engine.registry import Family
from shardkv.engine.shared_state import TENANTS
from shardkv.protocol.errors import SYNTAX, WORKER_NOT_ANSWERING, ReplyError

command = Family("server", scope=SERVER)
_FLAGS = ADMIN | NO_SCRIPT | ANY_TIME
_SET_BY_TENANTS = (b"notify-keyspace-events", b"min-replicas-to-write")
_JOIN_PATIENCE = 2.0
_SECRET_DIRECTIVES = (
    b"requirepass",
    b"masterauth",
    b"masteruser",
    b"primaryauth",
    b"primaryuser",
    b"tls-key-file-pass",
    b"tls-client-key-file-pass",
    b"user",
)


@command(
    "CONFIG|GET parameter [parameter ...]",
    "Returns the directives that match the patterns.",
    arity=-3,
    flags=_FLAGS,
    in_tenant=OWN,
)
async def get(call: ServerCall) -> None:
    call.reply.tree(dict(config_get(settings_seen_by(call), call.args[1:])))


def settings_seen_by(call: ServerCall) -> Settings:
    settings, tenant = call.server.shared.settings, call.tenant
    if tenant is None:
        return settings
    tenants = len(call.server.shared.topic(TENANTS))
    most = most_connections(settings.maxclients, tenant.number("maxclients"), tenants)
    return tenant_view(settings, tenant, call.client.db, most)


@command(
    "CONFIG|SET parameter value [parameter value ...]",
    "Changes directives, all or none.",
    arity=-4,
    flags=_FLAGS,
    secrets=secrets_after(dict.fromkeys(_SECRET_DIRECTIVES, 1), search_from=2),
    in_tenant=OWN,
)
async def set_(call: ServerCall) -> None:
    if len(call.args) % 2 == 0:
        raise ReplyError(SYNTAX)
    pairs = list(zip(call.args[1::2], call.args[2::2], strict=True))
    server = call.server
    try:
        if call.tenant is not None:
            await _set_in_tenant(call, call.tenant, pairs)
        else:
            settings = server.shared.settings
            joining = settings.unlogged_dbs() - config_set(settings, pairs).unlogged_dbs()
            await require_log_room(server, joining)
            await server.configure(lambda latest: config_set(latest, pairs), call.nested)
    except ConfigError as error:
        raise ReplyError(b"ERR " + to_bytes(str(error))) from None
    call.reply.ok()


async def _set_in_tenant(
    call: ServerCall, tenant: Tenant, pairs: list[tuple[bytes, bytes]]
) -> None:
    names = [name.lower() for name, _ in pairs]
    if any(name not in _SET_BY_TENANTS for name in names):
        raise ReplyError(b"NOPERM A tenant can set only %b and %b" % _SET_BY_TENANTS)
    values = config_get(config_set(Settings(), pairs), names)
    options = {name.decode(): "" if value == b"0" else value.decode() for name, value in values}
    await call.server.tenants.set(tenant.name, options, by_tenant=tenant.id)


async def require_log_room(server: Server, dbs: Set[int]) -> None:
    """A db stays `off` unless its worker can write it whole."""
    if not dbs:
        return
    answers = await server.broadcast(LACK_OF_LOG_ROOM, sorted(dbs), patience=_JOIN_PATIENCE)
    refusals = {db: refusal for answer in answers.values() for db, refusal in answer.items()}
    for db in sorted(dbs):
        if refusal := refusals.get(db, WORKER_NOT_ANSWERING):
            raise ReplyError(b"ERR CONFIG SET failed: db %d cannot be logged: %s" % (db, refusal))


@command(
    "CONFIG|REWRITE",
    "Writes the settings to the config file.",
    arity=2,
    flags=_FLAGS,
    in_tenant=REFUSED,
)
async def rewrite(call: ServerCall) -> None:
    server = call.server
    settings = replace(settings_with_users(server.shared), tenant=server.tenants.config_lines())
    try:
        await server.rewrite_config(settings)
    except ConfigError as error:
        raise ReplyError(b"ERR " + to_bytes(str(error))) from None
    call.reply.ok()


@command(
    "CONFIG|RESETSTAT", "Sets INFO's counters to zero.", arity=2, flags=_FLAGS, in_tenant=REFUSED
)
async def resetstat(call: ServerCall) -> None:
    collector_of(call.server).reset()
    call.server.persistence.reset_counts()
    call.server.replication.reset_counts()
    call.reply.ok()

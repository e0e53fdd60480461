"""CONFIG GET, SET, REWRITE and RESETSTAT."""

from shardkv.commands.admin.acl import settings_with_users
from shardkv.commands.admin.server import ServerCall
from shardkv.commands.admin.stats_collector import collector_of
from shardkv.config.errors import ConfigError
from shardkv.config.live import config_get, config_set
from shardkv.config.text import to_bytes
from shardkv.engine.argspec import secrets_after
from shardkv.engine.command import ADMIN, ANY_TIME, NO_SCRIPT, SERVER
from shardkv.engine.procedures import LACK_OF_LOG_ROOM
from shardkv.engine.registry import Family
from shardkv.protocol.errors import SYNTAX, WORKER_NOT_ANSWERING, ReplyError

command = Family("server", scope=SERVER)
_FLAGS = ADMIN | NO_SCRIPT | ANY_TIME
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
)
async def get(call: ServerCall) -> None:
    call.reply.tree(dict(config_get(call.server.shared.settings, call.args[1:])))


@command(
    "CONFIG|SET parameter value [parameter value ...]",
    "Changes directives, all or none.",
    arity=-4,
    flags=_FLAGS,
    secrets=secrets_after(dict.fromkeys(_SECRET_DIRECTIVES, 1), search_from=2),
)
async def set_(call: ServerCall) -> None:
    if len(call.args) % 2 == 0:
        raise ReplyError(SYNTAX)
    pairs = list(zip(call.args[1::2], call.args[2::2], strict=True))
    shared = call.server.shared
    try:
        wanted = config_set(shared.settings, pairs)
        if joining := sorted(shared.settings.unlogged_dbs() - wanted.unlogged_dbs()):
            await _require_log_room(call, joining)
            wanted = config_set(shared.settings, pairs)  # They may have changed meanwhile.
        await call.server.configure(wanted, call.nested)
    except ConfigError as error:
        raise ReplyError(b"ERR " + to_bytes(str(error))) from None
    call.reply.ok()


async def _require_log_room(call: ServerCall, dbs: list[int]) -> None:
    """A db stays `off` unless its worker can write it whole."""
    answers = await call.server.broadcast(LACK_OF_LOG_ROOM, dbs, patience=_JOIN_PATIENCE)
    refusals = {db: refusal for answer in answers.values() for db, refusal in answer.items()}
    for db in dbs:
        if refusal := refusals.get(db, WORKER_NOT_ANSWERING):
            raise ReplyError(b"ERR CONFIG SET failed: db %d cannot be logged: %s" % (db, refusal))


@command("CONFIG|REWRITE", "Writes the settings to the config file.", arity=2, flags=_FLAGS)
async def rewrite(call: ServerCall) -> None:
    try:
        await call.server.rewrite_config(settings_with_users(call.server.shared))
    except ConfigError as error:
        raise ReplyError(b"ERR " + to_bytes(str(error))) from None
    call.reply.ok()


@command("CONFIG|RESETSTAT", "Sets INFO's counters to zero.", arity=2, flags=_FLAGS)
async def resetstat(call: ServerCall) -> None:
    collector_of(call.server).reset()
    call.server.persistence.reset_counts()
    call.reply.ok()

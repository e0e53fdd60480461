"""SAVE, BGSAVE, BGREWRITEAOF, LASTSAVE and SHUTDOWN."""

from shardkv.commands.admin.server import ServerCall
from shardkv.engine.command import (
    ADMIN,
    ANY_TIME,
    BUSY_OK,
    FAST,
    NO_MULTI,
    NO_SCRIPT,
    OWN,
    REFUSED,
    SERVER,
)
from shardkv.engine.registry import Family
from shardkv.protocol.errors import SYNTAX, ReplyError

command = Family("server", scope=SERVER)


@command(
    "SAVE",
    "Writes a snapshot, and waits for it.",
    arity=1,
    flags=ADMIN | NO_SCRIPT | NO_MULTI,
    in_tenant=REFUSED,
)
async def save(call: ServerCall) -> None:
    await call.server.persistence.save()
    call.reply.ok()


@command(
    "BGSAVE [SCHEDULE]", "Starts a snapshot.", arity=-1, flags=ADMIN | NO_SCRIPT, in_tenant=REFUSED
)
async def bgsave(call: ServerCall) -> None:
    options = [arg.upper() for arg in call.args]
    if options not in ([], [b"SCHEDULE"]):
        raise ReplyError(SYNTAX)
    persistence = call.server.persistence
    started = await persistence.background_save(schedule=bool(options), defer=call.nested)
    call.reply.simple(b"Background saving " + (b"started" if started else b"scheduled"))


@command(
    "BGREWRITEAOF",
    "Starts to compact the logs.",
    arity=1,
    flags=ADMIN | NO_SCRIPT,
    in_tenant=REFUSED,
)
async def bgrewriteaof(call: ServerCall) -> None:
    started = await call.server.persistence.rewrite_log(defer=call.nested)
    outcome = b"started" if started else b"scheduled"
    call.reply.simple(b"Background append only file rewriting " + outcome)


@command(
    "LASTSAVE",
    "Returns the Unix time of the last snapshot.",
    arity=1,
    flags=ANY_TIME | FAST,
    categories="admin dangerous",
    in_tenant=OWN,
)
async def lastsave(call: ServerCall) -> None:
    call.reply.integer(call.server.persistence.last_save)


@command(
    "SHUTDOWN [NOSAVE | SAVE] [NOW] [FORCE] [ABORT]",
    "Saves and stops the server.",
    arity=-1,
    flags=ADMIN | NO_SCRIPT | ANY_TIME | NO_MULTI | BUSY_OK,
    in_tenant=REFUSED,
)
async def shutdown(call: ServerCall) -> None:
    options = {arg.lower().decode(errors="replace") for arg in call.args}
    if options == {"abort"}:
        if not call.server.replication.abort_stop():
            raise ReplyError(b"ERR No shutdown in progress.")
        call.reply.ok()
        return
    if options - {"nosave", "save", "now", "force"} or options >= {"nosave", "save"}:
        raise ReplyError(SYNTAX)
    await call.server.shut_down(options)

"""WAIT and WAITAOF. They cover every write that the server had acknowledged when they were sent."""

from typing import Final

from shardkv.engine.blocking import block, deadline_after
from shardkv.engine.call import Call
from shardkv.engine.command import BLOCKING, OWN
from shardkv.engine.registry import Family
from shardkv.protocol.errors import BAD_TIMEOUT, NOT_POSITIVE, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int, parse_int_between
from shardkv.store.value import MISSING

command: Final = Family("generic", "connection")

_ON_REPLICA: Final = (
    b"ERR %b cannot be used with replica instances. Please also note that %bwrites to replicas are"
    b" just local and are not propagated."
)
_IF_WRITABLE: Final = (
    b"since Redis 4.0 if a replica is configured to be writable (which is not the default) "
)


@command(
    "WAIT numreplicas timeout",
    "Waits until so many replicas have the writes so far, and returns how many do.",
    arity=3,
    flags=BLOCKING,
    in_tenant=OWN,
)
def wait(call: Call) -> None:
    if call.namespace.is_replica:
        raise ReplyError(_ON_REPLICA % (b"WAIT", _IF_WRITABLE))
    replicas = parse_int(call.args[0])
    if not _block(call, replicas, parse_int(call.args[1], BAD_TIMEOUT), False):
        call.reply.integer(call.context.replicas.count(call.namespace.tenant, False))


@command(
    "WAITAOF numlocal numreplicas timeout",
    "Syncs every worker's log to disk, and waits until so many replicas have synced theirs.",
    arity=4,
    flags=BLOCKING,
    in_tenant=OWN,
)
def waitaof(call: Call) -> None:
    settings = call.context.shared.settings
    local = parse_int_between(call.args[0], 0, 1)
    replicas = parse_int_between(call.args[1], 0, INT64_MAX, NOT_POSITIVE)
    timeout = parse_int(call.args[2], BAD_TIMEOUT)
    deadline_after(call, timeout)
    if call.namespace.is_replica:
        raise ReplyError(_ON_REPLICA % (b"WAITAOF", b""))
    if local and not settings.appendonly:
        raise ReplyError(
            b"ERR WAITAOF cannot be used when numlocal is set but appendonly is disabled."
        )
    if local and call.db.index in settings.unlogged_dbs():
        raise ReplyError(b"ERR WAITAOF cannot be used when numlocal is set but the db is off.")
    if not _block(call, replicas, timeout, True):
        # The writes of a transaction or a script reach the log only when it ends.
        call.reply.tree([0, call.context.replicas.count(call.namespace.tenant, True)])


def _block(call: Call, replicas: int, timeout: int, synced: bool) -> bool:
    if not block(call, [], MISSING, deadline_after(call, timeout)):
        return False
    call.context.replicas.wait(call.waiter, replicas, synced)
    return True

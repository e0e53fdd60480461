"""The commands of replication, clusters and modules, answered as a server that has none."""

from shardkv.commands.admin.server import ServerCall
from shardkv.engine.blocking import FOREVER, Wait, block, deadline_after
from shardkv.engine.call import Call
from shardkv.engine.command import (
    ADMIN,
    ANY_TIME,
    BLOCKING,
    CONNECTION,
    DB,
    FAST,
    GROWS,
    NO_MULTI,
    NO_SCRIPT,
    OWN,
    REFUSED,
    SERVER,
    STALE_OK,
    WRITE,
)
from shardkv.engine.keyspec import KeySpec, key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import BAD_TIMEOUT, NOT_POSITIVE, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int, parse_int_between
from shardkv.store.value import MISSING

command = Family("server", scope=CONNECTION)
waiting = Family("generic", "connection")

UNSUPPORTED = "Not supported."  # The summary of a command that only returns an error.

_NO_REPLICATION = b"ERR Replication is not supported by shardkv"
_NO_MODULES = b"ERR Modules are not supported by shardkv"
# Client libraries look for these exact words.
_NO_CLUSTER = b"ERR This instance has cluster support disabled"
_NO_LOG = b"ERR WAITAOF cannot be used when numlocal is set but appendonly is disabled."


@command(
    "ROLE",
    "Says that this is a master without replicas.",
    arity=1,
    flags=NO_SCRIPT | ANY_TIME | FAST,
    categories="admin dangerous",
    in_tenant=OWN,
)
def role(call: Call) -> None:
    call.reply.tree(["master", 0, []])


@waiting(
    "WAIT numreplicas timeout",
    "Returns 0, since there are no replicas; after the timeout, if any were asked for.",
    arity=3,
    flags=BLOCKING,
    scope=DB,
    in_tenant=OWN,
)
def wait(call: Call) -> None:
    replicas = parse_int(call.args[0])
    deadline = deadline_after(call, parse_int(call.args[1], BAD_TIMEOUT))
    if replicas > 0 and block(call, [], MISSING, deadline):
        assert isinstance(call.waiter, Wait)
        call.waiter.timeout_reply = b":0\r\n"
    else:
        call.reply.integer(0)


@waiting(
    "WAITAOF numlocal numreplicas timeout",
    "Syncs every worker's log to disk. No replica is counted, or waited for.",
    arity=4,
    flags=BLOCKING,
    scope=SERVER,
    in_tenant=OWN,
)
async def waitaof(call: ServerCall) -> None:
    local = parse_int_between(call.args[0], 0, 1)
    replicas = parse_int_between(call.args[1], 0, INT64_MAX, NOT_POSITIVE)
    timeout = parse_int(call.args[2], BAD_TIMEOUT)
    if timeout < 0:
        raise ReplyError(b"ERR timeout is negative")
    if local and not call.server.shared.settings.appendonly:
        raise ReplyError(_NO_LOG)
    is_unlogged = call.client.db in call.server.shared.settings.unlogged_dbs()
    if local and is_unlogged:
        raise ReplyError(b"ERR WAITAOF cannot be used when numlocal is set but the db is off.")
    if replicas and timeout == FOREVER and not call.nested:
        raise ReplyError(_NO_REPLICATION + b", so this would wait forever")
    # The writes of a transaction or a script reach the log only when it ends.
    synced = not call.nested and not is_unlogged and await call.server.sync_logs()
    call.reply.tree([int(synced), 0])


def replicaof(call: Call) -> None:
    if [arg.lower() for arg in call.args] != [b"no", b"one"]:
        raise ReplyError(_NO_REPLICATION)
    call.reply.ok()


for _name in ("REPLICAOF", "SLAVEOF"):
    command(
        f"{_name} <host port | NO ONE>",
        "Accepts only NO ONE, which changes nothing.",
        arity=3,
        flags=ADMIN | NO_SCRIPT | STALE_OK,
        in_tenant=REFUSED,
    )(replicaof)


@command("MODULE|LIST", "Returns no modules.", arity=2, flags=ADMIN | NO_SCRIPT, in_tenant=OWN)
def module_list(call: Call) -> None:
    call.reply.array(0)


def _refuse(
    group: str,
    error: bytes,
    flags: int,
    arities: dict[str, int],
    categories: str = "",
    keys: list[KeySpec] | None = None,
) -> None:
    """Declare commands that only fail, so that existing ACL rules that name them still load."""

    def refuse(call: Call) -> None:
        raise ReplyError(error)

    in_tenant = REFUSED if flags & ADMIN else OWN
    for name, arity in arities.items():
        declare = Family(group, categories, CONNECTION)
        declare(name, UNSUPPORTED, arity=arity, flags=flags, keys=keys, in_tenant=in_tenant)(refuse)


def _refuse_cluster(flags: int, subcommands: str) -> None:
    pairs = (pair.split("=") for pair in subcommands.split())
    _refuse("cluster", _NO_CLUSTER, flags, {f"CLUSTER|{name}": int(n) for name, n in pairs})


_refuse("server", _NO_REPLICATION, ADMIN | NO_SCRIPT | STALE_OK, {"FAILOVER": -1})
_refuse("server", _NO_REPLICATION, ADMIN | NO_SCRIPT | NO_MULTI, {"PSYNC": -3})
_refuse(
    "server",
    _NO_MODULES,
    ADMIN | NO_SCRIPT,
    {"MODULE|LOAD": -3, "MODULE|LOADEX": -3, "MODULE|UNLOAD": 3},
)
_refuse(
    "server",
    _NO_CLUSTER,
    WRITE | GROWS,
    {"RESTORE-ASKING": -4},
    "keyspace dangerous",
    key("OW update"),
)
_refuse("cluster", _NO_CLUSTER, FAST, {"ASKING": 1}, "connection")
_refuse("cluster", _NO_CLUSTER, FAST | ANY_TIME, {"READONLY": 1, "READWRITE": 1}, "connection")
_refuse_cluster(ANY_TIME, "SHARDS=2 SLOTS=2")
_refuse_cluster(
    STALE_OK,
    "COUNTKEYSINSLOT=3 GETKEYSINSLOT=4 INFO=2 KEYSLOT=3 LINKS=2 MYID=2 MYSHARDID=2 NODES=2",
)
_refuse_cluster(ADMIN | STALE_OK | NO_SCRIPT, "RESET=-2")
_refuse_cluster(
    ADMIN | STALE_OK,
    "ADDSLOTS=-3 ADDSLOTSRANGE=-4 BUMPEPOCH=2 COUNT-FAILURE-REPORTS=3 DELSLOTS=-3 DELSLOTSRANGE=-4"
    " FAILOVER=-2 FLUSHSLOTS=2 FORGET=3 MEET=-4 REPLICAS=3 REPLICATE=3 SAVECONFIG=2"
    " SET-CONFIG-EPOCH=3 SETSLOT=-4 SLAVES=3",
)

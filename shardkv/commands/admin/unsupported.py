"""The commands of clusters and modules, answered as a server that has none."""

from shardkv.engine.call import Call
from shardkv.engine.command import (
    ADMIN,
    ANY_TIME,
    CONNECTION,
    FAST,
    GROWS,
    NO_SCRIPT,
    OWN,
    REFUSED,
    STALE_OK,
    WRITE,
)
from shardkv.engine.keyspec import KeySpec, key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import ReplyError

command = Family("server", scope=CONNECTION)

UNSUPPORTED = "Not supported."  # The summary of a command that only returns an error.

_NO_MODULES = b"ERR Modules are not supported by shardkv"
# Client libraries look for these exact words.
_NO_CLUSTER = b"ERR This instance has cluster support disabled"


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

"""REPLICAOF, FAILOVER and ROLE, and what a replica sends: REPLCONF, PSYNC and SYNC."""

import re
from dataclasses import replace

from shardkv.commands.admin.replication_report import ReplicationReport
from shardkv.commands.admin.server import Selection, ServerCall
from shardkv.config.master_address import HostAndPort
from shardkv.config.text import to_text
from shardkv.engine.argspec import ALL_DBS, shared_by_all_dbs
from shardkv.engine.call import Call
from shardkv.engine.client import FUNCTIONS_ONLY, IS_SHARDKV, SENTINEL, SNAPSHOT_ONLY
from shardkv.engine.command import (
    ADMIN,
    ANY_TIME,
    BUSY_OK,
    CONNECTION,
    FAST,
    NO_MULTI,
    NO_SCRIPT,
    OWN,
    REFUSED,
    REPLICATES,
    SERVER,
    STALE_OK,
    TAKES_SOCKET,
)
from shardkv.engine.registry import Family
from shardkv.engine.roles import WHOLE_SERVER, Role, role_of
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int, parse_int_between

command = Family("server", scope=SERVER)

_SYNCING = ADMIN | TAKES_SOCKET | NO_SCRIPT | NO_MULTI | REPLICATES
_ANNOUNCED_HOST = re.compile(rb"[\w.:%-]{1,255}")


def scope_of(call: ServerCall) -> bytes:
    return WHOLE_SERVER if call.tenant is None else call.tenant.name.encode()


async def replication_of(call: ServerCall) -> ReplicationReport:
    """A tenant is also shown the server's role and replicas, but not where they are."""
    replication, scope = call.server.replication, scope_of(call)
    report = await replication.report(scope)
    if not scope or role_of(call.server.shared, WHOLE_SERVER) == Role():
        return report
    server = await replication.report(WHOLE_SERVER)
    hidden = [replica | {"ip": "", "port": 0} for replica in server.replicas]
    link = server.link and replace(server.link, host="", port=0, error="")
    shown = report if report.backlog_start is not None and not link else replace(server, syncs={})
    return replace(shown, replicas=report.replicas + hidden, link=link or report.link)


@command(
    "ROLE",
    "Says whether this is a master or a replica, and how far the others are.",
    arity=1,
    flags=NO_SCRIPT | ANY_TIME | FAST,
    categories="admin dangerous",
    in_tenant=OWN,
)
async def role(call: ServerCall) -> None:
    report = await replication_of(call)
    if (link := report.link) is not None:
        offset = link.applied if link.state == "connected" else -1
        call.reply.tree(["slave", link.host, link.port, link.state, offset])
    else:
        online = [each for each in report.replicas if each["state"] == "online"]
        rows = [[each["ip"], str(each["port"]), str(each["offset"])] for each in online]
        call.reply.tree(["master", report.offset, rows])


async def replicaof(call: ServerCall) -> None:
    try:
        master = HostAndPort().parse([to_text(arg) for arg in call.args], "")
    except ValueError as error:
        raise ReplyError(f"ERR {error}".encode()) from None
    is_same = master and master == call.server.shared.settings.replicaof
    # Sentinel reads the outcome from INFO, and its PINGs must not wait for a slow worker.
    wait = not call.nested and not call.client.mode & SENTINEL
    await call.server.replication.replicate_from(master, wait)
    call.reply.simple(b"OK Already connected to specified master" if is_same else b"OK")


for _name in ("REPLICAOF", "SLAVEOF"):
    command(
        f"{_name} <host port | NO ONE>",
        "Makes the whole server a replica of another, or a master again.",
        arity=3,
        flags=ADMIN | NO_SCRIPT | STALE_OK,
        dbs=shared_by_all_dbs(),
        in_tenant=REFUSED,
    )(replicaof)


@command(
    "FAILOVER [TO host port [FORCE]] [ABORT] [TIMEOUT milliseconds]",
    "Pauses writes, and changes places with a replica once it has them all.",
    arity=-1,
    flags=ADMIN | NO_SCRIPT | STALE_OK,
    dbs=shared_by_all_dbs(),
    in_tenant=REFUSED,
)
async def failover(call: ServerCall) -> None:
    replication = call.server.replication
    if [arg.upper() for arg in call.args] == [b"ABORT"]:
        if replication.failover_state == "no-failover":
            raise ReplyError(b"ERR No failover in progress.")
        await replication.abort_failover(wait=not call.nested)
        call.reply.ok()
        return
    target, force, timeout = _failover_options(call.args)
    report = await replication.report(WHOLE_SERVER)
    if replication.failover_state != "no-failover":
        raise ReplyError(b"ERR FAILOVER already in progress.")
    if report.link is not None:
        raise ReplyError(b"ERR FAILOVER is not valid when server is a replica.")
    if not report.replicas:
        raise ReplyError(b"ERR FAILOVER requires connected replicas.")
    if force and not (timeout and target):
        raise ReplyError(
            b"ERR FAILOVER with force option requires both a timeout and target HOST and IP."
        )
    states = {f"{each['ip']}:{each['port']}": each["state"] for each in report.replicas}
    if target is not None and target not in states:
        raise ReplyError(b"ERR FAILOVER target HOST and PORT is not a replica.")
    if target is not None and states[target] != "online":
        raise ReplyError(b"ERR FAILOVER target replica is not online.")
    replication.fail_over(target, force, timeout / 1000)
    call.reply.ok()


def _failover_options(args: list[bytes]) -> tuple[str | None, bool, int]:
    target, force, timeout = None, False, 0
    rest = args.copy()
    while rest:
        option = rest.pop(0).upper()
        if option == b"TIMEOUT" and rest and not timeout:
            timeout = parse_int(rest.pop(0))
            if timeout <= 0:
                raise ReplyError(b"ERR FAILOVER timeout must be greater than 0")
        elif option == b"TO" and len(rest) > 1 and target is None:
            target = f"{to_text(rest.pop(0))}:{parse_int(rest.pop(0))}"
        elif option == b"FORCE" and not force:
            force = True
        else:
            raise ReplyError(SYNTAX)
    return target, force, timeout


@command(
    "REPLCONF [option value ...]",
    "Describes the replica that is about to send PSYNC or SYNC.",
    arity=-1,
    flags=ADMIN | NO_SCRIPT | ANY_TIME | BUSY_OK,
    scope=CONNECTION,
    in_tenant=OWN,
)
def replconf(call: Call) -> None:
    client = call.client
    if len(call.args) % 2:
        raise ReplyError(SYNTAX)
    for word, value in zip(call.args[::2], call.args[1::2], strict=True):
        ip, _, port = client.announced.rpartition(b":")
        match word.lower():
            case b"listening-port":
                client.announced = b"%b:%d" % (ip, parse_int_between(value, 0, 65535))
            case b"ip-address":
                if not _ANNOUNCED_HOST.fullmatch(value):
                    raise ReplyError(b"ERR REPLCONF ip-address is no address or host name")
                client.announced = b"%b:%b" % (value, port)
            case b"rdb-only":
                is_on = parse_int_between(value, 0, 1)
                client.mode = client.mode | SNAPSHOT_ONLY if is_on else client.mode & ~SNAPSHOT_ONLY
            case b"rdb-filter-only":
                if value.lower() != b"functions":
                    raise ReplyError(b"ERR Unsupported rdb-filter-only option: " + value[:128])
                client.mode |= FUNCTIONS_ONLY | SNAPSHOT_ONLY
            case b"shardkv":
                client.mode |= IS_SHARDKV
                own = role_of(call.context.shared, call.namespace.tenant)
                if own.follows and own.master_is_foreign:
                    raise ReplyError(b"ERR This server passes on a stream that is not shardkv's")
            case b"capa" | b"version" | b"rdb-no-compress" | b"rdb-no-checksum":
                pass
            case _:
                raise ReplyError(b"ERR Unrecognized REPLCONF option: " + word[:128])
    call.reply.ok()


@command(
    "SYNC",
    "Sends one RDB file of every db, and then every write. After `REPLCONF rdb-only 1` it closes.",
    arity=1,
    flags=_SYNCING,
    dbs=ALL_DBS,
    in_tenant=OWN,
)
async def sync(call: ServerCall) -> None:
    await _serve(call, b"", -1, is_plain_sync=True)


@command(
    "PSYNC replicationid offset",
    "Makes the connection a replica's link, from that offset on if possible.",
    arity=-3,
    flags=_SYNCING,
    dbs=ALL_DBS,
    in_tenant=OWN,
)
async def psync(call: ServerCall) -> None:
    history, offset = call.args[0], parse_int_between(call.args[1], -INT64_MAX, INT64_MAX)
    replication = call.server.replication
    if [arg.upper() for arg in call.args[2:3]] == [b"FAILOVER"]:
        report = await replication.report(WHOLE_SERVER)
        if call.tenant is not None or report.link is None:
            raise ReplyError(b"ERR PSYNC FAILOVER can't be sent to a master.")
        if history != report.history.encode():
            raise ReplyError(b"ERR PSYNC FAILOVER replid must match my replid.")
        await replication.replicate_from("", wait=True)
    await _serve(call, history[:40], offset - 1, is_plain_sync=False)


async def _serve(call: ServerCall, history: bytes, offset: int, is_plain_sync: bool) -> None:
    client, replication = call.client, call.server.replication
    assert call.transfer is not None
    if client.mode & SNAPSHOT_ONLY:
        selection = Selection(call.tenant, None, by_tenant=call.tenant is not None)
        await call.transfer.send_rdb(selection, False, not client.mode & FUNCTIONS_ONLY)
        return
    if call.tenant is None and replication.failover_state != "no-failover":
        raise ReplyError(b"NOMASTERLINK Can't SYNC while failing over")
    ip, _, port = to_text(client.announced).rpartition(":")
    ip = ip or to_text(client.address).rpartition(":")[0].strip("[]")
    request = [history, offset, ip, int(port or 0), client.mode & IS_SHARDKV != 0, is_plain_sync]
    await replication.serve_replica(scope_of(call), call.transfer.descriptor, request)

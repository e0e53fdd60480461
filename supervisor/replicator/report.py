"""The state of a scope and of the process, as plain data for INFO, ROLE and CLIENT LIST."""

import os
from time import monotonic
from typing import Any

from shardkv.config.tenant import HOST
from shardkv.engine.shared_state import STATS_EPOCH
from shardkv.engine.stats.sample import cpu_microseconds, resident_bytes
from shardkv_supervisor.replicator.follower import SYNC, Follower
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.scopes import Scope
from shardkv_supervisor.replicator.waits import replicas_of


def report_on(scope: Scope) -> dict[str, Any]:
    """The fields of a ReplicationReport."""
    stream, history = scope.stream, scope.stream.history
    backlog = None if history is None else history.backlog
    replicas = [
        {
            "ip": each.request.ip,
            "port": each.request.port,
            "state": each.state,
            "offset": max(each.acknowledged, 0),
            "lag": each.lag,
        }
        for each in replicas_of(stream)
    ]
    return {
        "history": stream.id.decode(),
        "offset": stream.offset,
        "is_behind": stream.feed is not None and stream.feed.merge.oldest_stamp() is not None,
        "previous": history.previous_id.decode() if history else "",
        "previous_end": history.previous_end if history else -1,
        "backlog_start": backlog.start if backlog else None,
        "backlog_disk": backlog.on_disk if backlog else 0,
        "replicas": replicas,
        "syncs": dict(stream.syncs),
        "link": scope.follower and _link_of(scope.follower, backlog.end if backlog else 0),
    }


def sample_of(scopes: dict[bytes, Scope], peers: Peers, tenant: int) -> dict[str, Any]:
    """Its share of the server's statistics, or of a tenant's.

    Replicas read from the backlog. As in Redis, what it holds beyond its size counts as theirs.
    """
    sizes = [
        scope.stream.history.backlog.in_memory
        for name, scope in scopes.items()
        if scope.stream.history is not None
        if tenant == HOST or (name in peers.tenants and peers.tenants[name].id == tenant)
    ]
    within = sum(min(size, peers.settings.repl_backlog_size) for size in sizes)
    levels = {"mem_replication_backlog": within, "mem_clients_slaves": sum(sizes) - within}
    sample = {"pid": os.getpid(), "epoch": peers.shared.topic(STATS_EPOCH).get(b"", 0)}
    if tenant == HOST:
        resident = resident_bytes()
        levels |= {"used_memory_rss": resident, "empty_process": max(resident - sum(sizes), 0)}
        sample["cpu"] = cpu_microseconds()
    return sample | {"levels": levels}


def _link_of(follower: Follower, received: int) -> dict[str, Any]:
    """The fields of a LinkReport."""
    now, master = monotonic(), follower.connection
    dispatcher, address = follower.dispatcher, follower.address
    assert address is not None
    is_syncing = master is not None and follower.state == SYNC
    return {
        "host": address.host,
        "port": address.port,
        "state": follower.state,
        "applied": follower.offset,
        "received": max(received, follower.offset),
        "silence": int(now - master.socket.heard_at) if master else -1,
        "down_for": -1 if follower.down_since is None else int(now - follower.down_since),
        "has_synced": follower.has_synced and not (dispatcher and dispatcher.lanes.loss),
        "is_halted": follower.is_halted,
        "error": follower.error or (dispatcher.obstacle if dispatcher else ""),
        "snapshot_size": master.snapshot_size if master and is_syncing else 0,
        "snapshot_read": master.snapshot_read if master and is_syncing else 0,
    }

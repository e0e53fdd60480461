"""A scope's state, as plain data for INFO, ROLE and CLIENT LIST."""

from typing import Any

import trio

from shardkv_supervisor.replicator.follower import SYNC, Follower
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
        "backlog_memory": backlog.in_memory if backlog else 0,
        "backlog_disk": backlog.on_disk if backlog else 0,
        "replicas": replicas,
        "syncs": dict(stream.syncs),
        "link": scope.follower and _link_of(scope.follower, backlog.end if backlog else 0),
    }


def _link_of(follower: Follower, received: int) -> dict[str, Any]:
    """The fields of a LinkReport."""
    now, master = trio.current_time(), follower.connection
    dispatcher, address = follower.dispatcher, follower.address
    assert address is not None
    is_syncing = master is not None and follower.state == SYNC
    return {
        "host": address.host,
        "port": address.port,
        "state": follower.state,
        "applied": follower.offset,
        "received": max(received, follower.offset),
        "silence": int(now - master.heard_at) if master else -1,
        "down_for": -1 if follower.down_since is None else int(now - follower.down_since),
        "has_synced": follower.has_synced and not (dispatcher and dispatcher.lanes.loss),
        "is_halted": follower.is_halted,
        "error": follower.error or (dispatcher.obstacle if dispatcher else ""),
        "snapshot_size": master.snapshot_size if master and is_syncing else 0,
        "snapshot_read": master.snapshot_read if master and is_syncing else 0,
    }

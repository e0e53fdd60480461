"""One process's stats as plain data: counters under `counts`, and gauges under `levels`."""

import os
import resource
from typing import Any, cast

from shardkv.engine.blocking import Wait
from shardkv.engine.call import Call
from shardkv.engine.context import PROXY_NUMBER, ServerContext
from shardkv.engine.namespace import Namespace
from shardkv.engine.procedures import SAMPLE_STATS
from shardkv.engine.registry import ALL_COMMANDS
from shardkv.engine.shared_state import STATS_EPOCH
from shardkv.engine.stats.client_rows import client_footprint
from shardkv.engine.stats.counters import Stats
from shardkv.engine.stats.resident import resident_bytes as resident_bytes
from shardkv.store.database import Database


@SAMPLE_STATS.implement
def _reading(context: ServerContext) -> dict[str, Any]:
    # The proxy also lists the clients whose sockets it has lent, but does not know their state.
    held: list[Call] = [call for call in context.clients.calls() if call.descriptor() >= 0]
    stats = context.namespaces.total_stats()
    commands, histograms = _command_figures(stats)
    dbs = context.keyspace.owned
    db_levels = {int(db.index): _db_levels(db) for db in dbs if db.size()}
    for call in held:
        levels = db_levels.setdefault(call.client.db, {})
        levels["clients"] = levels.get("clients", 0) + 1
    return {
        "pid": os.getpid(),
        "epoch": context.shared.topic(STATS_EPOCH).get(b"", 0),
        "cpu": cpu_microseconds(),
        "counts": _counts(context, stats),
        "errors": stats.errors,
        "commands": commands,
        "histograms": histograms,
        "db_counts": {int(db.index): _db_counts(db) for db in dbs if db.stats.is_used()},
        "levels": _levels(context) | _client_levels(context, held) | _listener_levels(context),
        "db_levels": db_levels,
    }


def cpu_microseconds() -> dict[str, int]:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return {"sys": round(usage.ru_stime * 1e6), "user": round(usage.ru_utime * 1e6)}


def _counts(context: ServerContext, stats: Stats) -> dict[str, int]:
    counts: dict[str, int] = {
        "total_connections_received": stats.connections,
        "total_commands_processed": stats.commands(),
        "total_net_input_bytes": stats.bytes_in,
        "total_net_output_bytes": stats.bytes_out,
        "rejected_connections": stats.rejected_connections,
        "evicted_clients": stats.evicted_clients,
        "evicted_scripts": sum([each.scripts.evicted for each in context.namespaces.live.values()]),
        "total_error_replies": stats.error_replies,
        "total_reads_processed": stats.reads,
        "total_writes_processed": stats.writes,
        "client_query_buffer_limit_disconnections": stats.input_limit_closes,
        "client_output_buffer_limit_disconnections": stats.output_limit_closes,
        "lazyfreed_objects": context.keyspace.lazyfree.freed,
    }
    for reason, count in stats.access_denied.items():
        counts["denied_" + reason.decode()] = count
    return counts


def _levels(context: ServerContext) -> dict[str, int]:
    dbs = context.keyspace.owned
    namespaces = context.namespaces.live.values()
    rates = [each.stats.rates(context.timers.clock() / 1000) for each in namespaces]
    commands, bytes_in, bytes_out = map(sum, zip(*rates, strict=True))
    return {
        "commands_per_second": commands,
        "input_per_second": bytes_in,
        "output_per_second": bytes_out,
        "used_memory": context.keyspace.footprint(),
        "used_memory_rss": resident_bytes(),
        "empty_process": context.resident_at_start - context.keyspace.overhead(),
        "used_memory_vm_eval": sum([each.scripts.used_memory() for each in namespaces]),
        "used_memory_vm_functions": sum([each.libraries.used_memory() for each in namespaces]),
        "lazyfree_pending_objects": context.keyspace.lazyfree.pending(),
        "total_watched_keys": sum([len(db.watches.by_key) for db in dbs]),
        "total_blocking_keys": sum([len(db.waiters) for db in dbs]),
    }


def _client_levels(context: ServerContext, held: list[Call]) -> dict[str, int]:
    buffers = [call.buffer_sizes() for call in held]
    calls: list[Call] = context.clients.calls()
    waits = [cast(Wait, call.waiter) for call in calls if call.waiter is not None]
    woken_by_deletion = {(w.db, key) for w in waits if w.wakes_on_delete for key in w.keys}
    return {
        "connected_clients": len(calls) if context.number == PROXY_NUMBER else 0,
        "blocked_clients": sum([call.is_blocked() for call in calls]),
        "clients_in_timeout_table": sum([wait.timer != 0 for wait in waits]),
        "total_blocking_keys_on_nokey": len(woken_by_deletion),
        "watching_clients": sum([len(call.client.watched_dbs) > 0 for call in held]),
        "mem_clients_normal": sum([client_footprint(call) for call in held]),
        "largest_input": max([unread for unread, _ in buffers], default=0),
        "largest_output": max([unsent for _, unsent in buffers], default=0),
    }


def _listener_levels(context: ServerContext) -> dict[str, int]:
    total: dict[str, int] = {}
    for namespace in context.namespaces.live.values():
        for name, level in _listeners_of(namespace).items():
            total[name] = total.get(name, 0) + level
    return total


def _listeners_of(namespace: Namespace) -> dict[str, int]:
    subscriptions = namespace.subscriptions
    subscribers = {client_id for kind in subscriptions.kinds for client_id in kind.by_client}
    return {
        "pubsub_clients": len(subscribers),
        "pubsub_channels": len(subscriptions.channels.by_name),
        "pubsub_patterns": len(subscriptions.patterns.by_name),
        "pubsubshard_channels": len(subscriptions.shard_channels.by_name),
        "tracking_clients": len(namespace.listeners.trackers),
        "tracking_total_keys": namespace.notifier.tracked.key_count,
        "tracking_total_items": namespace.notifier.tracked.item_count,
        "tracking_total_prefixes": len(namespace.listeners.prefixes.by_name),
    }


def _command_figures(total: Stats) -> tuple[dict[bytes, Any], dict[bytes, Any]]:
    commands: dict[bytes, Any] = {}
    histograms: dict[bytes, Any] = {}
    for number, stats in sorted(total.by_command.items()):
        if stats.calls or stats.rejected or stats.failed:
            name = ALL_COMMANDS[number].name
            commands[name] = {
                "calls": stats.calls,
                "usec": round(stats.seconds * 1e6),
                "rejected_calls": stats.rejected,
                "failed_calls": stats.failed,
            }
            if len(stats.histogram):
                histograms[name] = stats.filled_buckets()
    return commands, histograms


def _db_counts(db: Database) -> dict[str, int]:
    stats = db.stats
    return {
        "commands": stats.commands,
        "usec": round(stats.seconds * 1e6),
        "hits": stats.hits,
        "misses": stats.misses,
        "expired": stats.expired,
        "expired_fields": stats.expired_fields,
        "evicted": stats.evicted,
    }


def _db_levels(db: Database) -> dict[str, int]:
    return {
        "keys": db.size(),
        "expires": db.keys_with_deadlines(),
        "avg_ttl": max(db.mean_deadline() - int(db.execution.now), 0),
        "subexpiry": db.keys_with_field_deadlines(),
        "used_memory": db.used_memory(),
    }

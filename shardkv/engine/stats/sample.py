"""One process's stats as plain data: counters under `counts`, and gauges under `levels`.

A tenant's sample covers that tenant alone. The host's totals cover every namespace, while its rows
of dbs leave out the tenants' dbs, so that its size does not grow with the number of tenants.
"""

import os
import resource
from typing import Any, cast

from librt.time import time
from mypy_extensions import i64

from shardkv.config.tenant import HOST
from shardkv.engine.blocking import Wait
from shardkv.engine.call import Call
from shardkv.engine.conditions import IS_BUSY
from shardkv.engine.context import PROXY_NUMBER, ServerContext
from shardkv.engine.namespace import Namespace
from shardkv.engine.procedures import SAMPLE_STATS
from shardkv.engine.registry import ALL_COMMANDS
from shardkv.engine.shared_state import STATS_EPOCH
from shardkv.engine.stats.client_rows import client_footprint
from shardkv.engine.stats.counters import Stats
from shardkv.engine.stats.resident import resident_bytes as resident_bytes
from shardkv.engine.surroundings import NO_DB, RUNNING_DB_BITS
from shardkv.store.database import Database

Row = dict[str, int]


@SAMPLE_STATS.implement
def _reading(context: ServerContext, tenant: int, by_tenant: bool) -> dict[str, Any]:
    """With `by_tenant`, the host's sample also has a row for each tenant."""
    sample: dict[str, Any] = {
        "pid": os.getpid(),
        "epoch": context.shared.topic(STATS_EPOCH).get(b"", 0),
        "running": _busy_script(context),
    }
    if tenant == HOST:
        sample |= _of_server(context)
        if by_tenant:
            tenants = [each for each in context.namespaces.live.values() if each.id != HOST]
            sample |= _tenant_rows(context, tenants, context.clients.calls())
    elif tenant in context.namespaces.live:
        sample |= _of_tenant(context, context.namespaces.live[tenant])
    return sample


def cpu_microseconds() -> Row:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return {"sys": round(usage.ru_stime * 1e6), "user": round(usage.ru_utime * 1e6)}


def running_db(running: int) -> int:
    """The db in a value of `Peers.running`, or -1 if no command runs."""
    return running % (1 << RUNNING_DB_BITS) - 1


def _busy_script(context: ServerContext) -> list[int]:
    """Its db and its microseconds so far, which no counter has until it ends."""
    if not context.mode & IS_BUSY:
        return [-1, 0]
    # The clock of commands stands still during a script, to the millisecond.
    began = int(context.keyspace.execution.now) + 1
    return [running_db(context.peers.running), max(int(time() * 1e6) - began * 1000, 0)]


def _of_server(context: ServerContext) -> dict[str, Any]:
    keyspace = context.keyspace
    namespaces = list(context.namespaces.live.values())
    calls: list[Call] = context.clients.calls()
    stats = context.namespaces.total_stats()
    dbs = _of_note(keyspace.owned)
    sample = _totals(context, namespaces, stats, dbs, calls)
    sample["cpu"] = cpu_microseconds()
    sample["counts"]["lazyfreed_objects"] = keyspace.lazyfree.freed
    sample["levels"] |= {
        "used_memory": keyspace.footprint(),
        "used_memory_rss": resident_bytes(),
        "empty_process": context.resident_at_start - keyspace.overhead(),
        "lazyfree_pending_objects": keyspace.lazyfree.pending(),
    }
    own_dbs = [db for db in dbs if db.tenant == HOST]
    return sample | _db_rows(context.namespaces.host, own_dbs, calls)


def _of_tenant(context: ServerContext, namespace: Namespace) -> dict[str, Any]:
    everyone: list[Call] = context.clients.calls()
    calls = [call for call in everyone if call.namespace is namespace]
    dbs = _owned_dbs(context, namespace)
    sample = _totals(context, [namespace], namespace.stats, dbs, calls)
    sample["counts"]["total_connections_received"] += namespace.stats.logins
    sample["levels"]["used_memory"] = _used_memory(context, namespace, dbs)
    return sample | _db_rows(namespace, dbs, calls) | _tenant_rows(context, [namespace], calls)


def _owned_dbs(context: ServerContext, namespace: Namespace) -> list[Database]:
    dbs = [context.keyspace.by_index[index] for index in namespace.dbs.all()]
    return _of_note([db for db in dbs if db is not None])


def _of_note(dbs: list[Database]) -> list[Database]:
    """Without those whose figures are all 0, which most of the tenants' many dbs are."""
    return [
        db
        for db in dbs
        if db.used_memory() or db.stats.is_used() or len(db.waiters) or len(db.watches.by_key)
    ]


def _used_memory(context: ServerContext, namespace: Namespace, dbs: list[Database]) -> int:
    """What a tenant's `maxmemory` limits. Its code is counted once, where its first db is."""
    used = namespace.code_size() if context.owns(namespace.dbs.first()) else i64(0)
    for db in dbs:
        used += db.used_memory()
    return used


def _held(calls: list[Call]) -> list[Call]:
    """The proxy also lists the clients whose sockets it has lent, but does not know their state."""
    return [call for call in calls if call.descriptor() >= 0]


# Totals


def _totals(
    context: ServerContext,
    namespaces: list[Namespace],
    stats: Stats,
    dbs: list[Database],
    calls: list[Call],
) -> dict[str, Any]:
    commands, histograms = _command_figures(stats)
    counts = _counts(stats) | _key_counts(dbs)
    counts["evicted_scripts"] = sum([each.scripts.evicted for each in namespaces])
    now = context.timers.clock() / 1000
    levels = _key_levels(dbs) | _client_levels(context, calls) | _namespace_levels(namespaces, now)
    if any(not each.tenant for each in namespaces):  # Only the host may MIGRATE.
        levels["migrate_cached_sockets"] = context.outbound.idle_count()
    return {
        "counts": counts,
        "levels": levels,
        "errors": stats.errors,
        "commands": commands,
        "histograms": histograms,
    }


def _counts(stats: Stats) -> Row:
    counts: Row = {
        "total_connections_received": stats.connections,
        "total_commands_processed": stats.commands(),
        "total_net_input_bytes": stats.bytes_in,
        "total_net_output_bytes": stats.bytes_out,
        "rejected_connections": stats.rejected_connections,
        "evicted_clients": stats.evicted_clients,
        "total_error_replies": stats.error_replies,
        "total_reads_processed": stats.reads,
        "total_writes_processed": stats.writes,
        "client_query_buffer_limit_disconnections": stats.input_limit_closes,
        "client_output_buffer_limit_disconnections": stats.output_limit_closes,
    }
    for reason, count in stats.access_denied.items():
        counts["denied_" + reason.decode()] = count
    return counts


def _key_counts(dbs: list[Database]) -> Row:
    used = [db.stats for db in dbs if db.stats.is_used()]
    return {
        "hits": sum([stats.hits for stats in used]),
        "misses": sum([stats.misses for stats in used]),
        "expired": sum([stats.expired for stats in used]),
        "expired_fields": sum([stats.expired_fields for stats in used]),
        "evicted": sum([stats.evicted for stats in used]),
    }


def _key_levels(dbs: list[Database]) -> Row:
    filled = [db for db in dbs if db.size()]
    return {
        "keys": sum([db.size() for db in filled]),
        "dataset": sum([db.used_memory() for db in filled]),
        **_savings(filled),
        "total_watched_keys": sum([len(db.watches.by_key) for db in dbs if db.watches.by_key]),
        "total_blocking_keys": sum([len(db.waiters) for db in dbs if db.waiters]),
    }


def _savings(dbs: list[Database]) -> Row:
    """Bookkeeping can outweigh what compression saves, and that is shown as no saving."""
    savings: list[int] = [db.saved_memory() for db in dbs]
    return {"saved_memory": sum([max(each, 0) for each in savings]), "net_saving": sum(savings)}


def _client_levels(context: ServerContext, calls: list[Call]) -> Row:
    held = _held(calls)
    buffers = [call.buffer_sizes() for call in held]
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


def _namespace_levels(namespaces: list[Namespace], now: float) -> Row:
    """The first is the one that asks. Sweeping the others' Lua states too could take seconds."""
    asker = namespaces[0]
    rates = [each.stats.rates(now) for each in namespaces]
    # Subscribers and trackers are among a namespace's connections.
    connected = [each for each in namespaces if each is asker or each.connections]
    subscriptions = [each.subscriptions for each in connected]
    subscribers = {
        client_id for each in subscriptions for kind in each.kinds for client_id in kind.by_client
    }
    tracked = [each.notifier.tracked for each in namespaces if each.notifier.tracked.key_count]
    return {
        "commands_per_second": sum([commands for commands, _, _ in rates]),
        "input_per_second": sum([bytes_in for _, bytes_in, _ in rates]),
        "output_per_second": sum([bytes_out for _, _, bytes_out in rates]),
        "used_memory_vm_eval": sum([n.scripts.used_memory(n is asker) for n in namespaces]),
        "used_memory_vm_functions": sum([n.libraries.used_memory(n is asker) for n in namespaces]),
        "pubsub_clients": len(subscribers),
        "pubsub_channels": sum([len(each.channels.by_name) for each in subscriptions]),
        "pubsub_patterns": sum([len(each.patterns.by_name) for each in subscriptions]),
        "pubsubshard_channels": sum([len(each.shard_channels.by_name) for each in subscriptions]),
        "tracking_clients": sum([len(each.listeners.trackers) for each in connected]),
        "tracking_total_keys": sum([each.key_count for each in tracked]),
        "tracking_total_items": sum([each.item_count for each in tracked]),
        "tracking_total_prefixes": sum([len(n.listeners.prefixes.by_name) for n in connected]),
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


# A row for each db


def _db_rows(namespace: Namespace, dbs: list[Database], calls: list[Call]) -> dict[str, Any]:
    """By the namespace's own db numbers."""
    number_of = namespace.dbs.number_of
    counts = {number_of(db.index): _db_counts(db) for db in dbs if db.stats.is_used()}
    for index, keyless in namespace.stats.keyless.items():
        _add(counts.setdefault(number_of(index), {}), "commands", keyless.calls)
    for index, account in namespace.usage.by_db.items():
        if index != NO_DB and account.seconds > 0.0:
            counts.setdefault(number_of(index), {})["usec"] = round(account.seconds * 1e6)
    levels = {number_of(db.index): _db_levels(db) for db in dbs if db.size()}
    for call in _held(calls):
        if call.namespace is namespace:
            _add(levels.setdefault(number_of(call.client.db), {}), "clients", 1)
    return {"db_counts": counts, "db_levels": levels}


def _add(row: Row, name: str, amount: int) -> None:
    row[name] = row.get(name, 0) + amount


def _db_counts(db: Database) -> Row:
    return {"commands": db.stats.commands} | _key_counts([db])


def _db_levels(db: Database) -> Row:
    return {
        "keys": db.size(),
        "expires": db.keys_with_deadlines(),
        "avg_ttl": max(db.mean_deadline() - int(db.execution.now), 0),
        "subexpiry": db.keys_with_field_deadlines(),
        "used_memory": db.used_memory(),
        **_savings([db]),
    }


# A row for each tenant


def _tenant_rows(
    context: ServerContext, tenants: list[Namespace], calls: list[Call]
) -> dict[str, Any]:
    """By id. Most tenants are idle or served elsewhere, so zeros are left out."""
    counts: dict[int, Row] = {}
    levels: dict[int, Row] = {}
    refusals: dict[int, dict[bytes, int]] = {}
    for tenant in tenants:
        dbs = _owned_dbs(context, tenant)
        counts[tenant.id] = _nonzero(_tenant_counts(tenant) | _key_counts(dbs))
        levels[tenant.id] = _nonzero(_tenant_levels(context, tenant, dbs))
        if tenant.stats.refusals:
            refusals[tenant.id] = tenant.stats.refusals
    for call in calls:
        row = levels.get(call.namespace.id)
        if row is not None and context.number == PROXY_NUMBER:
            _add(row, "clients", 1)
        if row is not None and call.descriptor() >= 0:
            _add(row, "client_memory", client_footprint(call))
    return {"tenant_counts": counts, "tenant_levels": levels, "refusals": refusals}


def _tenant_counts(tenant: Namespace) -> Row:
    stats = tenant.stats
    return {
        "commands": stats.commands(),
        "cpu_usec": round(tenant.usage.seconds() * 1e6),
        "errors": stats.error_replies,
        "connections": stats.connections + stats.logins,
        "net_input_bytes": stats.bytes_in,
        "net_output_bytes": stats.bytes_out,
    }


def _tenant_levels(context: ServerContext, tenant: Namespace, dbs: list[Database]) -> Row:
    return {
        "keys": sum([db.size() for db in dbs]),
        "used_memory": _used_memory(context, tenant, dbs),
        **_savings(dbs),
        "lua_memory": tenant.scripts.used_memory(False) + tenant.libraries.used_memory(False),
    }


def _nonzero(row: Row) -> Row:
    return {name: amount for name, amount in row.items() if amount}

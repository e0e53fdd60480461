"""INFO's memory section, and MEMORY's subcommands."""

import ctypes
import os
from collections.abc import Iterator
from dataclasses import replace

from shardkv.commands.admin.config import settings_seen_by
from shardkv.commands.admin.server import ServerCall
from shardkv.commands.admin.stats_collector import PATIENCE, Report, report_for
from shardkv.engine.access.permissions import refusal_of
from shardkv.engine.command import OWN, REFUSED, SERVER
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import RETURN_FREE_MEMORY
from shardkv.engine.registry import COMMANDS, Family
from shardkv.engine.scripts.libraries import library_codes
from shardkv.engine.shared_state import FUNCTIONS, LOADED_SCRIPTS, SEEN_SCRIPTS, TENANTS, scoped

command = Family("server", scope=SERVER)

_NEARLY_FULL = 0.9
_NOTABLE = 128 << 20  # Bytes. This is well above what an empty process takes.


def human_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f}B"
    for unit in "KMGTP":  # noqa: B007 (the last one is used below)
        size /= 1024
        if size < 1024:
            break
    return f"{size:.2f}{unit}"


async def report_shown_to(call: ServerCall, by_tenant: bool = False) -> Report:
    """How well a value compresses tells of the other values that its dictionary was trained on.

    So a user who may not read them all is shown the sizes as they would be without compression.
    """
    report = await report_for(call.server, call.tenant, by_tenant)
    return report if _may_read_everything(call) else _with_plain_sizes(call, report)


def _may_read_everything(call: ServerCall) -> bool:
    """The host's figures cover the tenants, whose keys it reads only by dumping them."""
    user = call.user
    if user.tenant or not call.server.shared.topic(TENANTS):
        return user.reads_every_key
    dump = COMMANDS[b"tenant"].subcommands[b"dump"]
    return user.reads_every_key and refusal_of(user, dump, [b"dump", b""], 0, 1) is None


def _with_plain_sizes(call: ServerCall, report: Report) -> Report:
    """This changes the report's rows in place."""
    total = report.total
    is_compressed = total.levels["saved_memory"] or total.levels["net_saving"]
    total.levels["dataset"] += total.levels["net_saving"]
    wholes = [sample.levels for sample in (total, *report.processes.values())]
    for row in (*wholes, *total.db_levels.values(), *total.tenant_levels.values()):
        row["used_memory"] += row["net_saving"]
        row["saved_memory"] = 0
    if is_compressed:  # The resident size would give the saving away.
        for row in wholes:
            row["used_memory_rss"] = row["used_memory"]
        total.levels["used_memory_rss"] = _needed(call, report)
    return replace(report, peak_memory=report.peak_plain_size)


def memory_fields(call: ServerCall, report: Report) -> dict[str, object]:
    settings, db = settings_seen_by(call), call.client.db
    levels = report.total.levels
    used, resident = levels["used_memory"], levels["used_memory_rss"]
    needed = _needed(call, report)
    dataset = levels["dataset"]
    scripts = _script_sizes(call)
    libraries = _library_bytes(call)
    lua, function_lua = levels["used_memory_vm_eval"], levels["used_memory_vm_functions"]
    backlog, for_replicas = levels["mem_replication_backlog"], levels["mem_clients_slaves"]

    def sized(name: str, size: int) -> dict[str, object]:
        return {name: size, f"{name}_human": human_size(size)}

    return {
        **sized("used_memory", used),
        **sized("used_memory_rss", resident),
        **sized("used_memory_peak", report.peak_memory),
        "used_memory_peak_perc": f"{_percent(used, report.peak_memory):.2f}%",
        "used_memory_overhead": used - dataset,
        "used_memory_dataset": dataset,
        "used_memory_dataset_perc": f"{_percent(dataset, used):.2f}%",
        **sized("saved_memory", levels["saved_memory"]),
        **sized("total_system_memory", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
        **sized("used_memory_lua", lua),
        "used_memory_vm_eval": lua,
        "used_memory_scripts_eval": sum(scripts),
        "number_of_cached_scripts": len(scripts),
        "number_of_libraries": len(call.server.shared.topic(scoped(FUNCTIONS, call.client.tenant))),
        "used_memory_vm_functions": function_lua,
        **sized("used_memory_vm_total", lua + function_lua),
        "used_memory_functions": libraries,
        **sized("used_memory_scripts", sum(scripts) + libraries),
        **sized("maxmemory", settings.maxmemory),
        # Job queues read this to learn whether their keys can be evicted.
        "maxmemory_policy": settings.db_maxmemory_policy.get(db, settings.maxmemory_policy),
        "mem_fragmentation_ratio": f"{resident / needed:.2f}",
        "mem_fragmentation_bytes": resident - needed,
        "mem_process_overhead": _process_overhead(report),
        "mem_replication_backlog": backlog,
        "mem_total_replication_buffers": backlog + for_replicas,
        "mem_not_counted_for_evict": 0,
        "mem_clients_slaves": for_replicas,
        "mem_clients_normal": levels["mem_clients_normal"],
        "mem_allocator": "pymalloc",
        "active_defrag_running": 0,
        "lazyfree_pending_objects": levels["lazyfree_pending_objects"],
        "lazyfreed_objects": report.total.counts["lazyfreed_objects"],
    }


def _process_overhead(report: Report) -> int:
    """What the processes take with no data and no clients. The supervisor never has either."""
    return report.total.levels["empty_process"] + report.supervisor.levels["used_memory_rss"]


def _needed(call: ServerCall, report: Report) -> int:
    """The resident memory that is accounted for. The rest is fragmentation.

    Redis divides by `used_memory`, which there includes start-up memory, buffers and Lua.
    Fragmentation belongs to a process, so a tenant is shown none.
    """
    if call.tenant is not None:
        return report.total.levels["used_memory_rss"]
    parts = (
        *("used_memory", "mem_clients_normal", "used_memory_vm_eval", "used_memory_vm_functions"),
        *("mem_replication_backlog", "mem_clients_slaves"),
    )
    return _process_overhead(report) + sum(report.total.levels[name] for name in parts)


def _script_sizes(call: ServerCall) -> list[int]:
    shared, tenant = call.server.shared, call.client.tenant
    seen, loaded = (shared.topic(scoped(name, tenant)) for name in (SEEN_SCRIPTS, LOADED_SCRIPTS))
    return [size for size, *_ in (seen | loaded).values()]


def _library_bytes(call: ServerCall) -> int:
    return sum(map(len, library_codes(call.server.shared, call.client.tenant).values()))


def _percent(part: int, whole: int) -> float:
    return 100 * part / max(whole, 1)


@command("MEMORY|STATS", "Returns what the memory is used for.", arity=2, in_tenant=OWN)
async def memory_stats(call: ServerCall) -> None:
    report = await report_shown_to(call)
    levels = report.total.levels
    used, resident = levels["used_memory"], levels["used_memory_rss"]
    dataset, keys = levels["dataset"], levels["keys"]
    call.reply.tree(
        {
            "peak.allocated": report.peak_memory,
            "total.allocated": used,
            "replication.backlog": levels["mem_replication_backlog"],
            "clients.slaves": levels["mem_clients_slaves"],
            "clients.normal": levels["mem_clients_normal"],
            "lua.caches": sum(_script_sizes(call)),
            "functions.caches": _library_bytes(call),
            **{
                f"db.{db}": {
                    "keys.count": row["keys"],
                    "dataset.bytes": row["used_memory"],
                    "saved.bytes": row["saved_memory"],
                }
                for db, row in sorted(report.total.db_levels.items())
                if row["keys"]
            },
            "overhead.total": used - dataset,
            "keys.count": keys,
            "keys.bytes-per-key": dataset // max(keys, 1),
            "dataset.bytes": dataset,
            "dataset.percentage": _percent(dataset, used),
            "saved.bytes": levels["saved_memory"],
            "peak.percentage": _percent(used, report.peak_memory),
            "fragmentation": resident / _needed(call, report),
            "fragmentation.bytes": resident - _needed(call, report),
        }
    )


@command("MEMORY|DOCTOR", "Points out what looks wrong with the memory.", arity=2, in_tenant=OWN)
async def memory_doctor(call: ServerCall) -> None:
    findings = list(_findings(call, await report_shown_to(call)))
    call.reply.verbatim("\n".join([*(findings or ["Nothing looks wrong."]), ""]).encode())


def _findings(call: ServerCall, report: Report) -> Iterator[str]:
    settings = settings_seen_by(call)
    total = report.total
    limits = [("The server", total.levels["used_memory"], settings.maxmemory)] + [
        (f"Db {db}", total.db_levels[db]["used_memory"], limit)
        for db, limit in settings.db_maxmemory.items()
    ]
    for subject, used, limit in limits:
        if limit and used > _NEARLY_FULL * limit:
            yield f"{subject} uses {human_size(used)} of its limit of {human_size(limit)}."
    for shard in report.shards if call.tenant is None else []:
        levels = report.processes[shard.number].levels
        used, resident = levels["used_memory"], levels["used_memory_rss"]
        if resident > 2 * used + _NOTABLE:
            yield (
                f"Worker {shard.number} holds {human_size(resident)} for {human_size(used)} of"
                " data. MEMORY PURGE may give some back."
            )
    if (buffers := total.levels["mem_clients_normal"]) > _NOTABLE:
        yield f"Clients' buffers hold {human_size(buffers)}. CLIENT LIST shows whose."


@command("MEMORY|PURGE", "Gives free memory back to the system.", arity=2, in_tenant=REFUSED)
async def memory_purge(call: ServerCall) -> None:
    await call.server.broadcast(RETURN_FREE_MEMORY, patience=PATIENCE)
    call.reply.ok()


@RETURN_FREE_MEMORY.implement
def _return_free_memory(context: ServerContext) -> None:
    # glibc has it, and musl does not need it.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


@command("MEMORY|MALLOC-STATS", "Says that the allocator keeps no figures.", arity=2, in_tenant=OWN)
async def memory_malloc_stats(call: ServerCall) -> None:
    call.reply.text("Stats not supported for the current allocator")

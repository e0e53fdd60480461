"""What is said about the server's memory: INFO's section, and MEMORY's subcommands."""

import os

from shardkv.commands.admin.census import Report
from shardkv.commands.admin.server import Server
from shardkv.commands.shared import FUNCTIONS, LOADED_SCRIPTS, SEEN_SCRIPTS


def human_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f}B"
    for unit in "KMGTP":  # noqa: B007 (the last one is used below)
        size /= 1024
        if size < 1024:
            break
    return f"{size:.2f}{unit}"


def memory_fields(server: Server, report: Report) -> dict[str, object]:
    settings = server.shared.settings
    levels = report.total.levels
    used, resident = levels["used_memory"], levels["used_memory_rss"]
    dataset = report.total.over_dbs("used_memory")
    scripts = _script_sizes(server)
    libraries = sum(map(len, server.shared.topic(FUNCTIONS).values()))
    lua, function_lua = levels["used_memory_vm_eval"], levels["used_memory_vm_functions"]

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
        **sized("total_system_memory", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
        **sized("used_memory_lua", lua),
        "used_memory_vm_eval": lua,
        "used_memory_scripts_eval": sum(scripts),
        "number_of_cached_scripts": len(scripts),
        "number_of_libraries": len(server.shared.topic(FUNCTIONS)),
        "used_memory_vm_functions": function_lua,
        **sized("used_memory_vm_total", lua + function_lua),
        "used_memory_functions": libraries,
        **sized("used_memory_scripts", sum(scripts) + libraries),
        **sized("maxmemory", settings.maxmemory),
        "maxmemory_policy": settings.maxmemory_policy,
        "mem_fragmentation_ratio": f"{resident / max(used, 1):.2f}",
        "mem_fragmentation_bytes": resident - used,
        "mem_replication_backlog": 0,
        "mem_clients_slaves": 0,
        "mem_clients_normal": levels["mem_clients_normal"],
        "mem_allocator": "pymalloc",
        "active_defrag_running": 0,
        "lazyfree_pending_objects": levels["lazyfree_pending_objects"],
        "lazyfreed_objects": report.total.counts["lazyfreed_objects"],
    }


def _script_sizes(server: Server) -> list[int]:
    seen = {sha: body for sha, (body, _) in server.shared.topic(SEEN_SCRIPTS).items()}
    return [len(body) for body in (seen | server.shared.topic(LOADED_SCRIPTS)).values()]


def _percent(part: int, whole: int) -> float:
    return 100 * part / max(whole, 1)

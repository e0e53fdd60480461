"""What is checked before anything changes. Each check raises MigrationError, or yields notes."""

import contextlib
from collections.abc import Iterator

from shardkv.commands.admin.memory_report import human_size
from shardkv.config.text import to_text
from shardkv_supervisor.tools.migrate.sides import (
    FENCE,
    MIN_REPLICAS,
    Fields,
    MigrationError,
    RefusedError,
    Source,
    Target,
    keys_by_db,
)
from shardkv_supervisor.tools.selection import list_tenants, map_of

_DEFAULT_DATABASES = 16
# Each call takes the source about a millisecond. Sending every key's name here would take minutes.
_FIND_FOREIGN_KEY = """
local known = {string=1, list=1, set=1, zset=1, hash=1, stream=1, none=1}
local page = redis.call('SCAN', ARGV[1], 'COUNT', 1000)
for _, key in ipairs(page[2]) do
    local kind = redis.call('TYPE', key).ok
    if not known[kind] then return {page[1], key, kind} end
end
return {page[1]}
"""


def check_roles(source: Source, target: Target) -> None:
    """These hold for every run, also one that finds the target following already."""
    theirs, ours = source.info(), target.info()
    if "shardkv_version" not in ours:
        raise MigrationError(
            "the target is not shardkv. The URL is the source; -p names the target"
        )
    if "proxy_pid" not in ours:
        raise MigrationError("log in to the target as the host, and name the tenant with --tenant")
    mode = theirs.get("redis_mode") or theirs.get("server_mode") or "standalone"
    if mode != "standalone":
        raise MigrationError(f"{source.name} is in {mode} mode. Name a standalone master")
    if target.tenant and ours["role"] != "master":
        raise MigrationError("the target is a replica. Run this against its master")
    if target.tenant and int(theirs.get("tenants", 0)):
        raise MigrationError(f"{source.name} has tenants. Log in to it as the one that is to move")
    with target.talking():
        tenants = [name for name in list_tenants(target.client) if target.tenant in (None, name)]
    inside = [ours, *(target.info("server", f"tenant={name}") for name in tenants)]
    if any(each["run_id"] == theirs.get("run_id") for each in inside):
        raise MigrationError(f"{source.name} is the target itself, or a part of it")


def check_vacancy(target: Target) -> None:
    if not target.exists():
        return
    info = target.own_info()
    held = {
        "keys": sum(keys_by_db(info).values()),
        "function libraries": int(info["number_of_libraries"]),
        "tenants": int(info.get("tenants", 0)),
    }
    if (master := target.master()) is not None:
        what = f"follows {master[0]}:{master[1]}"
    elif any(held.values()):
        what = f"is not empty ({', '.join(f'{name}: {n:,}' for name, n in held.items() if n)})"
    else:
        return
    other_way = "another tenant" if target.tenant else "a tenant with --tenant"
    raise MigrationError(
        f"{target.name} {what}, and following the source replaces its data. Name {other_way}, or"
        " pass --replace"
    )


def is_copy_of(source: Source, target: Target) -> bool:
    """Whether a target that follows the source's address has nothing to lose by going on.

    The address alone does not tell: tenants share one, and the source may have lost its data.
    """
    ours, theirs = target.own_info(), source.info("replication")
    is_same_history = ours["master_replid"] in (theirs["master_replid"], theirs["master_replid2"])
    return is_same_history or not (keys_by_db(ours) or int(ours.get("tenants_keys", 0)))


def check_not_left_behind(source: Source) -> None:
    """Repeating a command that had --replace would otherwise wipe the writes made since."""
    if source.setting(MIN_REPLICAS) == FENCE:
        raise MigrationError(
            f"{source.name} has been cut over already, so its data may be stale. To copy it anyway,"
            f" run `CONFIG SET {MIN_REPLICAS} 0` there"
        )
    if source.is_paused():
        raise MigrationError(
            f"{source.name} is paused, as a cut-over may have left it, so its data may be stale. To"
            " copy it anyway, run `CLIENT UNPAUSE` there"
        )


def databases_for(source: Source) -> int:
    """How many dbs a new tenant gets."""
    highest = max(keys_by_db(source.info("keyspace")), default=0)
    return int(source.setting("databases") or max(highest + 1, _DEFAULT_DATABASES))


def check_fit(source: Source, target: Target) -> Iterator[str]:
    info = source.info()
    yield from _check_dbs(source, target, info)
    _check_memory(target, info)
    if "shardkv_version" not in info:
        modules = _modules_of(source)
        yield from _check_commands(source, target, modules)
        if modules or int(info["redis_version"].split(".")[0]) >= 8:
            yield from _check_types(source, info)
    for name in ("maxmemory-policy", "notify-keyspace-events"):
        theirs, ours = source.setting(name), target.own_setting(name)
        if theirs is not None and sorted(theirs) != sorted(ours or ""):
            yield f"{name} is '{theirs}' on the source and '{ours}' here. Settings are not copied."


def check_room_to_write(target: Target) -> None:
    """A replica ignores its limits. After the promotion it would evict, or refuse writes."""
    for info in (target.own_info("memory"), target.info("memory")):
        used, limit = int(info["used_memory"]), int(info["maxmemory"])
        if 0 < limit < used:
            raise MigrationError(
                f"with the copy, {human_size(used)} are in use under a maxmemory of"
                f" {human_size(limit)}. Raise it before the cut-over"
            )


def _check_dbs(source: Source, target: Target, info: Fields) -> Iterator[str]:
    if not target.exists():
        return
    ours, highest = target.databases(), max(keys_by_db(info), default=0)
    if highest >= ours:
        raise MigrationError(
            f"the source has keys in db {highest}, and {target.name} has {ours} dbs. Raise its"
            " `databases`"
        )
    if (theirs := int(source.setting("databases") or 0)) > ours:
        yield f"The source has {theirs} dbs and {target.name} {ours}. A write beyond them stops it."


def _check_memory(target: Target, info: Fields) -> None:
    """The source's figure is only an estimate of ours, so `check_room_to_write` follows."""
    needed = int(info.get("used_memory_dataset", 0)) if keys_by_db(info) else 0
    server = target.info("memory")
    own = target.own_info("memory") if target.exists() else {}
    of_others = int(server["used_memory"]) - int(own.get("used_memory", 0))
    limits = [
        (f"the maxmemory of {target.name}", int(own.get("maxmemory", 0)), 0),
        ("the server's maxmemory", int(server["maxmemory"]), of_others),
        ("the machine's memory", int(server["total_system_memory"]), of_others),
    ]
    for name, limit, taken in limits:
        if limit and needed > limit - taken:
            raise MigrationError(
                f"the source has {human_size(needed)} of data, and {name} leaves room for"
                f" {human_size(max(limit - taken, 0))}"
            )


def _modules_of(source: Source) -> list[str]:
    with contextlib.suppress(RefusedError):
        return [to_text(map_of(module)[b"name"]) for module in source.run("MODULE", "LIST")]
    return []


def _check_commands(source: Source, target: Target, modules: list[str]) -> Iterator[str]:
    """Redis 8 comes with modules, so one counts only if it has been used."""
    stats = source.info("commandstats").items()
    used = {name.removeprefix("cmdstat_") for name, row in stats if not row.startswith("calls=0,")}
    ours = {to_text(name).partition("|")[0] for name in target.run("COMMAND", "LIST")}
    lacking = sorted(name for name in used if name.lower().partition("|")[0] not in ours)
    for module in modules if lacking else []:
        with contextlib.suppress(RefusedError):
            names = source.run("COMMAND", "LIST", "FILTERBY", "MODULE", module)
            of_module = {to_text(name).lower() for name in names}
            if found := [name.upper() for name in lacking if name.lower() in of_module]:
                raise MigrationError(
                    f"the source's clients use the module {module} ({', '.join(found)}), and"
                    " shardkv has no modules. If they no longer do, run CONFIG RESETSTAT there"
                )
    if lacking:
        yield f"The source has run commands that shardkv lacks: {', '.join(lacking).upper()}."


def _check_types(source: Source, info: Fields) -> Iterator[str]:
    try:
        for db in keys_by_db(info):
            source.run("SELECT", db)
            cursor = b""
            while cursor != b"0":
                cursor, *found = source.run("EVAL_RO", _FIND_FOREIGN_KEY, 0, cursor or b"0")
                if found:
                    raise MigrationError(
                        f"the source's key {to_text(found[0][:100])!r} in db {db} has the type"
                        f" {to_text(found[1])}, which shardkv lacks"
                    )
    except RefusedError as error:
        yield f"The keys' types were not checked ({error}). One that shardkv lacks stops the copy."

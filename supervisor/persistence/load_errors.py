"""What to tell the operator to do, for each reason that a file cannot be loaded."""

from pathlib import Path

from shardkv.formats.errors import Fault
from shardkv.persistence.files import FileError
from shardkv_supervisor.errors import FatalError

_DAMAGE = (Fault.CORRUPT, Fault.CHECKSUM, Fault.MISSING)
_RESTORE = "Restore it from a backup"
_REPAIR = _RESTORE + ", or run `shardkv check --repair {directory}` to keep what is sound."
_ANY_FILE = {
    Fault.MEMORY: "No damage was found. Give shardkv more memory, and start again.",
    Fault.DESCRIPTORS: "Raise the open-file limit, and start again.",
    Fault.TORN_TAIL: "Start with --aof-load-truncated yes to drop the unfinished write.",
    Fault.NEWER: "Run a newer shardkv.",
}
_OWN_FILE = _ANY_FILE | dict.fromkeys(_DAMAGE, _REPAIR)
_REDIS_FILE = {
    **_ANY_FILE,
    Fault.TOO_FEW_DATABASES: "Start with a larger --databases.",
    Fault.TENANTS_DB: "Import it into a new directory.",
    Fault.UNSUPPORTED: "Remove that data in Redis, have it save again, and start again.",
    Fault.UNREPEATABLE: "Have Redis compact its log with BGREWRITEAOF, and start again.",
    Fault.REFUSED_LIBRARY: "Delete that library in Redis, have it save again, and start again.",
    **dict.fromkeys(_DAMAGE, _RESTORE + ", or examine it with redis-check-rdb or redis-check-aof."),
}


def own_file_refused(problem: FileError, directory: Path) -> FatalError:
    return _refusal(problem, _OWN_FILE, directory)


def redis_file_refused(problem: FileError, directory: Path) -> FatalError:
    return _refusal(problem, _REDIS_FILE, directory)


def _refusal(problem: FileError, ways_out: dict[Fault, str], directory: Path) -> FatalError:
    way_out = ways_out.get(
        problem.kind,
        "Check the space and the permissions in {directory}, and start again.",
    )
    return FatalError(f"{problem}. Nothing was changed. {way_out.format(directory=directory)}")

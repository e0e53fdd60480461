"""The way out, for each reason that a file cannot be loaded."""

from pathlib import Path

from shardkv.persistence.files import OUT_OF_MEMORY
from shardkv_supervisor.errors import FatalError

_DAMAGE = ("corrupt", "checksum", "truncated", "missing")
_RESTORE = "Restore it from a backup"
_REPAIR = _RESTORE + ", or run `shardkv check --repair {directory}` to keep what is sound."
_ANY_FILE = {
    OUT_OF_MEMORY: "No damage was found. Give shardkv more memory, and start again.",
    "Too many open files": "Raise the open-file limit, and start again.",
    "aof-load-truncated": "Start with --aof-load-truncated yes to drop the unfinished write.",
    "newer than": "Run a newer shardkv.",
}
_OWN_FILE = _ANY_FILE | dict.fromkeys(_DAMAGE, _REPAIR)
_REDIS_FILE = {
    **_ANY_FILE,
    "`databases` is": "Start with a larger --databases.",
    "in place of its effects": "Have Redis compact its log with BGREWRITEAOF, and start again.",
    "does not support": "Remove that data in Redis, have it save again, and start again.",
    "fails with": "Have Redis compact its log with BGREWRITEAOF, and start again.",
    "refused with": "Delete that library in Redis, have it save again, and start again.",
    **dict.fromkeys(_DAMAGE, _RESTORE + ", or examine it with redis-check-rdb or redis-check-aof."),
}


def own_file_refused(problem: str, directory: Path) -> FatalError:
    return _refusal(problem, _OWN_FILE, directory)


def redis_file_refused(problem: str, directory: Path) -> FatalError:
    return _refusal(problem, _REDIS_FILE, directory)


def _refusal(problem: str, ways_out: dict[str, str], directory: Path) -> FatalError:
    cause = problem.replace(str(directory), "")
    way_out = next(
        (advice for sign, advice in ways_out.items() if sign in cause),
        "Check the space and the permissions in {directory}, and start again.",
    )
    return FatalError(f"{problem}. Nothing was changed. {way_out.format(directory=directory)}")

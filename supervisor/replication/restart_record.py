"""The replication histories as they stood at a clean stop, so that the next start can go on.

The file is of use only beside the very data files that the stop left. So it has their fingerprint,
and is ignored if anything has touched them since. Losing it costs a full sync, and nothing else.
"""

import contextlib
import json
import zlib
from pathlib import Path

from shardkv.persistence.files import create_private
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.replication.calls import Record


def write_records(directory: DataDirectory, records: dict[bytes, Record]) -> None:
    if records and directory.is_attached:
        scopes = {scope.decode(): record for scope, record in records.items()}
        with contextlib.suppress(OSError), create_private(_path(directory)) as file:
            file.write(json.dumps({"files": _fingerprint(directory), "scopes": scopes}).encode())


def take_records(directory: DataDirectory) -> dict[bytes, Record]:
    """Read the file and remove it."""
    if not directory.is_attached:
        return {}
    try:
        fields = json.loads(_path(directory).read_bytes())
        _path(directory).unlink()
        records = {name.encode(): Record(*each) for name, each in fields["scopes"].items()}
        return records if fields["files"] == _fingerprint(directory) else {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return {}


def _path(directory: DataDirectory) -> Path:
    return directory.path / "replication.json"


def _fingerprint(directory: DataDirectory) -> list[int]:
    shards = range(directory.manifest.workers)
    return [zlib.crc32(directory.manifest.encode()), *map(directory.load_size, shards)]

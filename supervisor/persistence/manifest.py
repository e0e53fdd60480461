"""The one file that says which other files are the data. Replacing it commits a change.

A feature that needs to keep more adds a field with a default, to `Manifest` or to `ShardFiles`,
and needs no new format. A field is written only while it differs from its default. So an older
shardkv opens a directory that does not use the feature, and refuses one that does.
"""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from shardkv.config.layout import Layout
from shardkv_supervisor.persistence.timeline import FOREVER, Segment, Timeline

FORMAT = 2


class NewerFormatError(ValueError):
    pass


class FieldTexts:
    """The JSON of each field's last value, which must not be changed in place.

    Every save commits several times, and leaves alone the fields that many tenants make long.
    """

    def __init__(self) -> None:
        self._last: dict[str, tuple[Any, str]] = {}

    def of(self, name: str, value: Any) -> str:
        if name not in self._last or self._last[name][0] is not value:
            plain = _changed_fields(value, Timeline()) if isinstance(value, Timeline) else value
            self._last[name] = value, f"{json.dumps(name)}: {json.dumps(plain, sort_keys=True)}"
        return self._last[name][1]


@dataclass(frozen=True)
class ShardFiles:
    """Names of files in one shard's directory."""

    # While there are logs, they and their base are the data, and are never older than the snapshot.
    base: str | None = None
    logs: list[str] = field(default_factory=list)
    # The log and its size at the snapshot's instant, from where a repair can replay it.
    log_offset: tuple[str, int] | None = None
    # Move logs to replay last. Either the worker was absent when the others were saved, or they
    # record a FLUSHALL that ran while the log was off.
    moves: list[str] = field(default_factory=list)
    # The first time, in Unix milliseconds, that the base and logs reach. Left at 0, it becomes the
    # time of the commit.
    since: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Manifest:
    placement: list[int]
    shards: list[ShardFiles]
    snapshot: str | None = None  # Every shard's directory has a file of this name.
    purged: list[int] = field(default_factory=list)  # Dbs that are off, and known to be in no file.
    # Each library's code by name. The bytes are kept as Latin-1 text.
    functions: dict[str, str] = field(default_factory=dict)
    tenants: dict[str, dict[str, Any]] = field(default_factory=dict)  # Each one's dbs and options.
    tenant_functions: dict[str, dict[str, str]] = field(default_factory=dict)  # By tenant.
    retired: list[int] = field(default_factory=list)  # The dbs of deleted tenants.
    shared_workers: int = 0  # As `placement` has them. 0 if that is not known.
    # The configured `databases`, and the number to which CONFIG SET has raised it, if it has.
    grown_databases: list[int] = field(default_factory=list)
    moved: list[int] = field(default_factory=list)  # Any shard may have stale copies of these dbs.
    # By db, for those that have moved with the log off: the shard whose snapshot still has it.
    saved_in: dict[str, int] = field(default_factory=dict)
    # By shard, how many swaps of a db with another shard's have been committed.
    swaps: dict[str, int] = field(default_factory=dict)
    importing: bool = False  # An import of Redis's files has begun and not finished.
    pristine: bool = False  # No snapshot or base has had any data so far.
    # The fingerprints, by name, of the files beside the manifest. Redis's are those that were
    # imported or passed over. None means that no record was kept, as in format 1.
    redis_files: dict[str, str] | None = None
    # The fingerprints of the snapshots that shardkv has published. A name has two while its file is
    # being replaced.
    published: dict[str, list[str]] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=Timeline)

    @staticmethod
    def empty(workers: int, placement: list[int]) -> "Manifest":
        return Manifest(placement, [ShardFiles()] * workers)

    @property
    def workers(self) -> int:
        return len(self.shards)

    def start(self, shard: int) -> str | None:
        """The file that a load begins with."""
        files = self.shards[shard]
        return files.base if files.logs else self.snapshot

    def load_names(self, shard: int) -> list[str]:
        """The files that a load reads, in order. A shard that is yet to be added has none."""
        if shard >= self.workers:
            return []
        files = self.shards[shard]
        return [name for name in (self.start(shard), *files.logs, *files.moves) if name]

    def names(self, shard: int) -> set[str]:
        return {*self.load_names(shard), *filter(None, [self.snapshot])}

    def segments(self) -> list[Segment]:
        """The kept ones, oldest first, and then the live ones."""
        shards = enumerate(self.shards)
        live = [
            Segment(n, s.since, FOREVER, s.base, s.logs) for n, s in shards if s.since and s.logs
        ]
        return [*self.timeline.kept, *live]

    def has_logs(self) -> bool:
        return any(files.logs for files in self.shards)

    def has_files(self) -> bool:
        return self.snapshot is not None or self.has_logs()

    def with_shard(self, shard: int, change: Callable[[ShardFiles], ShardFiles]) -> "Manifest":
        shards = [change(files) if n == shard else files for n, files in enumerate(self.shards)]
        return replace(self, shards=shards)

    def strays(self, shard: int) -> list[int]:
        return [db for db in self.moved if self.placement[db : db + 1] != [shard]]

    def swaps_of(self, shard: int) -> int:
        return self.swaps.get(str(shard), 0)

    def with_homes(self, shards: dict[int, int], is_logged: bool) -> "Manifest":
        """These dbs leave these shards. Without the log, the snapshot still has them there."""
        if is_logged or not self.has_files():
            return self
        return replace(self, saved_in={str(db): n for db, n in shards.items()} | self.saved_in)

    def with_swap(self, shards: dict[int, int], is_logged: bool) -> "Manifest":
        """Two dbs, which are given with their shards, have exchanged those."""
        first, second = shards
        placement = self.placement.copy()
        placement[first], placement[second] = shards[second], shards[first]
        return replace(
            self.with_homes(shards, is_logged),
            placement=placement,
            moved=sorted({*self.moved, *shards}),
            swaps=self.swaps | {str(n): self.swaps_of(n) + 1 for n in shards.values()},
        )

    def as_saved(self) -> "Manifest":
        """With each db in the shard from which a start of the whole server must load it."""
        homes = [self.saved_in.get(str(db), shard) for db, shard in enumerate(self.placement)]
        return replace(self, placement=homes, saved_in={})

    def with_only_snapshot(self, name: str) -> "Manifest":
        return replace(self, snapshot=name, shards=[ShardFiles()] * self.workers)

    def with_layout(self, layout: Layout) -> "Manifest":
        tenants = layout.stored_tenants()
        return replace(
            self,
            placement=self.placement if self.placement == layout.placement else [*layout.placement],
            tenants=tenants,
            tenant_functions={n: each for n, each in self.tenant_functions.items() if n in tenants},
            retired=layout.retired,
            shared_workers=layout.shared_workers,
            grown_databases=[layout.grown_from, layout.databases] if layout.grown_from else [],
        )

    def libraries(self, tenant: str = "") -> dict[bytes, bytes]:
        texts = self.tenant_functions.get(tenant, {}) if tenant else self.functions
        return {name.encode("latin-1"): code.encode("latin-1") for name, code in texts.items()}

    def with_functions(self, libraries: dict[bytes, bytes], tenant: str = "") -> "Manifest":
        texts = {name.decode("latin-1"): code.decode("latin-1") for name, code in libraries.items()}
        if not tenant:
            return replace(self, functions=texts)
        by_tenant = self.tenant_functions | {tenant: texts}
        return replace(self, tenant_functions={n: each for n, each in by_tenant.items() if each})

    def with_published(self, name: str, fingerprint: str) -> "Manifest":
        others = {n: known for n, known in (self.redis_files or {}).items() if n != name}
        return replace(self, redis_files=others, published=self.published | {name: [fingerprint]})

    def encode(self, texts: "FieldTexts | None" = None) -> bytes:
        texts = texts or FieldTexts()
        fields = {"format": FORMAT, **_changed_fields(self, Manifest([], []))}
        fields["shards"] = [_changed_fields(files, ShardFiles()) for files in self.shards]
        lines = [f" {texts.of(name, value)}," for name, value in fields.items()]
        return "\n".join(["{", *lines, f' "checksum": {_checksum(fields, texts)}', "}\n"]).encode()

    @staticmethod
    def decode(data: bytes) -> "Manifest":
        """Raises ValueError, with the cause."""
        try:
            fields = dict(json.loads(data))
            version = int(fields["format"])
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise ValueError("it is corrupt") from None
        if version > FORMAT:
            raise NewerFormatError(f"its format version is {version}, newer than {FORMAT}")
        if fields.pop("checksum", None) != _checksum(fields):
            raise ValueError("it is corrupt (checksum mismatch)")
        del fields["format"]
        try:
            entries = _entries_of_format_1(fields) if version == 1 else fields.pop("shards")
            fields["timeline"] = Timeline.decode(fields.get("timeline", {}))
            return Manifest(shards=[_shard_files(**entry) for entry in entries], **fields)
        except (TypeError, KeyError):
            raise NewerFormatError("its fields are newer than this shardkv") from None


def _changed_fields(value: object, blank: object) -> dict[str, Any]:
    return {name: each for name, each in vars(value).items() if each != getattr(blank, name)}


def _shard_files(log_offset: Any = None, **fields: Any) -> ShardFiles:
    return ShardFiles(log_offset=tuple(log_offset) if log_offset else None, **fields)


def _entries_of_format_1(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Takes out the fields in which format 1 named the same base and logs for every shard."""
    workers, base, logs = fields.pop("workers"), fields.pop("base"), fields.pop("logs")
    log_offsets = fields.pop("marks", []) or [None] * workers
    return [{"base": base, "logs": logs, "log_offset": offset} for offset in log_offsets]


def _checksum(fields: dict[str, Any], texts: FieldTexts | None = None) -> int:
    """Of the fields as one JSON object with sorted keys."""
    texts = texts or FieldTexts()
    members = ", ".join(texts.of(name, fields[name]) for name in sorted(fields))
    return zlib.crc32(f"{{{members}}}".encode())

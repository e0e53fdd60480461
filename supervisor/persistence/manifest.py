"""The one file that says which other files are the data. Replacing it commits a change."""

import json
import zlib
from dataclasses import asdict, dataclass, field, replace
from typing import Any

FORMAT = 2


class NewerFormatError(ValueError):
    pass


@dataclass(frozen=True)
class Manifest:
    """Each name is that of a file in every shard's directory."""

    workers: int
    placement: list[int]
    snapshot: str | None = None
    # While there are logs, they and their base are the data, and are never older than the snapshot.
    base: str | None = None
    logs: list[str] = field(default_factory=list)
    functions: dict[str, str] = field(default_factory=dict)  # bytes, as Latin-1
    importing: bool = False  # what Redis left is still to be converted
    pristine: bool = False  # no snapshot or base has had anything to keep so far
    # For each shard, the log and the size that it had at the snapshot's instant. For repairs.
    marks: list[tuple[str, int]] = field(default_factory=list)
    # The fingerprints, by name, of the files beside the manifest. Redis's are those that were
    # imported or passed over. None means that no record was kept, as in format 1.
    redis_files: dict[str, str] | None = None
    published: dict[str, list[str]] = field(default_factory=dict)  # two while one is replaced

    def start(self) -> str | None:
        """The file that a load begins with."""
        return self.base if self.logs else self.snapshot

    def names(self) -> set[str]:
        return {name for name in (self.snapshot, self.base, *self.logs) if name}

    def libraries(self) -> dict[bytes, bytes]:
        return {
            name.encode("latin-1"): code.encode("latin-1") for name, code in self.functions.items()
        }

    def with_functions(self, libraries: dict[bytes, bytes]) -> "Manifest":
        texts = {name.decode("latin-1"): code.decode("latin-1") for name, code in libraries.items()}
        return replace(self, functions=texts)

    def with_published(self, name: str, fingerprint: str) -> "Manifest":
        others = {n: known for n, known in (self.redis_files or {}).items() if n != name}
        return replace(self, redis_files=others, published=self.published | {name: [fingerprint]})

    def encode(self) -> bytes:
        fields = {"format": FORMAT, **asdict(self)}
        lines = [f" {json.dumps(name)}: {json.dumps(value)}," for name, value in fields.items()]
        return "\n".join(["{", *lines, f' "checksum": {_checksum(fields)}', "}\n"]).encode()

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
        fields["marks"] = [tuple(mark) for mark in fields.get("marks", [])]
        return Manifest(**fields)


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())

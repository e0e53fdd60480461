"""The tenants of a whole server, as its backup and its published snapshot record them.

Such a file has server-wide db numbers, which mean nothing without the record. It is kept in
auxiliary fields, which Redis ignores: for each tenant one of JSON, then one for each library.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardkv.config.layout import MOST_DBS
from shardkv.config.tenant import Tenant
from shardkv.config.tenant_options import Options, check_name, parse_options
from shardkv.engine.scripts.libraries import library_codes
from shardkv.engine.shared_state import SharedState
from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.preamble import read_preamble
from shardkv.formats.source import Source
from shardkv.persistence.loader import open_source
from shardkv.protocol.errors import ReplyError
from shardkv.scripting.source import library_name

_TENANT = b"shardkv-tenant"
_LIBRARY = b"shardkv-tenant-library"
_LONGEST_RECORD = 1 << 20
_MOST_CODE = 64 << 20  # No tenant may have more.
_MOST_NAMES = 16


@dataclass(frozen=True)
class TenantRecord:
    name: str
    dbs: list[int]
    worker: int
    options: Options
    libraries: list[bytes] = field(default_factory=list)


def records_of(
    tenants: Iterable[Tenant], shared: SharedState, with_masters: bool = False
) -> list[TenantRecord]:
    """Only a replica is told which master a tenant follows, since that includes a password."""
    return [
        TenantRecord(
            each.name,
            each.dbs,
            each.workers[0],
            {
                name: text
                for name, text in each.options.items()
                if with_masters or name != "replicaof"
            },
            [*library_codes(shared, each.id).values()],
        )
        for each in tenants
    ]


def as_fields(records: list[TenantRecord]) -> list[tuple[bytes, bytes]]:
    fields = []
    for record in records:
        described = {name: value for name, value in vars(record).items() if name != "libraries"}
        fields.append((_TENANT, json.dumps(described).encode()))
        fields += [(_LIBRARY, code) for code in record.libraries]
    return fields


def records_in(path: Path) -> dict[str, TenantRecord]:
    """By name. Raises FileError."""
    with open_source(str(path)) as source:
        return records_from(source)


def records_from(source: Source) -> dict[str, TenantRecord]:
    records: dict[str, TenantRecord] = {}
    for record, code in _entries(source, source.size * 100):
        if record is not None and code is not None:
            record.libraries.append(code)
        elif record is not None and records.setdefault(record.name, record) is not record:
            raise source.corrupt(f"tenant {record.name} is recorded twice")
    dbs = [db for record in records.values() for db in record.dbs]
    if len(set(dbs)) < len(dbs):
        raise source.corrupt("a db is recorded for two tenants")
    return records


def find_tenant(source: Source, name: str) -> tuple[TenantRecord | None, list[bytes]]:
    """That tenant's record and libraries. A file without tenants gives None and its own libraries.

    The file may be a client's upload, so little of it is kept. Raises FormatError or ReplyError.
    """
    found, names = None, set[str]()
    codes: list[bytes] = []
    size = 0
    for record, code in _entries(source, _MOST_CODE):
        if record is not None and len(names) < _MOST_NAMES:
            names.add(record.name)
        is_wanted = not names if record is None else record.name == name
        if is_wanted and code is None:
            found, codes, size = record, [], 0
        elif is_wanted and code is not None:
            codes.append(code)
            size += len(code) + 1
            if size > _MOST_CODE:
                raise ReplyError(b"ERR The file has more function libraries than a tenant may")
    if names and found is None:
        others = ", ".join(sorted(names))
        raise ReplyError(f"NOTENANT The file has no tenant {name}; it has {others}.".encode())
    return found, codes


def _entries(source: Source, longest: int) -> Iterator[tuple[TenantRecord | None, bytes | None]]:
    """Yield each record with None, and each library after its record. The host's have no record."""
    record = None
    for name, value in read_preamble(source, longest):
        if name == _TENANT:
            record = _decoded(value, source)
            yield record, None
        elif name is None:
            yield None, value
        elif name == _LIBRARY and record is not None:
            try:
                library_name(value)
            except ReplyError:
                raise source.corrupt(f"a library of tenant {record.name} has no name") from None
            yield record, value


def checked_record(name: Any, dbs: Any, worker: Any, options: Any) -> TenantRecord:
    """Raises FormatError."""
    try:
        if not all(type(number) is int and 0 <= number < MOST_DBS for number in [worker, *dbs]):
            raise ValueError("a number is out of range")
        if not dbs or len(set(dbs)) < len(dbs):
            raise ValueError("it has no dbs, or has one twice")
        parsed = parse_options([f"{option}={value}" for option, value in options.items()])
        return TenantRecord(check_name(name), list(dbs), worker, parsed)
    except (ValueError, TypeError, AttributeError) as error:
        raise FormatError(f"a tenant's record is invalid ({error})") from None


def _decoded(text: bytes, source: Source) -> TenantRecord:
    try:
        fields = json.loads(text[:_LONGEST_RECORD])
        return checked_record(fields["name"], fields["dbs"], fields["worker"], fields["options"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"a tenant's record is invalid ({error})"
    except FormatError as error:
        cause = str(error)
    raise FormatError(f"corrupt before byte {source.position}: {cause}")

"""`shardkv check FILE`: verifies an RDB file, and lists its dbs and tenants."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rich.progress import Progress

from shardkv.config.layout import MOST_DBS
from shardkv.formats.errors import Fault, FormatError
from shardkv.formats.rdb.reader import RdbReader, verify_padding
from shardkv.persistence.files import DamageError
from shardkv.persistence.loader import open_source
from shardkv.store.database import Database
from shardkv_supervisor.persistence.tenant_records import TenantRecord, records_in
from shardkv_supervisor.tools.offline_load import loading_context


@dataclass(frozen=True)
class _Contents:
    keys: Counter[int]  # by the file's db numbers
    expired: int
    libraries: int  # The tenants' are in their records.
    has_checksum: bool


def check_rdb(path: Path, bars: Progress) -> bool:
    """Print what the file holds, or what is wrong with it. Returns whether it is sound."""
    bar = bars.add_task("Checking", total=2 * path.stat().st_size)
    try:
        contents = _load(path, lambda count: bars.advance(bar, count))
        tenants = records_in(path)
    except DamageError as error:
        is_damage = error.kind in (Fault.CORRUPT, Fault.CHECKSUM)
        print(error, f"{path} {'is damaged' if is_damage else 'cannot be loaded'}.", sep="\n")
        return False
    for line in _listing(contents, list(tenants.values())):
        print(line)
    if contents.expired:
        print(f"{_keys(contents.expired)} more had deadlines that have passed")
    if not contents.has_checksum:
        print("It was written without a checksum, so a changed value would not be noticed.")
    print(f"{path} is sound: {_keys(contents.keys.total())}.")
    return True


def _load(path: Path, advance: Callable[[int], None]) -> _Contents:
    """Load every db as a restore would, and free each as soon as it is complete.

    A db's keys may come in several sections, so a first pass counts the sections.
    """
    sections_left = Counter[int]()

    def count_section(index: int) -> None:
        if not 0 <= index < MOST_DBS:
            raise FormatError(f"holds data for db {index}", Fault.TOO_FEW_DATABASES)
        sections_left[index] += 1

    _read(path, count_section, advance)
    databases = loading_context(max(sections_left, default=0) + 1, sections_left).keyspace
    keys = Counter[int]()
    current: Database | None = None

    def end_section() -> None:
        if current is not None and not sections_left[current.index]:
            keys[current.index] = current.size()
            current.clear(at_once=True)

    def begin_section(index: int) -> Database:
        nonlocal current
        end_section()
        if not sections_left[index]:
            raise FormatError("was changed while it was being read")
        sections_left[index] -= 1
        current = databases.database(index)
        return current

    reader = _read(path, begin_section, advance)
    end_section()
    return _Contents(+keys, reader.expired, len(reader.functions), reader.has_checksum)


def _read(
    path: Path, database_for: Callable[[int], Database | None], advance: Callable[[int], None]
) -> RdbReader:
    with open_source(str(path)) as source:
        reader = RdbReader(source, database_for, int(time.time() * 1000))
        done = 0
        while reader.step():
            advance(source.position - done)
            done = source.position
        verify_padding(source)
    return reader


def _listing(contents: _Contents, tenants: list[TenantRecord]) -> list[str]:
    """Each tenant's dbs go by its own numbers, which are the ones that a restore takes."""
    keys = contents.keys
    of_tenants = {db for tenant in tenants for db in tenant.dbs}
    lines = [f"db {db}: {_keys(keys[db])}" for db in sorted(keys.keys() - of_tenants)]
    if contents.libraries:
        lines.append(_libraries(contents.libraries))
    for tenant in sorted(tenants, key=lambda tenant: tenant.name):
        parts = [f"{_keys(keys[db])} in db {n}" for n, db in enumerate(tenant.dbs) if keys[db]]
        if not parts:
            is_off = tenant.options.get("appendfsync") == "off"
            parts.append("no keys, since it has appendfsync=off" if is_off else "no keys")
        if tenant.libraries:
            parts.append(_libraries(len(tenant.libraries)))
        lines.append(f"tenant {tenant.name}: {', '.join(parts)}")
    return lines


def _keys(count: int) -> str:
    return f"{count:,} {'key' if count == 1 else 'keys'}"


def _libraries(count: int) -> str:
    return f"{count:,} function {'library' if count == 1 else 'libraries'}"

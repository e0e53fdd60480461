"""The change stream: commands that, replayed in order, repeat every change.

Commands record their *effects* here. At the end of a turn, or of a worker's part in a hold, the
effects are published as one *batch* to the *sinks*, of which the append-only log is the first.

- A sink wants every db, or some. Nothing is recorded for a db that no sink wants.
- A batch stands alone: it selects each db that it changes.
- A db's history stands alone: no effect reads another db. The one exception is SWAPDB within a
  worker, which is recorded as such only if every sink wants both dbs or neither (`can_join`).
- A *unit* is a group, or a write outside any. If it has several effects, two empty sections mark
  its ends for the sinks that stream, since a replica must not show half of it.
- Sinks are added and removed between batches.
"""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from shardkv.protocol.numbers import format_int
from shardkv.protocol.reply import Reply

_KEPT_CAPACITY: Final = 1 << 20
_SELECT: Final = b"*2\r\n$6\r\nSELECT\r\n$%d\r\n%b\r\n"
_ONE_SECTION: Final[list[int]] = []
_SELECT_START: Final = b"*2\r\n$6\r\nSELECT\r\n"
NO_SECTION_DB: Final = -2  # Also the db of MULTI, EXEC and notes, which every sink gets.
UNIT_START: Final = -3  # In place of a section's db. Every sink gets these too.
UNIT_END: Final = -4
MULTI: Final = b"*1\r\n$5\r\nMULTI\r\n"
EXEC: Final = b"*1\r\n$4\r\nEXEC\r\n"
SWAP_START: Final = b"*3\r\n$6\r\nSWAPDB\r\n"


@final
class Batch:
    def __init__(
        self,
        sequence: i64,
        time: i64,
        hold: bytes,
        pieces: list[bytes],
        first_db: i64,
        later: list[int],
    ) -> None:
        self.sequence = sequence  # It counts this process's batches, from 1.
        self.time = time  # Unix milliseconds.
        self.hold = hold  # The hold's annotation, if other workers have parts of the same work.
        self.is_restore = False  # Its effects fill a staging db, or swap one in.
        self.pieces = pieces  # Together they are the effects, in RESP.
        # A section is a run of effects on one db. Most batches have only one.
        self._first_db = first_db
        self._later = later  # For each further section, its db and then its offset.

    def dbs(self) -> set[int]:
        return {db for db in self._section_dbs() if db > NO_SECTION_DB}

    def _section_dbs(self) -> list[int]:
        first: int = self._first_db
        return [first] + self._later[::2]

    def sections(self) -> list[tuple[int, bytes]]:
        """Each run of effects with its db, and without its SELECT. Some are empty."""
        effects = b"".join(self.pieces)
        starts = [0] + self._later[1::2] + [len(effects)]
        sections: list[tuple[int, bytes]] = []
        for number, db in enumerate(self._section_dbs()):
            start, end = starts[number], starts[number + 1]
            if start < end and effects.startswith(_SELECT_START, start):
                start = effects.find(b"\n", effects.find(b"\n", start + len(_SELECT_START)) + 1) + 1
            sections.append((db, effects[start:end]))
        return sections

    def only(self, dbs: frozenset[int]) -> "Batch | None":
        """Its effects on these dbs, if it has any."""
        changed = self.dbs()
        if changed <= dbs:
            return self
        if changed.isdisjoint(dbs):
            return None
        effects = b"".join(self.pieces)
        starts = [0] + self._later[1::2] + [len(effects)]
        pieces: list[bytes] = []
        sections: list[int] = []
        size = 0
        for number, db in enumerate(self._section_dbs()):
            if db <= NO_SECTION_DB or db in dbs:
                sections += [db, size]
                pieces.append(effects[starts[number] : starts[number + 1]])
                size += len(pieces[-1])
        part = Batch(self.sequence, self.time, self.hold, pieces, sections[0], sections[2:])
        part.is_restore = self.is_restore
        return part


class Sink:
    """`dbs` is None for every db."""

    def __init__(self, dbs: frozenset[int] | None) -> None:
        self.dbs = dbs
        self.is_log = False

    def accept(self, batch: Batch) -> bool:
        """Only the log may give False, if it cannot write.

        The worker may then take the batch back by reloading, after other sinks have had it.
        """
        raise NotImplementedError


@final
class CallbackSink(Sink):
    """For interpreted code, which cannot subclass a compiled class."""

    def __init__(
        self, callback: Callable[[Batch], bool], dbs: frozenset[int] | None = None
    ) -> None:
        super().__init__(dbs)
        self._callback = callback

    def accept(self, batch: Batch) -> bool:
        return self._callback(batch)


@final
class Journal:
    def __init__(self) -> None:
        self.enabled = False  # Whether there is a sink.
        self.changes: i64 = 0  # Counted whether or not effects are kept.
        self.recorded: i64 = 0  # The effects that have been kept for the log.
        self.is_streamed = False  # Some sink may pass on a part of a batch without the rest.
        self.expiries: list[tuple[int, bytes, list[bytes]]] | None = None  # Kept for a savepoint.
        # Raises ReplyError unless effects of so many bytes can be kept. Moves and swaps ask.
        self.require_room: Callable[[int], None] = lambda size: None
        self._sinks: list[Sink] = []
        self._wanted: frozenset[int] | None = None  # By any sink. None is every db.
        self.sequence: i64 = 0  # That of the last batch.
        self._effects = Reply(False, _KEPT_CAPACITY)  # It copies no large value.
        self._first_db: i64 = NO_SECTION_DB
        self._sections: list[int] = []  # Those after the first, as in a Batch.
        self._encoded_db: i64 = NO_SECTION_DB  # Most batches select the same db as the one before.
        self._encoded_select = b""
        self._db: i64 = NO_SECTION_DB
        self._db_is_logged = False
        self._has_restore = False
        self._unit_start: i64 = 0
        self._unit_effects: i64 = 0
        self._group_depth: i64 = 0
        self._group_open = False
        self._size_before_group: i64 = 0
        self._sections_before_group: i64 = 0
        # These two are about the outermost group, from its beginning until the next one's.
        self.group_has_unlogged = False  # It has written to a db that no load would put back.
        self.group_is_dropped = False

    # Sinks

    def add_sink(self, sink: Sink) -> None:
        self._sinks.insert(0 if sink.is_log else len(self._sinks), sink)
        self._review_sinks()

    def remove_sink(self, sink: Sink) -> None:
        """It may have been removed already."""
        self._sinks = [each for each in self._sinks if each is not sink]
        self._review_sinks()

    def wants(self, db: i64) -> bool:
        wanted = self._wanted
        return self.enabled and (wanted is None or db in wanted)

    def logs(self, db: i64) -> bool:
        """Whether the log wants the db."""
        if not self._sinks or not self._sinks[0].is_log:
            return False
        dbs = self._sinks[0].dbs
        return dbs is None or db in dbs

    def can_join(self, first: int, second: int) -> bool:
        """Whether one effect may involve both dbs."""
        for sink in self._sinks:
            dbs = sink.dbs
            if dbs is not None and (first in dbs) != (second in dbs):
                return False
        return True

    def publish(self, time: i64, hold: bytes = b"") -> bool:
        """Hand the effects so far to each sink as a batch. False if one could not keep it."""
        self.sequence += 1
        later = self._sections if len(self._sections) else _ONE_SECTION
        batch = Batch(self.sequence, time, hold, self.take_pieces(), self._first_db, later)
        batch.is_restore, self._has_restore = self._has_restore, False
        kept = True
        for sink in self._sinks:
            dbs = sink.dbs
            part = batch if dbs is None or len(self._sinks) == 1 else batch.only(dbs)
            if part is not None and not sink.accept(part):
                kept = False
        return kept

    # Effects

    def size(self) -> i64:
        return self._effects.size()

    def record(self, db: i64, name: bytes, args: list[bytes]) -> None:
        if not self.enabled or (db != self._db and not self._select(db)):
            return
        if self._group_depth and not self._group_open:
            self._group_open = True
            self._write_for_all(b"MULTI")
        if self._db_is_logged:
            self.recorded += 1
        self._unit_effects += 1
        self._write(name, args)

    def record_swap(self, first: i64, second: i64) -> None:
        """It is a section by itself, and the next one names the second db."""
        if self._select(first):
            self.record(first, b"SWAPDB", [format_int(first), format_int(second)])
            self._select(second)

    def record_note(self, note: bytes) -> None:
        """For the log's reader. It changes no db."""
        if self.enabled:
            self._begin_section(NO_SECTION_DB)
            self._write(b"ECHO", [note])
            self._db = NO_SECTION_DB

    def record_encoded(self, db: i64, commands: bytes) -> None:
        """A restore's effects, which are RESP already, and may leave another db selected."""
        if self.wants(db):
            self._has_restore = True
            self._begin_section(db)
            self._effects.raw(commands)
            self._db = NO_SECTION_DB

    def record_expiry(self, db: i64, name: bytes, args: list[bytes]) -> None:
        """An effect that no command asked for."""
        self.record(db, name, args)
        if self.expiries is not None:
            self.expiries.append((db, name, args))

    def begin_unit(self) -> None:
        if self.is_streamed and self._group_depth == 0:
            self._unit_start = self._effects.size()
            self._unit_effects = 0

    def end_unit(self) -> None:
        if self.is_streamed and self._group_depth == 0 and self._unit_effects > 1:
            self._mark_unit()

    def begin_group(self) -> None:
        """Effects up to the matching `end_group` go between MULTI and EXEC."""
        if self._group_depth == 0:
            self.begin_unit()
            self._size_before_group = self._effects.size()
            self._sections_before_group = len(self._sections)
            self.group_has_unlogged = self.group_is_dropped = False
        self._group_depth += 1

    def end_group(self) -> None:
        self._group_depth -= 1
        if self._group_open and self._group_depth == 0:
            self._group_open = False
            self._write_for_all(b"EXEC")
            self.end_unit()

    def drop_group(self) -> None:
        """Forget the effects of the outermost group. It must record no more before it ends."""
        self._effects.truncate(self._size_before_group)
        del self._sections[self._sections_before_group :]
        self._db = NO_SECTION_DB
        self._unit_effects = 0
        self._group_open = False
        self.group_is_dropped = True

    def mark(self) -> tuple[int, int, int, int, bool]:
        """For `go_back`, as long as no effects are taken and no group begins or ends."""
        return self.size(), len(self._sections), self.changes, self._db, self._group_open

    def go_back(self, mark: tuple[int, int, int, int, bool]) -> None:
        size, sections, self.changes, self._db, self._group_open = mark
        self._effects.truncate(size)
        del self._sections[sections:]
        self._db_is_logged = not self.is_streamed or self.logs(self._db)

    def take(self) -> bytes:
        """Remove the effects so far, without publishing them."""
        self._has_restore = False
        return b"".join(self.take_pieces())

    def take_pieces(self) -> list[bytes]:
        self._db = NO_SECTION_DB
        self._unit_start = self._unit_effects = 0
        if len(self._sections):
            self._sections = []
        return self._effects.take_pieces()

    def _review_sinks(self) -> None:
        self.enabled = len(self._sinks) > 0
        self.is_streamed = any(not sink.is_log for sink in self._sinks)
        self._db = NO_SECTION_DB
        self._wanted = None
        wanted: set[int] = set()
        for sink in self._sinks:
            if sink.dbs is None:
                return
            wanted.update(sink.dbs)
        self._wanted = frozenset(wanted)

    def _select(self, db: i64) -> bool:
        """False if no sink wants the db."""
        if not self.wants(db):
            return False
        self._db = db
        self._db_is_logged = not self.is_streamed or self.logs(db)
        self._begin_section(db)
        if db != self._encoded_db:
            number = format_int(db)
            self._encoded_db, self._encoded_select = db, _SELECT % (len(number), number)
        self._effects.raw(self._encoded_select)
        return True

    def _begin_section(self, db: i64) -> None:
        size = self._effects.size()
        if size:
            self._sections.append(db)
            self._sections.append(size)
        else:
            self._first_db = db

    def _mark_unit(self) -> None:
        """Done afterwards, so that the usual write, which has one effect, costs no section."""
        sections = self._sections
        start: int = self._unit_start
        at = len(sections)
        # The unit before may end just where this one starts, and its mark must stay first.
        while at and sections[at - 1] >= start and sections[at - 2] != UNIT_END:
            at -= 2
        db: int = sections[at - 2] if at else int(self._first_db)
        sections[at:at] = [UNIT_START, start, NO_SECTION_DB if db == UNIT_END else db, start]
        self._begin_section(UNIT_END)
        self._begin_section(self._db)
        self._unit_start = self._effects.size()
        self._unit_effects = 0

    def _write_for_all(self, name: bytes) -> None:
        self._begin_section(NO_SECTION_DB)
        self._write(name, [])
        self._begin_section(self._db)

    def _write(self, name: bytes, args: list[bytes]) -> None:
        effects = self._effects
        effects.array(i64(len(args)) + 1)
        effects.bulk(name)
        effects.bulks(args)

"""Dividing a master's stream among the workers.

The stream is a series of *units*: a command, or a transaction with its MULTI and EXEC. A unit is
handed on only once all of it has arrived. One worker's units are joined into a *task*, as the
master's own bytes. A unit that needs several workers is a task by itself. What no worker applies,
such as a message or a function library, becomes a *directive* for the replicator.
"""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from shardkv.engine.call import NO_COMMAND
from shardkv.engine.command import DB, MAY_WRITE, REACHES_LATE, WRITE
from shardkv.engine.registry import commands_by_word, look_up
from shardkv.formats.errors import Fault, FormatError, quote
from shardkv.formats.reserved_channels import FUNCTION_CHANNEL, TENANT_CHANNEL
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import as_int, format_int
from shardkv.protocol.parser import RequestParser
from shardkv.protocol.reply import write_command

_LONGEST_UNIT: Final = (1 << 32) - (1 << 20)  # A message between processes can hold no more.
_MOST_DBS: Final = 1 << 31
_NONE: Final = -1

# What a command is to the splitter.
_PLAIN: Final = 0  # It changes the selected db alone.
_WIDE: Final = 1  # It may use other dbs.
_SELECT: Final = 2
_MULTI: Final = 3
_EXEC: Final = 4
_DIRECTIVE: Final = 5
_IGNORED: Final = 6
_KINDS: Final = {
    b"SELECT": _SELECT,
    b"MULTI": _MULTI,
    b"EXEC": _EXEC,
    b"PUBLISH": _DIRECTIVE,
    b"SPUBLISH": _DIRECTIVE,
    b"FUNCTION": _DIRECTIVE,
    b"REPLCONF": _DIRECTIVE,
    b"PING": _IGNORED,
    b"SCRIPT": _IGNORED,  # Redis 6 sends SCRIPT LOAD beside the effects of its scripts.
}


@final
class Task:
    """Whole units, for the first of `workers` to apply while it holds the others."""

    def __init__(self, workers: list[int], start: i64, end: i64, db: i64, data: bytes) -> None:
        self.workers = workers
        self.start = start  # The offset of its first unit.
        self.end = end  # The first worker has no later unit before this offset.
        self.db = db  # The one that is selected at `end`.
        self.data = data
        self.is_joined = False  # Later tasks have been added to it.


@final
class Directive:
    def __init__(self, words: list[bytes], start: i64, db: i64) -> None:
        self.words = words  # The first is in upper case.
        self.start = start  # The offset of its unit.
        self.db = db
        # It changes tenants or libraries, so nothing after it may be applied before it.
        self.is_change = words[0] == b"FUNCTION" or (
            words[0] == b"PUBLISH" and words[1] in (TENANT_CHANNEL, FUNCTION_CHANNEL)
        )


@final
class _Draft:
    """A task that is still growing."""

    def __init__(self, start: i64) -> None:
        self.start = start
        self.db: i64 = _NONE  # The one that its units leave selected.
        self.out = BytesWriter()
        # Its last units, which follow each other in the stream, and have not been copied yet.
        self.run_start = start
        self.run_end = start


@final
class Splitter:
    def __init__(self, offset: i64, db: i64) -> None:
        self.offset = offset  # The end of the last whole unit.
        self.db = db  # The one that is selected there.
        self.fed = offset
        self.is_hungry = True  # `split` has nothing more to give until `feed` is called.
        self.failure: FormatError | None = None  # Why the unit at `offset` cannot be applied.
        self.applied: dict[int, int] = {}  # After a restart, the offset that each worker has.
        self._routes: dict[int, int] = {}
        self._flushed_workers: list[int] = []
        self._table = commands_by_word({})
        self._parser = RequestParser(_LONGEST_UNIT)
        self._name = b""
        self._command = NO_COMMAND
        self._kind: i64 = _PLAIN
        self._plain_arities: dict[bytes, int] = {}  # Of the plain commands that have come so far.
        self._drafts: dict[int, _Draft] = {}
        self._messages: list[Directive] = []
        self._output: list[Task | Directive] = []
        # The input is `_earlier`, which is the start of one unit, and then `_data`.
        self._earlier: list[bytes] = []
        self._data = b""
        # The last unit's draft, for as long as the next plain unit can join it unexamined.
        self._open_draft: _Draft | None = None
        # The unit that is being read.
        self._in_multi = False
        self._unit_db = db
        self._workers: list[int] = []
        self._directives: list[Directive] = []

    def route(self, workers: dict[int, int], flushed_workers: list[int]) -> None:
        """Say which worker has each db that the master may write, and which FLUSHALL reaches."""
        self._routes = workers
        self._flushed_workers = flushed_workers
        self._open_draft = None

    def feed(self, data: bytes) -> None:
        """Only while it `is_hungry`."""
        unsplit = min(self.fed - self.offset, i64(len(self._data)))
        if unsplit:
            self._earlier.append(self._data[len(self._data) - unsplit :])
        self._data = data
        self.fed += len(data)
        self.is_hungry = False
        self._parser.feed(data)

    def split(self) -> list[Task | Directive]:
        """The work up to the end of the input, a failure, or a change that may alter the routes."""
        try:
            self._read_units()
        except ReplyError as error:
            self.failure = FormatError(f"is not RESP: {quote(error.text)}")
        except FormatError as failure:  # mypyc gives each name one type.
            self.failure = failure
        self._finish_drafts()
        output = self._output
        self._output = []
        return output

    def _read_units(self) -> None:
        parser = self._parser
        while parser.next():
            if parser.name is not self._name or not self._command.accepts(parser.args):
                self._classify(parser.name, parser.args)
            draft = self._open_draft
            if draft is not None and self._kind == _PLAIN:
                parser.skip(self._plain_arities)
                self.offset = draft.run_end = self.fed - parser.unread_size()
                continue
            end = self.fed - parser.unread_size()
            self._open_draft = None
            self._examine(parser.args)
            if not self._in_multi and self._end_unit(end):
                return
        self.is_hungry = True
        if self.fed - self.offset > _LONGEST_UNIT:
            raise FormatError("has a transaction of over 4 GB", Fault.UNSUPPORTED)

    def _classify(self, name: bytes, args: list[bytes]) -> None:
        try:
            command = look_up(self._table, name, args)
        except ReplyError:
            raise _refusal(name, "shardkv does not have") from None
        if not command.accepts(args):
            raise _refusal(name, "has the wrong number of arguments")
        kind = _KINDS.get(command.word)
        if kind is None:
            is_effect = command.flags & (WRITE | MAY_WRITE) and not command.flags & REACHES_LATE
            if command.scope != DB or not is_effect or command.word == b"MIGRATE":
                raise _refusal(name, "is no write that a replica can repeat")
            kind = _WIDE if command.dbs.goes_beyond_selected() else _PLAIN
            # Only the usual spellings are kept, since a name has a great many.
            if kind == _PLAIN and command.stands_alone and (name.isupper() or name.islower()):
                self._plain_arities[name] = command.arity
        self._command = command
        self._kind = kind
        self._name = name if command.stands_alone else b"?"

    def _examine(self, args: list[bytes]) -> None:
        """Note what the command means for its unit."""
        kind = self._kind
        dbs = self._command.dbs
        if kind == _PLAIN:
            self._use(self._unit_db)
        elif kind == _WIDE:
            if dbs.uses_selected:
                self._use(self._unit_db)
            named = dbs.numbers(args, _MOST_DBS)
            if len(named) < len(dbs.locate(args)):
                raise _refusal(self._command.word, "names an invalid db")
            for db in named:
                self._use(db)
            for worker in self._flushed_workers if dbs.uses_all else []:
                self._add_worker(worker)
            if not self._workers:
                raise _refusal(self._command.word, "names no db")
        elif kind == _SELECT:
            number = as_int(args[0])
            if number is None or not 0 <= number < _MOST_DBS:
                raise FormatError(f"selects the db {quote(args[0])}")
            self._unit_db = number
        elif kind == _DIRECTIVE:
            words = [self._command.word] + args
            self._directives.append(Directive(words, self.offset, self._unit_db))
        elif kind != _IGNORED:
            if self._in_multi == (kind == _MULTI):
                raise FormatError("has a MULTI and an EXEC that do not pair up")
            self._in_multi = kind == _MULTI

    def _use(self, db: int) -> None:
        worker = self._routes.get(db)
        if worker is None:
            raise FormatError(f"writes to db {db}", Fault.TOO_FEW_DATABASES)
        self._add_worker(worker)

    def _add_worker(self, worker: int) -> None:
        if worker not in self._workers:
            self._workers.append(worker)

    def _end_unit(self, end: i64) -> bool:
        """True if the unit has a change."""
        if self._earlier:
            self._data = b"".join(self._earlier + [self._data])
            self._earlier = []
        has_change = False
        for directive in self._directives:
            if directive.is_change:
                self._finish_drafts()
                self._output.append(directive)
                has_change = True
        workers = self._workers
        if workers and end > self.applied.get(workers[0], 0):
            if len(workers) == 1:
                self._add_to_draft(workers[0], end)
            else:
                self._finish_drafts()
                out = BytesWriter()
                write_command(out, b"SELECT", [format_int(self.db)])
                out.write(self._between(self.offset, end))
                task = Task(workers.copy(), self.offset, end, self._unit_db, out.getvalue())
                self._output.append(task)
        if self._directives:
            self._messages += [each for each in self._directives if not each.is_change]
            self._directives = []
        workers.clear()
        self.offset = end
        self.db = self._unit_db
        return has_change

    def _add_to_draft(self, worker: int, end: i64) -> None:
        draft = self._drafts.get(worker)
        if draft is None:
            draft = self._drafts[worker] = _Draft(self.offset)
        if draft.run_end != self.offset or draft.db != self.db:
            draft.out.write(self._between(draft.run_start, draft.run_end))
            draft.run_start = self.offset
            if draft.db != self.db:
                write_command(draft.out, b"SELECT", [format_int(self.db)])
        draft.run_end = end
        draft.db = self._unit_db
        if self._kind == _PLAIN:
            self._open_draft = draft

    def _finish_drafts(self) -> None:
        for worker, draft in self._drafts.items():
            data = draft.out.getvalue() + self._between(draft.run_start, draft.run_end)
            self._output.append(Task([worker], draft.start, self.offset, self.db, data))
        self._drafts.clear()
        self._open_draft = None
        for message in self._messages:
            self._output.append(message)
        self._messages = []

    def _between(self, start: i64, end: i64) -> bytes:
        first = self.fed - len(self._data)
        return self._data[start - first : end - first]


def _refusal(name: bytes, why: str) -> FormatError:
    return FormatError(f"has the command {quote(name)}, which {why}", Fault.UNSUPPORTED)

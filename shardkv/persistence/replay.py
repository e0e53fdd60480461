"""Replaying a log through the ordinary command code, as a client with no socket."""

from collections.abc import Iterator
from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.call import Call
from shardkv.engine.client import Client
from shardkv.engine.command import DB, READONLY, WRITE
from shardkv.engine.context import ServerContext
from shardkv.engine.read_ahead import Prefetcher
from shardkv.engine.registry import commands_by_word, resolve
from shardkv.formats.aof.positions import Position, decode_position
from shardkv.formats.aof.redis_log import LogReader
from shardkv.formats.errors import Fault, FormatError, quote, unsupported
from shardkv.formats.rdb.dump import restore_functions
from shardkv.formats.rdb.reader import RdbReader, starts_rdb
from shardkv.formats.source import Source
from shardkv.persistence.replay_scripts import ScriptReplay
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import as_int
from shardkv.protocol.parser import ANY_LENGTH, RequestParser
from shardkv.scripting.source import library_name
from shardkv.store.database import Database
from shardkv.store.staging import STAGING_INDEX, new_staging_db, swap_in

_BYTES_PER_STEP: Final = 32 * 1024
_SCRIPT_COMMANDS: Final = (b"EVAL", b"EVALSHA", b"SCRIPT")
# A *direction* is a command that the replayer carries out itself, and not through its handler.
_DIRECTIONS: Final = frozenset(
    [b"SELECT", b"MULTI", b"EXEC", b"FUNCTION", b"RESTOREDB", b"ECHO", b"FCALL", *_SCRIPT_COMMANDS]
)


@final
class Lineage:
    """The numbers that some dbs' contents have, as SWAPDBs carry them from one to another."""

    def __init__(self, dbs: set[int]) -> None:
        self.dbs = dbs.copy()
        self.ever = dbs.copy()

    def swap(self, first: int, second: int) -> bool:
        """Follow a swap, forward or back. False if it concerns none of the dbs."""
        if (first in self.dbs) != (second in self.dbs):
            self.dbs ^= {first, second}
            self.ever |= {first, second}
        return first in self.dbs or second in self.dbs


@final
class Replayer:
    """The caller sets `execution.replaying`. A command that cannot be repeated is a FormatError.

    Any other failure, such as a MemoryError, says nothing about the log and is left to the caller.
    With a lineage it passes over every other db. The context must own `lineage.ever`.
    """

    def __init__(self, context: ServerContext, lineage: Lineage | None = None) -> None:
        self.commands: i64 = 0
        self.positions: dict[bytes, Position] = {}
        self._context = context
        self._lineage = lineage
        self._is_skipping = False  # The selected db is not of the lineage.
        self._selected = 0
        self._table = commands_by_word({})  # A log uses the real names, not renamed ones.
        self._parser = RequestParser(ANY_LENGTH)
        self._prefetcher = Prefetcher()
        self._call = Call(context, Client())
        self._call.namespace = context.namespaces.for_replay()
        self._libraries: dict[bytes, bytes] = {}
        self._scripts = ScriptReplay(context)
        self._transaction: list[tuple[bytes, list[bytes]]] | None = None
        self._db: Database | None = None
        self._stages: dict[int, Database] = {}  # Those of the restore that has begun, by db.
        self._staging: Database | None = None  # The one that is being filled.
        # For each name as it was spelled, its direction, or nothing if it is an ordinary command.
        self._directions: dict[bytes, bytes] = {}

    @property
    def functions(self) -> list[bytes]:
        """The code of the libraries that the log leaves loaded."""
        return list(self._libraries.values())

    @property
    def incomplete(self) -> bool:
        """Whether part of a command, or a MULTI without its EXEC, is pending."""
        return self._transaction is not None or not self._parser.is_idle()

    def run(self, data: bytes) -> None:
        """Replay more RESP, which may be split anywhere."""
        parser = self._parser
        parser.feed(data)
        prefetched: i64 = 0
        try:
            while parser.next():
                prefetched = (
                    prefetched - 1 if prefetched else self._prefetcher.prefetch(self._db, parser)
                )
                self.apply(parser.name, parser.args)
        except ReplyError as error:
            raise FormatError(f"corrupt: {quote(error.text)}") from None

    def apply(self, name: bytes, args: list[bytes]) -> None:
        transaction = self._transaction
        # The name that has just run as an ordinary command need not be looked up again.
        direction = b"" if name == self._call.name else self._direction(name)
        if direction == b"MULTI" or direction == b"EXEC":
            if (transaction is None) != (direction == b"MULTI"):
                raise FormatError("corrupt: MULTI and EXEC do not pair up")
            self._transaction = [] if transaction is None else None
            for queued_name, queued_args in transaction or []:
                self.apply(queued_name, queued_args)
        elif transaction is not None:
            transaction.append((name, args))
            return
        elif len(direction):
            self._obey(direction, args)
        elif not self._is_skipping:
            self._run_command(name, args)
        self.commands += 1
        # A log is replayed far faster than it was written, so its garbage cannot wait.
        lazyfree = self._context.keyspace.lazyfree
        while lazyfree.pending() and lazyfree.free_some():
            pass

    def restart(self) -> None:
        """Drop what is pending, and return to db 0, as at the start of a file."""
        self._parser = RequestParser(ANY_LENGTH)
        self._transaction = None
        self._db = None

    def database(self, index: int) -> Database:
        dbs = self._context.keyspace.by_index
        db = dbs[index] if 0 <= index < len(dbs) else None
        if db is None:
            beyond = index >= len(dbs)
            reason = f"`databases` is {len(dbs)}" if beyond else "that db is not kept here"
            raise FormatError(
                f"holds data for db {index}, but {reason}",
                Fault.TOO_FEW_DATABASES if beyond else Fault.UNSUPPORTED,
            )
        return db

    def database_if_wanted(self, index: int) -> Database | None:
        lineage = self._lineage
        return self.database(index) if lineage is None or index in lineage.dbs else None

    def add_libraries(self, codes: list[bytes]) -> None:
        _add_libraries(self._libraries, codes)

    def _direction(self, name: bytes) -> bytes:
        direction = self._directions.get(name)
        if direction is None:
            word = name.upper()
            is_followed = word == b"SWAPDB" and self._lineage is not None
            direction = word if is_followed or word in _DIRECTIONS else b""
            self._directions[name] = direction
        return direction

    def _run_command(self, name: bytes, args: list[bytes]) -> None:
        call = self._call
        if name != call.name or not call.command.stands_alone or not call.command.accepts(args):
            try:
                command = resolve(self._table, name, args)
            except ReplyError as error:
                raise _failure(name, args, error.text) from None
            if command.scope != DB:
                raise unsupported(f"the logged command {quote(name)}")
            call.command = command
            call.name = name
        db = self._db
        if db is None:
            db = self._db = self.database(0)
        call.db = db
        call.client.db = db.index
        call.args = args
        execution = self._context.keyspace.execution
        execution.reading = call.command.flags & READONLY != 0
        execution.writing = call.command.flags & WRITE != 0
        handler = call.command.handler
        assert handler is not None
        before = db.used_memory()
        try:
            # This skips the dispatcher, which would turn a MemoryError into an error reply.
            handler(call)
        except ReplyError as error:
            raise _failure(name, args, error.text) from None
        call.reply.truncate(0)
        db.compress_replayed(db.used_memory() - before)
        if call.failure is not None:
            raise _failure(name, args, call.failure)

    def _obey(self, direction: bytes, args: list[bytes]) -> None:
        if direction == b"SELECT":
            index = as_int(args[0]) if len(args) == 1 else None
            if index is None:
                raise _failure(direction, args, b"ERR invalid DB index")
            self._select(index)
        elif direction == b"SWAPDB":
            self._follow_swap(args)
        elif direction == b"RESTOREDB":
            self._restore(args)
        elif direction == b"FUNCTION":
            change_libraries(self._libraries, args)
        elif direction == b"ECHO":
            scope, position = decode_position(args[0] if len(args) == 1 else b"")
            if position is None:
                self.positions.pop(scope, None)
            else:
                self.positions[scope] = position
        elif direction == b"FCALL":
            raise unsupported(
                "a function's call (FCALL) in place of its effects", Fault.UNREPEATABLE
            )
        else:
            try:
                self._scripts.apply(direction, args, self._db or self.database(0))
            except ReplyError as error:
                raise _failure(direction, args, error.text) from None

    def _select(self, index: int) -> None:
        staged = self._staging if index == STAGING_INDEX else None
        self._db = self.database_if_wanted(index) if staged is None else staged
        self._is_skipping = self._db is None
        self._selected = index

    def _follow_swap(self, args: list[bytes]) -> None:
        lineage = self._lineage
        first, second = (as_int(args[0]), as_int(args[1])) if len(args) == 2 else (None, None)
        if lineage is None or first is None or second is None:
            raise _failure(b"SWAPDB", args, b"ERR invalid DB index")
        if lineage.swap(first, second):
            self.database(first).swap_with(self.database(second))
            self._select(self._selected)

    def _restore(self, args: list[bytes]) -> None:
        """BEGIN starts a restore's first db, NEXT another, and COMMIT swaps one in.

        A restore that is never committed changes nothing. Its COMMITs are all in one batch.
        """
        keyspace = self._context.keyspace
        index = as_int(args[1]) if len(args) == 2 else None
        lineage = self._lineage
        while args[:1] == [b"BEGIN"] and self._stages:
            self._stages.popitem()[1].flush()
        if lineage is not None and index not in lineage.ever:
            self._staging = None
        elif index is not None and args[0] in (b"BEGIN", b"NEXT"):
            self._staging = self._stages[index] = new_staging_db(keyspace, self.database(index))
        elif index is not None and args[0] == b"COMMIT" and index in self._stages:
            swap_in(keyspace, self._stages.pop(index), self.database(index))
            self._staging = None
            if self.database_if_wanted(index) is None:
                self.database(index).flush()
        else:
            raise _failure(b"RESTOREDB", args, b"ERR no restore has begun")


def change_libraries(libraries: dict[bytes, bytes], args: list[bytes]) -> None:
    """Repeat a FUNCTION command on libraries' codes, which are by name."""
    action = args[0].upper() if args else b""
    if action == b"FLUSH":
        libraries.clear()
    elif action == b"LOAD" and len(args) > 1:
        _add_libraries(libraries, [args[-1]])
    elif action == b"DELETE" and len(args) == 2 and args[1] in libraries:
        del libraries[args[1]]
    elif action == b"RESTORE" and len(args) > 1:
        if len(args) > 2 and args[2].upper() == b"FLUSH":
            libraries.clear()
        _add_libraries(libraries, restore_functions(args[1]))
    else:
        raise _failure(b"FUNCTION", args, b"ERR no such library or subcommand")


def _add_libraries(libraries: dict[bytes, bytes], codes: list[bytes]) -> None:
    for code in codes:
        try:
            libraries[library_name(code)] = code
        except ReplyError as error:
            refused = f"the function library {quote(code)}"
            text = f"holds {refused}, refused with {quote(error.text)}"
            raise FormatError(text, Fault.REFUSED_LIBRARY) from None


def _failure(name: bytes, args: list[bytes], error: bytes) -> FormatError:
    words = b" ".join([name] + args[:1])
    return FormatError(
        f"holds the command {quote(words)}, which fails with {quote(error, 200)}",
        Fault.UNREPEATABLE,
    )


def replay_redis_log(source: Source, replayer: Replayer, is_last: bool = True) -> Iterator[None]:
    """Load one of Redis's append-only files (RDB, commands, or both), pausing now and then.

    Use one Replayer for all the files of a manifest. Only the last may have a torn tail,
    which is dropped together with the MULTI that it is in.
    """
    if starts_rdb(source):
        preamble = RdbReader(source, replayer.database, 0)
        while preamble.step():
            yield
        replayer.add_libraries(preamble.functions)
    log = LogReader(source)
    pause_at = source.position + _BYTES_PER_STEP
    while (words := log.next()) is not None:
        try:
            replayer.apply(words[0], words[1:])
        except FormatError as error:
            raise FormatError(f"{error} (at byte {log.start})", error.kind) from None
        if source.position >= pause_at:
            pause_at = source.position + _BYTES_PER_STEP
            yield
    if (log.torn or replayer.incomplete) and not is_last:
        raise FormatError(f"truncated at byte {log.start}, though another log follows it")
    replayer.restart()

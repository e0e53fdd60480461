"""How a script gets a hold on the workers that it uses.

Only running a script shows which dbs it uses, so it starts without a hold. When it calls a command
for a worker that it does not hold, its writes are rolled back and it starts again with that worker
held. It never waits in the middle, so it cannot stall its own worker or deadlock, and if a worker
is down the script is refused with nothing changed.

Rolling back needs a savepoint, which only some runs pay for: a program's first run, and every run
of a program that looks as if it uses several dbs or has been seen to cross to another worker. A
write to a large value or to a whole db costs too much to save, so the savepoint is given up there.
If the program has been seen to cross, it first starts again with all its user's workers held, and
so needs no savepoint.

A script that needs another worker and cannot be rolled back extends its hold in mid-run. That can
fail half-way, but from then on the program is known to cross.
"""

from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.access.confinement import dbs_of_user
from shardkv.engine.call import Call
from shardkv.engine.command import DB, MAY_WRITE, WRITE
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import RESTORE_KEYS, RESTORE_LOG, SAVE_KEYS
from shardkv.engine.scripts.savepoint import Savepoint
from shardkv.engine.scripts.script_cache import Program
from shardkv.scripting.runner import AbortScript

_NO_DBS: Final[list[int]] = []


@final
class Restarter:
    """A process has one, which it reuses for each script."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._is_possible = False
        self._events_mark: i64 = -1  # -1 until the script has done something to take back.
        self._saved_dbs: list[int] = []

    def begin(self, caller: Call) -> None:
        """Start a run. A script inside a transaction cannot start again."""
        context = self._context
        self._is_possible = caller.may_block
        if context.peers.holding and self._is_possible:
            # With all of them held, it will never need to start again.
            self._is_possible = not self._has_all(dbs_of_user(caller))
        self._events_mark = -1

    def give_up(self) -> None:
        self._is_possible = False

    def prepare_for(self, step: Call, caller: Call, program: Program, writes: bool) -> None:
        """Call it before each command. Raises AbortScript to start again, or ReplyError."""
        context = self._context
        command = step.command
        dbs = _NO_DBS
        if command.scope == DB:
            if context.keyspace.by_index[step.client.db] is None:
                self._reach(step.client.db, caller, program, writes)
            if command.reach is not None:
                dbs = command.reach(step, step.client.db, step.args)
                for db in dbs:
                    self._reach(db, caller, program, writes)
        if not self._is_possible:
            return
        if command.flags & (WRITE | MAY_WRITE):
            if program.has_run and not program.may_cross():
                self._is_possible = False
                return
            if self._events_mark < 0:
                self._events_mark = context.events.emitted
            if command.flags & WRITE and not self._save(step, dbs, program):
                if program.has_crossed:
                    caller.reach = dbs_of_user(caller)
                    if not self._has_all(caller.reach):
                        raise AbortScript
                self._is_possible = False

    def roll_back(self) -> None:
        context = self._context
        for db in self._saved_dbs:
            context.invoke(db, RESTORE_KEYS)
        if self._events_mark >= 0:
            context.events.withdraw(self._events_mark)
        for db in self._saved_dbs:
            context.invoke(db, RESTORE_LOG)

    def end(self) -> None:
        """The savepoints of other workers end with the hold."""
        if self._saved_dbs:
            self._saved_dbs = []
            self._context.peers.drop_savepoint()

    def _has(self, db: int) -> bool:
        return self._context.owns(db) or self._context.peers.is_held(db)

    def _has_all(self, dbs: list[int]) -> bool:
        return all(self._has(db) for db in dbs)

    def _reach(self, db: int, caller: Call, program: Program, writes: bool) -> None:
        if self._has(db):
            return
        program.has_crossed = True
        peers = self._context.peers
        if self._is_possible:
            caller.reach = [db] + (caller.reach if peers.holding else _NO_DBS)
            raise AbortScript
        # In a transaction, the hold also serves the later commands, which may write.
        peers.extend_hold(caller.client.id, db, writes or not caller.may_block)

    def _save(self, step: Call, other_dbs: list[int], program: Program) -> bool:
        keys = [key for key, _ in step.command.locate_keys(step.args)]
        if not keys:
            return False
        even_if_large = program.looks_as_if_it_crosses and not program.has_run
        for db in [int(step.client.db)] + other_dbs:
            if db not in self._saved_dbs:
                self._saved_dbs.append(db)
            if not self._context.invoke(db, SAVE_KEYS, db, keys, even_if_large):
                return False
        return True


@SAVE_KEYS.implement
def _save_keys(context: ServerContext, db: int, keys: list[bytes], even_if_large: bool) -> bool:
    if context.peers.savepoint is None:
        context.peers.savepoint = Savepoint(context)
    savepoint: Savepoint = context.peers.savepoint
    database = context.keyspace.database(db)
    return all(savepoint.copy(database, key, even_if_large) for key in keys)


@RESTORE_KEYS.implement
def _restore_keys(context: ServerContext) -> None:
    savepoint: Savepoint = context.peers.savepoint
    savepoint.restore_keys()


@RESTORE_LOG.implement
def _restore_log(context: ServerContext) -> None:
    savepoint: Savepoint | None = context.peers.savepoint
    # This is called once for each saved db, but a process has one savepoint.
    if savepoint is not None:
        savepoint.restore_log()
        context.peers.drop_savepoint()

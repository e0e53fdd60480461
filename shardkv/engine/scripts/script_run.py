"""Runs a script's commands, and serves other clients with BUSY once the script takes too long."""

import logging
import math
from typing import Any, Final, final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.access.authorization import may_run
from shardkv.engine.access.confinement import dbs_of_caller, is_confined_to
from shardkv.engine.call import NO_COMMAND, Call
from shardkv.engine.client import IN_MULTI, SUBSCRIBED, Client
from shardkv.engine.command import GROWS, WRITE
from shardkv.engine.conditions import IS_BUSY, WRITES_REFUSED
from shardkv.engine.context import ServerContext
from shardkv.engine.dispatch import reject, run_nested
from shardkv.engine.gates import lack_of_disk, refusal_in_script, refusal_to_write
from shardkv.engine.procedures import BUSY_SCRIPT_INFO, KILL_SCRIPT
from shardkv.engine.registry import look_up
from shardkv.engine.scripts.restart import Restarter
from shardkv.engine.scripts.script_cache import Program
from shardkv.engine.stats.origin import client_label
from shardkv.protocol.errors import (
    BUSY_FUNCTION,
    BUSY_SCRIPT,
    OUT_OF_MEMORY,
    TRANSACTION_UNDONE,
    ReplyError,
)
from shardkv.scripting.runner import AbortScript, RunError
from shardkv.scripting.source import ALLOW_OOM, NO_WRITES, UNDECLARED
from shardkv.scripting.watchdog import ScriptHost

NOT_BUSY: Final = b"NOTBUSY No scripts in execution right now."
NOT_YOURS: Final = b"NOPERM The running script belongs to a user of other dbs"
_UNKILLABLE: Final = (
    b"UNKILLABLE Sorry the script already executed write commands against the dataset. You can"
    b" either wait the script termination or kill the server in a hard way using the SHUTDOWN"
    b" NOSAVE command. %b KILL FORCE ends it and undoes its writes."
)
_NOT_EVEN_BY_FORCE: Final = (
    b"UNKILLABLE Ending the script by force would lose other data, since %b. Nothing was changed."
)
_UNDONE: Final = b"ERR Script killed by user with %b KILL FORCE. Its writes are undone."
_NOT_WHEN_FULL: Final = (
    b"OOM allow-oom flag is not set on the script, can not run it when used memory > 'maxmemory'"
)
NO_MEMORY: Final = b"not enough memory"
AT_LUA_LIMIT: Final = b" (the tenant's limit lua-memory is %d bytes)"
_log: Final = logging.getLogger("shardkv")


@final
class ScriptRun(ScriptHost):
    """A process has one, which it reuses for each script."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._step = Call(context, Client())
        self._step.in_script = True
        self._step.client.address = b"lua"
        self._caller = self._step
        self._name = b""
        self._kind = b""  # SCRIPT or FUNCTION, as in the command that kills it.
        self._started = 0.0
        self._flags: i64 = 0
        self._read_only = False
        self._wrote = False
        self._disk_was_failing = False  # At its first write.
        self._killed = False
        self._must_undo = False
        self._must_restart = False
        self._is_stuck = False  # The pulse that is under way comes from the stand-in.
        self._program: Program | None = None
        self._restarter = Restarter(context)
        context.runaways.watch(self._stand_in)

    def run(
        self, call: Call, program: Program, kind: bytes, key_count: i64, read_only: bool
    ) -> None:
        """Run a program. `call.args` are the script, the number of keys, the keys and the rest."""
        context = self._context
        client = self._step.client
        client.id = call.client.id
        client.db = call.client.db
        client.tenant = call.client.tenant
        client.user = call.client.user
        self._step.namespace = call.namespace
        client.mode = call.client.mode & ~(IN_MULTI | SUBSCRIBED)
        self._caller = call
        self._name = program.name
        self._kind = kind
        self._started = context.instant
        self._flags = program.flags
        self._read_only = read_only or program.flags & NO_WRITES != 0
        self._wrote = self._killed = self._must_undo = False
        self._program = program
        self._restarter.begin(call)
        self._check_declaration(read_only)
        program.sandbox.set_user_dbs(dbs_of_caller(call))
        journal = context.keyspace.journal
        journal.begin_group()
        try:
            program.sandbox.runner.run(
                self, program.number, program.name, call.args, key_count, call.reply
            )
            program.has_run = True
            if self._must_undo:
                self._undo()
        except AbortScript:
            self._restarter.roll_back()
            call.unserved = True
        except RunError as error:
            program.has_run = True
            if self._must_undo:
                self._undo()
            if NO_MEMORY in error.text and call.namespace.definition is not None:
                error.text = _at_lua_limit(call, error.text)
            if not error.counted:
                raise
            call.namespace.stats.of(call.command.number).failed += 1
            call.failure = error.text
            call.reply.error(error.text)
        finally:
            journal.end_group()
            self._caller = self._step
            self._program = None
            self._restarter.end()
            if context.mode & IS_BUSY:
                context.conditions.set_busy(b"")

    def dispatch(self, name: bytes, args: list[bytes], protocol: i64) -> bytes:
        step = self._step
        step.client.resp3 = step.reply.resp3 = protocol == 3
        step.args = args
        refusal = self._refusal(step, name)
        if len(refusal):
            reject(step, refusal)
        else:
            run_nested(step)
        return step.reply.take()

    def permits(self, name: bytes, args: list[bytes]) -> bool | None:
        try:
            command = look_up(self._context.commands, name, args)
        except ReplyError:
            return None
        return may_run(self._step, command, args)

    def caller(self) -> str:
        return client_label(self._caller)

    def may_log(self) -> bool:
        return self._caller.namespace.admits_log_line()

    def time_limit(self) -> float:
        threshold = self._context.shared.settings.busy_reply_threshold
        return threshold / 1000.0 if threshold else math.inf

    def pulse(self, is_stuck: bool) -> bool:
        context = self._context
        if not context.mode & IS_BUSY:
            words = (self._name.decode(), self.caller(), self._kind.decode())
            _log.warning("script %s of %s is slow; %s KILL [FORCE] ends it", *words)
            self._restarter.give_up()  # Its events are about to be sent, and cannot be taken back.
            refusal = BUSY_SCRIPT if self._kind == b"SCRIPT" else BUSY_FUNCTION
            context.conditions.set_busy(refusal, self._caller.client.tenant)
        self._is_stuck = is_stuck
        context.serve_while_busy()
        if self._must_restart:
            context.runaways.restart(self._caller.client.id, self._error_of_undoing())
        self._is_stuck = False
        if self._caller.namespace.is_deleted:  # Its data goes too, so there is nothing to undo.
            self._killed = True
        return self._killed

    def kill(self, kind: bytes, by_force: bool, tenant: int, dbs: list[int] | None) -> bytes:
        """Kill the busy script for a user with these dbs. Returns the error if that is refused."""
        if not is_confined_to(self._caller, tenant, dbs):
            return NOT_YOURS if tenant == self._caller.client.tenant else NOT_BUSY
        if self._wrote and not by_force:
            return _UNKILLABLE % self._kind
        if kind != self._kind:
            return self._context.conditions.busy_refusal
        if by_force and (self._wrote or self._is_stuck):
            reason = self._context.runaways.begin_to_end(
                self._is_stuck, self._caller.namespace.is_deleted
            )
            if len(reason):
                return _NOT_EVEN_BY_FORCE % reason
            words = (self._name.decode(), self.caller())
            _log.warning("ending script %s of %s by force", *words)
            self._must_undo = True
            self._must_restart = self._is_stuck
        self._killed = True
        return b""

    def describe(self, tenant: int, dbs: list[int] | None) -> list[Any] | None:
        """The busy script's kind, name, command and age in milliseconds, for a user's dbs."""
        if not is_confined_to(self._caller, tenant, dbs):
            return None
        words = [self._caller.name] + self._caller.args
        return [self._kind, self._name, words, int((time() - self._started) * 1000)]

    def _stand_in(self) -> bool:
        program = self._program
        return program is not None and program.sandbox.stand_in()

    def _undo(self) -> None:
        self._context.runaways.undo(self._error_of_undoing())
        raise ReplyError(_UNDONE % self._kind)

    def _error_of_undoing(self) -> bytes:
        """The reply to the client's request, which is EXEC if the script is in a transaction."""
        return _UNDONE % self._kind if self._caller.may_block else TRANSACTION_UNDONE

    def _check_declaration(self, read_only: bool) -> None:
        """Refuse a script whose shebang lets it write, if it may not write now."""
        if self._flags & (UNDECLARED | NO_WRITES):
            return
        needs_room = not read_only and self._flags & ALLOW_OOM == 0
        refusal = refusal_to_write(self._step, self._step.client.db, needs_room, _NOT_WHEN_FULL)
        if len(refusal):
            raise ReplyError(refusal)
        if read_only:
            raise ReplyError(b"ERR Can not execute a script with write flag using *_ro command.")

    def _refusal(self, step: Call, name: bytes) -> bytes:
        """Look up the step's command. Returns the error if the script may not run it."""
        context = self._context
        if name != step.name or not step.command.stands_alone:
            step.name = name
            try:
                step.command = look_up(context.commands, name, step.args)
            except ReplyError:
                step.command = NO_COMMAND
                return b"ERR Unknown Redis command called from script"
        command = step.command
        refusal = refusal_in_script(step, self._caller.client, self._read_only)
        if len(refusal):
            return refusal
        if not step.namespace.is_all_here and self._program is not None:
            try:
                self._restarter.prepare_for(step, self._caller, self._program, not self._read_only)
            except ReplyError as error:
                return error.text
        if not command.flags & WRITE:
            return refusal
        if self._killed:  # That can happen while an earlier command waits for another process.
            return b"ERR The script has been killed"
        # Only the first write is checked: refusing a later one would leave the work half done.
        # But one to an unlogged db must not open the way to dbs that need the disk.
        if not self._wrote:
            self._disk_was_failing = context.mode & WRITES_REFUSED != 0
        if self._disk_was_failing:
            refusal = lack_of_disk(step, step.client.db)
        if not self._wrote and not len(refusal):
            needs_room = command.flags & GROWS != 0 and self._flags & ALLOW_OOM == 0
            refusal = refusal_to_write(step, step.client.db, needs_room, OUT_OF_MEMORY)
            self._wrote = len(refusal) == 0
        return refusal


def _at_lua_limit(call: Call, error: bytes) -> bytes:
    call.namespace.note_refusal(b"lua-memory", f"a script of {client_label(call)} was ended")
    return error + AT_LUA_LIMIT % call.namespace.scripts.lua_limit


def script_run(context: ServerContext) -> ScriptRun:
    if context.script_run is None:
        context.script_run = ScriptRun(context)
    run: ScriptRun = context.script_run
    return run


@KILL_SCRIPT.implement
def _kill(
    context: ServerContext, kind: bytes, by_force: bool, tenant: int, dbs: list[int] | None
) -> bytes:
    if not context.mode & IS_BUSY:
        return NOT_BUSY
    return script_run(context).kill(kind, by_force, tenant, dbs)


@BUSY_SCRIPT_INFO.implement
def _describe(context: ServerContext, tenant: int, dbs: list[int] | None) -> list[Any] | None:
    return script_run(context).describe(tenant, dbs) if context.mode & IS_BUSY else None

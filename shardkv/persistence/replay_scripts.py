"""Replaying the whole scripts that Redis 4 logs, where later versions log their effects."""

import logging
from typing import Any, Final, final

from shardkv.engine.call import Call
from shardkv.engine.client import Client
from shardkv.engine.command import Command
from shardkv.engine.context import ServerContext
from shardkv.engine.registry import commands_by_word
from shardkv.engine.scripts.script_run import script_run
from shardkv.formats.errors import quote
from shardkv.protocol.errors import INTERNAL, SYNTAX, ReplyError
from shardkv.protocol.numbers import parse_int_between
from shardkv.protocol.parser import ANY_LENGTH, RequestParser
from shardkv.scripting.source import sha1hex
from shardkv.store.database import Database

_log: Final = logging.getLogger("shardkv")

# Redis 4 made a script repeatable by sorting these replies and seeding math.random anew.
_SORTED: Final = (b"hkeys", b"hvals", b"keys", b"sdiff", b"sinter", b"smembers", b"sunion")
_RESEED: Final = b"math.randomseed(0)"
# The script cannot have met these errors in Redis, so they mean that the replay has gone wrong.
_OUR_FAULTS: Final = (INTERNAL, b"Unknown Redis command")


@final
class ScriptReplay:
    """It replaces some of the context's commands, so that context must serve no client."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._call = Call(context, Client())
        self._bodies: dict[bytes, bytes] = {}  # Each script's text, by its SHA-1.
        self._failed: set[bytes] = set()

    def apply(self, name: bytes, args: list[bytes], db: Database) -> None:
        """EVAL, EVALSHA or SCRIPT. Raises ReplyError if it cannot be repeated."""
        if name == b"SCRIPT":
            if len(args) == 2 and args[0].upper() == b"LOAD":
                self._bodies[sha1hex(args[1])] = args[1]
            elif args and args[0].upper() == b"FLUSH":
                self._bodies.clear()
            return
        if len(args) < 2:
            raise ReplyError(SYNTAX)
        body = args[0] if name == b"EVAL" else self._bodies.get(args[0].lower())
        if body is None:
            raise ReplyError(b"NOSCRIPT The log does not have that script")
        call = self._call
        if call.name == b"":
            self._context.commands = _with_sorted_replies()
            call.name = b"eval"
            call.command = self._context.commands[call.name]
        call.db = db
        call.client.db = db.index
        if b"random" in body:
            self._run(_RESEED, [_RESEED, b"0"])
        self._run(body, args)

    def _run(self, body: bytes, args: list[bytes]) -> None:
        call = self._call
        key_count = parse_int_between(args[1], 0, len(args) - 2)
        program = self._call.namespace.scripts.compile(body)
        self._bodies[program.name] = body
        call.args = args
        call.failure = None
        try:
            script_run(self._context).run(call, program, b"SCRIPT", key_count, False)
        except ReplyError as error:
            call.failure = error.text
        call.reply.truncate(0)
        self._judge(program.name, call.failure)

    def _judge(self, sha: bytes, failure: bytes | None) -> None:
        """Redis logs a script that fails too, and keeps what it had written by then."""
        if failure is None:
            return
        if b"not enough memory" in failure:
            raise MemoryError
        if any(fault in failure for fault in _OUR_FAULTS):
            raise ReplyError(failure)
        if sha not in self._failed:
            self._failed.add(sha)
            _log.warning("the logged script %s ends with %s", sha.decode(), quote(failure, 200))


def _with_sorted_replies() -> dict[bytes, Command]:
    table = commands_by_word({})
    return {word: _sorting(each) if each.name in _SORTED else each for word, each in table.items()}


def _sorting(command: Command) -> Command:
    def handle(call: Any) -> None:
        assert command.handler is not None
        command.handler(call)
        parser = RequestParser(ANY_LENGTH)  # An array of strings can be parsed as a request.
        parser.feed(call.reply.take())
        call.reply.bulk_array(sorted([parser.name] + parser.args) if parser.next() else [])

    variant = Command(command.number, command.name, command.family, command.arity, command.flags)
    variant.stands_alone = True
    variant.handler = handle
    return variant

"""Commands run in this process, against a clock that stands still until it is moved."""

import dataclasses
import io

from shardkv.config.settings import Settings
from shardkv.engine.call import BLOCKED, DONE, Call
from shardkv.engine.client import Client
from shardkv.engine.context import PROXY_NUMBER, ServerContext
from shardkv.engine.dispatch import execute, serve_waiters
from shardkv.engine.registry import load_commands
from shardkv.engine.shared_state import SETTINGS, SharedState
from shardkv.engine.surroundings import Surroundings
from shardkv.protocol.parser import RequestParser
from support.resp import read_reply, word

START = 1_800_000_000_000
WAITING = object()


class LocalServer:
    def __init__(self, **settings):
        load_commands()
        shared = SharedState(Settings(**settings))
        self.context = ServerContext(
            Surroundings(shared), range(shared.settings.databases), PROXY_NUMBER
        )
        self.keyspace = self.context.keyspace
        self.keyspace.execution.now = START
        self.context.timers.clock = lambda: self.keyspace.execution.now
        self.keyspace.journal.enabled = True
        self._clients = 0
        self._last_select = None

    def client(self, resp3=False):
        self._clients += 1
        client = Client(self._clients)
        client.resp3 = resp3
        return LocalClient(self, Call(self.context, client))

    def configure(self, **changes):
        settings = dataclasses.replace(self.context.shared.settings, **changes)
        self.context.supervisor.share(SETTINGS, b"", dataclasses.asdict(settings))

    def advance(self, milliseconds):
        self.keyspace.execution.now += milliseconds
        self.context.timers.run_due()

    def run_expiry_cycle(self):
        while self.keyspace.expire_some():
            serve_waiters(self.context)

    def effects(self):
        """The commands logged since the last call, without a SELECT that changes nothing."""
        parser = RequestParser()
        parser.feed(self.keyspace.journal.take())
        commands = []
        while parser.next():
            command = [parser.name, *parser.args]
            if command != self._last_select:
                commands.append(command)
            if parser.name == b"SELECT":
                self._last_select = command
        return commands


class LocalClient:
    """Call it with a command: `r("SET k v")` or `r("SET", b"k", 1)`."""

    def __init__(self, server, call):
        self.server = server
        self.call = call
        call.may_block = True

    def __call__(self, *words):
        self.send(*words)
        return self.read()

    def send(self, *words):
        name, *args = map(word, words[0].split() if len(words) == 1 else words)
        assert execute(self.call, name, args) in (DONE, BLOCKED)

    def raw(self, *words):
        self.send(*words)
        return self.call.reply.take()

    def read(self):
        """The reply, or WAITING while the command is blocked."""
        encoded = self.call.reply.take()
        if not encoded:
            return WAITING
        stream = io.BytesIO(encoded)
        reply = read_reply(stream)
        assert not stream.read(), "more than one reply"
        return reply

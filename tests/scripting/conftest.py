import pytest

from shardkv.protocol.reply import Reply
from shardkv.scripting.runner import RunError
from shardkv.scripting.sandbox import Sandbox
from shardkv.scripting.watchdog import ScriptHost


class Lua(ScriptHost):
    """Runs scripts, records their commands, and answers each with `self.reply`."""

    def __init__(self, **options):
        self.sandbox = Sandbox(**options)
        self.reply = b"+OK\r\n"
        self.commands = []
        self.protocols = []
        self.error_counted = None
        self.pulses = 0
        self.kill_at_pulse = None

    def __call__(self, body, *arguments, keys=0, protocol=2, time_limit=60.0):
        program = self.sandbox.compile(body.encode())
        return self.run(program, *arguments, keys=keys, protocol=protocol, time_limit=time_limit)

    def run(self, program, *arguments, keys=0, protocol=2, time_limit=60.0):
        reply = Reply(protocol == 3)
        self.seconds = time_limit
        try:
            self.sandbox.runner.run(self, program, b"NAME", [b"", b"", *arguments], keys, reply)
        except RunError as error:
            self.error_counted = error.counted
            reply.error(error.text)
        return reply.take()

    def text(self, expression, *arguments):
        """The string that `expression` gives."""
        reply = self("return " + expression, *arguments)
        assert reply.startswith(b"$"), reply
        return reply.split(b"\r\n", 1)[1][:-2]

    def dispatch(self, name, args, protocol):
        self.commands.append([name, *args])
        self.protocols.append(protocol)
        if isinstance(self.reply, Exception):
            raise self.reply
        return self.reply

    def permits(self, name, args):
        return {b"get": True, b"set": False}.get(name)

    def time_limit(self):
        return self.seconds

    def pulse(self, is_stuck):
        self.pulses += 1
        return self.pulses == self.kill_at_pulse


@pytest.fixture
def lua():
    return Lua()


@pytest.fixture
def new_lua():
    return Lua


@pytest.fixture
def small_lua():
    return Lua(memory_limit=8 * 1024**2)


@pytest.fixture
def functions():
    return Lua(for_functions=True)

"""Real servers, ours and Redis's, on loopback ports."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import redis

from support.incidents import Incidents
from support.resp import Error, encode, read_reply

HOST = "127.0.0.1"
SHARDKV = [sys.executable, "-P", "-m", "shardkv_supervisor"]
# The names under which .ci/run puts the real servers on PATH.
REDIS = "redis-server"
REDIS_7_2 = "redis-server-7.2"
VALKEY = "valkey-server"


def free_port():
    """One below the range that the kernel hands to outgoing connections."""
    while True:
        port = random.SystemRandom().randrange(10_000, 22_000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


def wait_until(condition, seconds=30):
    """Poll for something that another process brings about, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


class Wire:
    """A raw connection. Call it with a command: `wire("SET k v")` or `wire("SET", b"k", 1)`."""

    def __init__(self, port):
        self.socket = socket.create_connection((HOST, port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.stream = self.socket.makefile("rb")

    def __call__(self, *words):
        self.send(*words)
        return self.read()

    def send(self, *words):
        self.socket.sendall(encode(*(words[0].split() if len(words) == 1 else words)))

    def read(self):
        return read_reply(self.stream)

    def close(self):
        self.stream.close()
        self.socket.close()


class ServerProcess:
    def __init__(self, program, directory, *flags):
        self.program = program
        self.directory = directory
        self.flags = [str(flag) for flag in flags]
        self.port = free_port()
        self.log_path = directory.with_name(directory.name + ".log")
        self.incidents = Incidents(self.log_path)
        self.process = None
        self._wires = []
        directory.mkdir(exist_ok=True)

    def launch(self, *flags, **popen_options):
        """Start it without waiting. Later flags override earlier ones."""
        argv = [*self.program, "--bind", HOST, "--port", self.port, "--dir", self.directory]
        self.incidents.stop_following()
        with self.log_path.open("wb") as log:
            self.incidents.follow()
            self.process = subprocess.Popen(
                [str(part) for part in (*argv, *self.flags, *flags)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **popen_options,
            )
        return self

    def start(self, *flags, **popen_options):
        self.launch(*flags, **popen_options)
        wait_until(self._is_serving, 60)
        return self

    def log(self):
        return self.log_path.read_text(errors="replace")

    def login(self, name, password=None):
        """A wire in a tenant, whose password is its name and "-secret" unless given."""
        wire = self.wire()
        assert wire("AUTH", name, password or f"{name}-secret") == "OK"
        return wire

    def wire(self, db=0, port=None):
        wire = Wire(port or self.port)
        self._wires.append(wire)
        if db:
            assert wire("SELECT", db) == "OK"
        return wire

    def client(self, db=0, **options):
        options = {"retry": None, "socket_timeout": 30, **options}
        return redis.Redis(HOST, self.port, db, **options)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)

    def kill(self):
        """kill -9 of every process."""
        self.incidents.stop_following()
        for wire in self._wires:
            wire.close()
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _is_serving(self):
        assert self.process.poll() is None, self.log()
        try:
            wire = Wire(self.port)
        except OSError:
            return False
        try:
            reply = wire("PING")
        except OSError:
            return False
        finally:
            wire.close()
        return not (isinstance(reply, Error) and reply.text.startswith("LOADING"))


def real_redis(directory, *flags, name=REDIS):
    program = shutil.which(name)
    if program is None:
        pytest.skip(f"{name} is not on PATH")
    return ServerProcess([program], directory, "--save", "", *flags)

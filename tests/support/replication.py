"""Linking real servers, and comparing their data."""

import contextlib
import socket
from pathlib import Path

from support.differential import contents
from support.disks import info
from support.processes import HOST, wait_until
from support.resp import encode, read_reply
from support.usage import pids

# Real masters otherwise wait five seconds for more replicas.
NO_DELAY = ("--repl-diskless-sync-delay", 0)
LIBRARY = """#!lua name=lib
redis.register_function{function_name='f', flags={'no-writes'}, callback=function() return %d end}
"""
EMPTY_RDB = b"REDIS0011\xff" + bytes(8)


def state(wire):
    return info(wire, "replication")


def syncs(wire):
    """How many full and partial resyncs a master has served."""
    stats = info(wire, "stats")
    return int(stats["sync_full"]), int(stats["sync_partial_ok"])


def is_linked(wire):
    reply = wire("INFO replication")
    return isinstance(reply, bytes) and b"master_link_status:up" in reply


def follow(replica, port):
    assert replica("REPLICAOF", HOST, port) == "OK"
    wait_until(lambda: is_linked(replica))


def catch_up(master, replica):
    def has_caught_up():
        ours, theirs = state(master), state(replica)
        is_current = ours["master_replid"] == theirs["master_replid"] and is_linked(replica)
        return is_current and int(theirs["slave_repl_offset"]) >= int(ours["master_repl_offset"])

    wait_until(has_caught_up)


def everything(wire, dbs=range(8)):
    found = {}
    for db in dbs:
        assert wire("SELECT", db) == "OK"
        found[db] = contents(wire)
    assert wire("SELECT 0") == "OK"
    return found


def assert_same(master, replica, dbs=range(8)):
    catch_up(master, replica)
    copy, original = everything(replica, dbs), everything(master, dbs)
    differences = [
        (db, key, copy[db].get(key), original[db].get(key))
        for db in dbs
        for key in copy[db].keys() | original[db].keys()
        if copy[db].get(key) != original[db].get(key)
    ]
    assert not differences, f"db, key, replica's, master's: {differences[:3]}"


def pid_of(server, name):
    """That of the child whose title ends so."""

    def find():
        for pid in pids(server):
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0 ").endswith(name.encode()):
                    return pid
        return None

    return wait_until(find)


class ScriptedMaster:
    """It answers one replica's handshakes, and leaves the rest of each link to the test."""

    ID = b"a" * 40

    def __init__(self):
        self._listener = socket.create_server((HOST, 0))
        self._listener.settimeout(30)
        self.port = self._listener.getsockname()[1]
        self.link = self._stream = None

    def accept(self):
        """Returns the arguments of the replica's PSYNC."""
        while True:
            with contextlib.suppress(ConnectionError):  # The replica has given up that attempt.
                return self._shake_hands()

    def _shake_hands(self):
        self.hang_up()
        self.link, _ = self._listener.accept()
        self.link.settimeout(30)
        self._stream = self.link.makefile("rb")
        while (words := read_reply(self._stream))[0] != b"PSYNC":
            self.send(b"-ERR unknown\r\n" if b"shardkv" in words else b"+OK\r\n")
        return words[1:]

    def send(self, data):
        self.link.sendall(data)

    def send_snapshot(self, rdb=EMPTY_RDB, history=ID, offset=0):
        self.send(b"+FULLRESYNC %b %d\r\n$%d\r\n%b" % (history, offset, len(rdb), rdb))

    def send_commands(self, *commands):
        data = b"".join(encode(*command.split()) for command in commands)
        self.send(data)
        return len(data)

    def acks(self):
        """Each offset that the replica acknowledges, until it closes the link."""
        with contextlib.suppress(ConnectionError):
            while True:
                while self._stream.peek(1)[:1] == b"\n":
                    self._stream.read(1)
                yield int(read_reply(self._stream)[2])

    def hang_up(self):
        if self.link is not None:
            self._stream.close()
            self.link.close()

    def close(self):
        self.hang_up()
        self._listener.close()


def attach(wire, *handshake):
    """Make a wire a replica that reads commands. Returns the answer to PSYNC."""
    for words in handshake:
        assert wire(words) == "OK"
    wire.send("PSYNC ? -1")
    answer, header = (next(filter(None, map(bytes.strip, wire.stream))) for _ in range(2))
    assert not answer.startswith(b"-"), answer
    wire.stream.read(int(header[1:]))
    return answer


def streamed(wire, count):
    """The next commands of a stream, without its pings."""
    commands = []
    while len(commands) < count:
        if (words := wire.read()) != [b"PING"]:
            commands.append(b" ".join(words).decode(errors="replace"))
    return commands

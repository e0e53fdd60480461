"""A replica's connection to its master: the handshake, the snapshot, and then raw bytes."""

import contextlib
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from time import monotonic
from typing import BinaryIO, NamedTuple, TypeVar

import trio

from shardkv.config.errors import ConfigError
from shardkv.config.master_address import MasterAddress
from shardkv.config.settings import Settings
from shardkv.config.text import to_bytes
from shardkv.formats.errors import quote
from shardkv.net.tls_context import client_context
from shardkv.protocol.reply import encode_command
from shardkv_supervisor.replicator.master_socket import MasterSocket

_Result = TypeVar("_Result")

_LONGEST_LINE = 1024
_MARK_SIZE = 40
_CLOSED = "it closed the connection"
_FAILED = "the connection failed"
# Valkey sends no snapshot that has a field's deadline to a replica that claims less.
_VALKEY_VERSION = b"9.0.0"
_RESYNC = re.compile(
    rb"\+(?:FULLRESYNC ([0-9a-zA-Z]{40}) (\d{1,18})|CONTINUE(?: ([0-9a-zA-Z]{40}))?)"
)
_SNAPSHOT = re.compile(rb"\$(?:(\d{1,18})|EOF:(.{40}))", re.DOTALL)


class LinkError(Exception):
    """The link has ended, and another may fare better. The text says why."""


class Resync(NamedTuple):
    history: bytes  # Empty if the master continues under the id that was asked for.
    offset: int | None  # That of a snapshot, which follows. None if the stream continues.


class MasterConnection:
    """Every method raises LinkError."""

    def __init__(self, connected: MasterSocket, settings: Callable[[], Settings]) -> None:
        self.socket = connected
        self.is_foreign = True
        self.snapshot_size = -1  # Unknown if the master sends it as it writes it.
        self.snapshot_read = 0
        self.waits_for_ack = False  # The master sends nothing after the snapshot until it has one.
        self._settings = settings

    async def shake_hands(self, tls: ssl.SSLSocket) -> None:
        await self._patiently(tls.do_handshake, trio.lowlevel.wait_readable)

    async def introduce(self, address: MasterAddress, is_tenant: bool) -> None:
        settings = self._settings()
        user, password = address.user, address.password
        if not is_tenant:
            user, password = settings.masteruser, settings.masterauth
        if password:
            await self._expect_ok("AUTH", *map(to_bytes, [user, password] if user else [password]))
        await self._expect_ok("PING", tolerated=(b"-NOPERM", b"-MISCONF", b"-MASTERDOWN"))
        own_port = settings.tls_port if _uses_tls(address, settings) else settings.port
        port = settings.replica_announce_port or own_port or settings.port or settings.tls_port
        # Port 0 keeps the Sentinels of the master from taking this whole server for its replica.
        await self._ask(b"REPLCONF", b"listening-port", b"%d" % (0 if is_tenant else port))
        if settings.replica_announce_ip:
            await self._ask(b"REPLCONF", b"ip-address", to_bytes(settings.replica_announce_ip))
        await self._ask(b"REPLCONF", b"capa", b"eof", b"capa", b"psync2")
        await self._ask(b"REPLCONF", b"version", _VALKEY_VERSION)
        self.is_foreign = await self._ask(b"REPLCONF", b"shardkv", b"1") != b"+OK"

    async def resync(self, history: bytes, offset: int, takes_over: bool = False) -> Resync:
        """Ask for the stream after `offset`. With no history, ask for a snapshot."""
        words = [history, b"%d" % (offset + 1)] if history else [b"?", b"-1"]
        line = await self._ask(b"PSYNC", *words, *([b"FAILOVER"] if takes_over else []))
        found = _RESYNC.fullmatch(line)
        if found is None or (found[1] is None and not history):
            raise LinkError(f"it answered PSYNC with {quote(line, 200)}")
        return Resync(found[1], int(found[2])) if found[1] else Resync(found[3] or b"", None)

    async def receive_snapshot(
        self, open_file: Callable[[bytes], tuple[BinaryIO, int]]
    ) -> BinaryIO:
        """`open_file` is shown how the snapshot starts, and gives a file and the room in it."""
        line = await self._read_line()
        found = _SNAPSHOT.fullmatch(line)
        if found is None:
            raise LinkError(f"it sent {quote(line, 200)} in place of a snapshot")
        size, mark = int(found[1] or -1), found[2] or b""
        self.snapshot_size, self.waits_for_ack = size, bool(mark)
        file, room, tail = None, 0, b""
        while self.snapshot_read != size and not (mark and tail == mark):
            data = await self.receive()
            if not mark:
                left = size - self.snapshot_read
                data, self.socket.unread = data[:left], data[left:]
            self.snapshot_read += len(data)
            tail = (tail + data[-_MARK_SIZE:])[-_MARK_SIZE:]
            with _as_link_error("its snapshot cannot be written here"):
                file, room = (file, room) if file else open_file(data)
                if max(size, self.snapshot_read) > room:
                    raise LinkError("its snapshot would take over half of the free space here")
                file.write(data)
        if file is None:
            raise LinkError("it sent an empty file as its snapshot")
        with _as_link_error("its snapshot cannot be written here"):
            file.flush()
            os.ftruncate(file.fileno(), self.snapshot_read - len(mark))
        self.snapshot_size = self.snapshot_read
        return file

    async def receive(self) -> bytes:
        data = await self._patiently(self.socket.read, trio.lowlevel.wait_readable)
        if not data:
            raise LinkError(_CLOSED)
        return data

    async def send(self, data: bytes) -> None:
        self.socket.unsent += data
        await self._patiently(self.socket.flush, trio.lowlevel.wait_writable)

    def check_reading(self, failure: OSError | EOFError | None, since: float) -> None:
        """For whoever has read the socket directly since that time, and has just tried again."""
        if isinstance(failure, EOFError):
            raise LinkError(_CLOSED)
        if failure is not None:
            with _as_link_error(_FAILED):
                raise failure
        if monotonic() - max(self.socket.heard_at, since) > self._settings().repl_timeout:
            raise self._silence()

    async def _expect_ok(self, name: str, *args: bytes, tolerated: tuple[bytes, ...] = ()) -> None:
        line = await self._ask(name.encode(), *args)
        if not line.startswith((b"+", *tolerated)):
            line = line.partition(b", with args beginning")[0]  # They may be the password.
            raise LinkError(f"it answered {name} with {quote(line, 200)}")

    async def _ask(self, *words: bytes) -> bytes:
        await self.send(encode_command(*words))
        return await self._read_line()

    async def _read_line(self) -> bytes:
        """Empty lines only keep the connection alive."""
        data = b""
        while b"\n" not in data:
            if len(data) > _LONGEST_LINE:
                raise LinkError(f"it sent {quote(data)} in place of a reply")
            data = (data + await self.receive()).lstrip(b"\r\n")
        line, _, self.socket.unread = data.partition(b"\n")
        return line.removesuffix(b"\r")

    async def _patiently(
        self, action: Callable[[], _Result], wait: Callable[[int], Awaitable[None]]
    ) -> _Result:
        """Repeat the action until it does not block. TLS says for itself what to wait for."""
        with _as_link_error(_FAILED), trio.move_on_after(self._settings().repl_timeout):
            await trio.lowlevel.checkpoint()
            while True:
                try:
                    return action()
                except BlockingIOError:
                    await wait(self.socket.fd)
                except ssl.SSLWantReadError:
                    await trio.lowlevel.wait_readable(self.socket.fd)
                except ssl.SSLWantWriteError:
                    await trio.lowlevel.wait_writable(self.socket.fd)
        raise self._silence()

    def _silence(self) -> LinkError:
        return LinkError(f"it has been silent for repl-timeout ({self._settings().repl_timeout} s)")


@contextlib.asynccontextmanager
async def connect(
    address: MasterAddress, settings: Callable[[], Settings]
) -> AsyncIterator[MasterConnection]:
    connected: socket.socket | None = None
    with _as_link_error("cannot connect"), trio.move_on_after(settings().repl_timeout):
        context = (
            client_context(settings(), bool(address.tls))
            if _uses_tls(address, settings())
            else None
        )
        stream = await trio.open_tcp_stream(address.host, address.port)
        connected = socket.socket(fileno=stream.socket.detach())
        connected.setblocking(False)
        if context is not None:
            with connected as plain:  # Once it is wrapped, it has no descriptor to close.
                connected = context.wrap_socket(
                    plain, server_hostname=address.host, do_handshake_on_connect=False
                )
    if connected is None:
        raise LinkError("cannot connect within repl-timeout")
    with connected:
        connection = MasterConnection(MasterSocket(connected), settings)
        if isinstance(connected, ssl.SSLSocket):
            await connection.shake_hands(connected)
        yield connection


def _uses_tls(address: MasterAddress, settings: Settings) -> bool:
    return settings.tls_replication if address.tls is None else address.tls


@contextlib.contextmanager
def _as_link_error(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ConfigError, ValueError) as error:
        cause: BaseException = error  # trio wraps what the kernel has said.
        while isinstance(cause, BaseExceptionGroup) or cause.__cause__ is not None:
            cause = (
                cause.exceptions[0]
                if isinstance(cause, BaseExceptionGroup)
                else cause.__cause__ or cause
            )
        is_errno = isinstance(cause, OSError) and not isinstance(
            cause, ssl.SSLError | socket.gaierror
        )
        number = cause.errno if isinstance(cause, OSError) and is_errno else None
        raise LinkError(f"{what}: {os.strerror(number) if number else cause}") from None

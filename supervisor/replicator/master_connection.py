"""A replica's connection to its master: the handshake, the snapshot, and then raw bytes."""

import contextlib
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from typing import BinaryIO, NamedTuple

import trio

from shardkv.config.errors import ConfigError
from shardkv.config.master_address import MasterAddress
from shardkv.config.settings import Settings
from shardkv.config.text import to_bytes
from shardkv.formats.errors import quote
from shardkv.net.tls_context import client_context
from shardkv.protocol.reply import encode_command

_READ_SIZE = 1 << 18
_LONGEST_LINE = 1024
_MARK_SIZE = 40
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

    def __init__(self, stream: trio.abc.Stream, settings: Callable[[], Settings]) -> None:
        self.is_foreign = True
        self.heard_at = trio.current_time()
        self.snapshot_size = -1  # Unknown if the master sends it as it writes it.
        self.snapshot_read = 0
        self.waits_for_ack = False  # The master sends nothing after the snapshot until it has one.
        self._stream = stream
        self._settings = settings
        self._unread = b""

    async def shake_hands(self) -> None:
        """Otherwise the first `send` would do TLS's handshake, and that cannot be cancelled."""
        if isinstance(self._stream, trio.SSLStream):
            with self._patiently():
                await self._stream.do_handshake()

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
                data, self._unread = data[:left], data[left:]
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
        data, self._unread = self._unread, b""
        if not data:
            with self._patiently():
                data = bytes(await self._stream.receive_some(_READ_SIZE))
            if not data:
                raise LinkError("it closed the connection")
            self.heard_at = trio.current_time()
        return data

    async def send(self, data: bytes) -> None:
        with self._patiently(shield=True):  # TLS could not go on after half a record.
            await self._stream.send_all(data)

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
        line, _, self._unread = data.partition(b"\n")
        return line.removesuffix(b"\r")

    @contextlib.contextmanager
    def _patiently(self, shield: bool = False) -> Iterator[None]:
        seconds = self._settings().repl_timeout
        with _as_link_error("the connection failed"), trio.move_on_after(seconds, shield=shield):
            yield
            return
        raise LinkError(f"it has been silent for repl-timeout ({seconds} s)")


@contextlib.asynccontextmanager
async def connect(
    address: MasterAddress, settings: Callable[[], Settings]
) -> AsyncIterator[MasterConnection]:
    stream: trio.abc.Stream | None = None
    with _as_link_error("cannot connect"), trio.move_on_after(settings().repl_timeout):
        context = (
            client_context(settings(), bool(address.tls))
            if _uses_tls(address, settings())
            else None
        )
        stream = await trio.open_tcp_stream(address.host, address.port)
        if context is not None:
            stream = trio.SSLStream(
                stream, context, server_hostname=address.host, https_compatible=True
            )
    if stream is None:
        raise LinkError("cannot connect within repl-timeout")
    try:
        connection = MasterConnection(stream, settings)
        await connection.shake_hands()
        yield connection
    finally:
        await trio.aclose_forcefully(stream)


def _uses_tls(address: MasterAddress, settings: Settings) -> bool:
    return settings.tls_replication if address.tls is None else address.tls


@contextlib.contextmanager
def _as_link_error(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, trio.BrokenResourceError, ConfigError, ValueError) as error:
        cause: BaseException = error  # trio wraps what the kernel or OpenSSL has said.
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

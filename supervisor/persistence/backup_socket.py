"""Clients whose sockets the supervisor has taken over, to send or receive an RDB file."""

import contextlib
import os
import socket
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import BinaryIO

import trio

from shardkv.commands.admin.server import Past, PrepareLibraries, Selection, Transfer, Upload
from shardkv.engine.client import REPLICA, Client
from shardkv.engine.shared_state import KILLED, SharedState
from shardkv.persistence.files import FileError, describe
from shardkv.protocol.errors import FileReplyError, ReplyError
from shardkv_supervisor.persistence.backups import Backups
from shardkv_supervisor.tasks import background_tasks

MOST_PER_USER = 4  # Each transfer may keep a copy of its data on the disk.
MOST_PER_TENANT = 2  # Each may also be ahead of a neighbour in the queue for their worker.
_STALL_SECONDS = 60
_PULSE_SECONDS = 0.2
_READ_SIZE = 1 << 20
_GONE = b"ERR The client has gone"


class Transfers:
    def __init__(self, shared: SharedState, backups: Backups) -> None:
        self._shared = shared
        self._backups = backups
        # Each transfer's user and scope, by client id.
        self._running: dict[int, tuple[bytes | None, trio.CancelScope]] = {}
        self._by_tenant: Counter[int] = Counter()
        shared.listen(KILLED, self._kill_clients)

    async def serve(
        self, client: Client, fd: int, run: Callable[[Transfer], Awaitable[bytes]]
    ) -> bytes:
        """Run a transfer, send the final reply that `run` returns, and close the socket.

        That reply is also returned, for the statistics of the process that had the client.
        """
        reply = b"-ERR This user has too many backups and restores under way\r\n"
        if fd < 0:
            return reply  # The supervisor had no free descriptor for the socket.
        user = None if client.mode & REPLICA else client.user  # Replicas have limits of their own.
        others = sum(user == other for other, _ in self._running.values())
        allowed = user is None or others < MOST_PER_USER
        peer = trio.socket.from_stdlib_socket(socket.socket(fileno=fd))
        with peer, trio.CancelScope() as scope:
            self._running[client.id] = user, scope
            transfer = _SocketTransfer(peer, self._backups, scope, self._by_tenant)
            try:
                if allowed:
                    reply = b"-" + _GONE + b"\r\n"
                    reply = await run(transfer)
                await transfer.send(reply)
            finally:
                del self._running[client.id]
        return reply

    def _kill_clients(self, key: bytes | None) -> None:
        for client_id in self._running.keys() & self._shared.topic(KILLED)[b""]:
            self._running[client_id][1].cancel()


class _SocketTransfer:
    """One client's socket. If the client leaves or stalls, `scope` is cancelled."""

    def __init__(
        self,
        peer: trio.socket.SocketType,
        backups: Backups,
        scope: trio.CancelScope,
        by_tenant: Counter[int],
    ) -> None:
        self._by_tenant = by_tenant  # How many transfers each tenant's clients have under way.
        self._peer = peer
        self._backups = backups
        self._scope = scope

    @property
    def descriptor(self) -> int:
        return self._peer.fileno()

    async def send_rdb(self, selection: Selection, framed: bool, with_keys: bool = True) -> None:
        with self._counted(selection), _as_replies(), contextlib.ExitStack() as files:
            async with background_tasks(
                lambda: self._pulse(lambda: b"+WAIT\r\n" if framed else b"\n")
            ):
                rdb = await self._backups.take(selection, with_keys, files)
            await self.send((b":%d\r\n" if framed else b"$%d\r\n") % rdb.size)
            try:
                while piece := await trio.to_thread.run_sync(next, rdb, b""):
                    await self.send(b"$%d\r\n%b\r\n" % (len(piece), piece) if framed else piece)
            except Exception:
                if not framed:
                    # The client would take an error reply for more of the file.
                    self._scope.cancel()
                raise

    async def restore(
        self, selection: Selection, upload: Upload, prepare_libraries: PrepareLibraries
    ) -> dict[bytes, int]:
        with self._counted(selection), _as_replies():
            async with self._backups.spool(selection, upload.size) as file:
                await self.send(b"+CONTINUE\r\n")
                await self._receive_into(file, upload.size)
                async with self._attended(lambda: b":%d\r\n" % self._backups.progress(selection)):
                    return await self._backups.restore(selection, file, upload, prepare_libraries)

    async def restore_past(
        self, selection: Selection, past: Past, prepare_libraries: PrepareLibraries
    ) -> dict[bytes, int]:
        built = trio.Event()

        def progress() -> bytes:
            return b":%d\r\n" % (self._backups.progress(selection) if built.is_set() else 0)

        with self._counted(selection), _as_replies():
            async with self._attended(progress):
                return await self._backups.restore_past(
                    selection, past, prepare_libraries, built.set
                )

    async def list_history(self, selection: Selection) -> dict[bytes, object]:
        with self._counted(selection), _as_replies():
            async with self._attended(lambda: b"+WAIT\r\n"):
                return await self._backups.list_history(selection)

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            async with self._patiently():
                rest = rest[await self._peer.send(rest) :]

    @contextlib.contextmanager
    def _counted(self, selection: Selection) -> Iterator[None]:
        """The host's transfers do not count, so that a tenant cannot prevent its own backup."""
        own = Counter([selection.tenant.id] if selection.tenant and selection.by_tenant else [])
        if any(self._by_tenant[tenant] >= MOST_PER_TENANT for tenant in own):
            limit = b"ERR A tenant may have only %d backups and restores under way"
            raise ReplyError(limit % MOST_PER_TENANT)
        self._by_tenant += own
        try:
            yield
        finally:
            self._by_tenant -= own

    async def _receive_into(self, file: BinaryIO, size: int) -> None:
        while size:
            async with self._patiently():
                data = await self._peer.recv(min(size, _READ_SIZE))
                if not data:
                    raise ConnectionAbortedError
            size -= await trio.to_thread.run_sync(file.write, data)
        await trio.to_thread.run_sync(file.seek, 0)

    def _attended(self, frame: Callable[[], bytes]) -> contextlib.AbstractAsyncContextManager[None]:
        """For work that the client waits for, and that ends if it leaves."""
        return background_tasks(self._watch_for_end, lambda: self._pulse(frame))

    async def _pulse(self, frame: Callable[[], bytes]) -> None:
        """Send a frame now and then, so that the client does not time out and we see it leave."""
        while True:
            await trio.sleep(_PULSE_SECONDS)
            await self.send(frame())

    async def _watch_for_end(self) -> None:
        with contextlib.suppress(OSError):
            while await self._peer.recv(_READ_SIZE):
                pass
        self._scope.cancel()

    @contextlib.asynccontextmanager
    async def _patiently(self) -> AsyncIterator[None]:
        try:
            with trio.fail_after(_STALL_SECONDS):
                yield
        except (OSError, trio.TooSlowError):
            self._scope.cancel()
            await trio.sleep_forever()


@contextlib.contextmanager
def _as_replies() -> Iterator[None]:
    try:
        yield
    except (OSError, FileError, FileReplyError) as error:
        raise ReplyError(b"ERR " + os.fsencode(describe(error))) from None

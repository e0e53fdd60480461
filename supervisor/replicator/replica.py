"""The master's end of the link to one replica, from its PSYNC on."""

import logging
import math
from collections.abc import Callable

import trio

from shardkv.formats.errors import FormatError
from shardkv.persistence.files import describe
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import as_int
from shardkv.protocol.parser import RequestParser
from shardkv_supervisor.replication.calls import SyncRequest
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.snapshots import Snapshots
from shardkv_supervisor.replicator.stream import Stream

_log = logging.getLogger("shardkv")

_KEEP_ALIVE_PERIOD = 1.0
_READ_SIZE = 4096

# The states, as INFO names them.
WAITING, SENDING, ONLINE = "wait_bgsave", "send_bulk", "online"


class Replica:
    def __init__(
        self, stream: Stream, peers: Peers, socket: trio.socket.SocketType, request: SyncRequest
    ) -> None:
        self.request = request
        self.state = WAITING
        self.offset = stream.offset  # Of the next byte to send.
        self.acknowledged = -1
        self.synced = -1  # The offset that it has on disk.
        self.heard_at = trio.current_time()
        self.on_ack: Callable[[], None] = lambda: None
        self._stream = stream
        self._peers = peers
        self._socket = socket
        self._scope = trio.CancelScope()
        self._cause = ""
        self._name = f"{stream.name}replica {request.address}"
        self._sending_since = math.inf

    @property
    def lag(self) -> int:
        return int(trio.current_time() - self.heard_at)

    def drop(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._scope.cancel()

    def check_health(self) -> None:
        limit, now = self._peers.settings.repl_timeout, trio.current_time()
        acknowledges = self.state == ONLINE and not self.request.is_plain_sync
        if now - self._sending_since > limit or (acknowledges and now - self.heard_at > limit):
            self.drop(f"it has been silent for repl-timeout ({limit} s)")

    async def serve(self, snapshots: Snapshots) -> None:
        with self._scope, self._stream.reading(self):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read_acks)
                try:
                    if not await self._continue():
                        await self._sync_fully(snapshots)
                    self.state, self.heard_at = ONLINE, trio.current_time()
                    self.on_ack()
                    await self._send_stream()
                except (OSError, FormatError) as error:
                    self.drop(getattr(error, "strerror", None) or str(error))
        _log.warning("%s is disconnected: %s", self._name, self._cause)

    async def _continue(self) -> bool:
        stream, request, history = self._stream, self.request, self._stream.history
        assert history is not None
        has_all_dbs = request.is_shardkv or request.offset > stream.foreign_floor
        if not has_all_dbs or not history.continues(request.history, request.offset):
            stream.syncs["partial_err"] += request.history not in (b"", b"?")
            return False
        self.offset = request.offset
        stream.syncs["partial_ok"] += 1
        _log.info("%s continues, %d bytes behind", self._name, history.end - self.offset)
        await self._send(b"+CONTINUE %b\r\n" % history.id)
        return True

    async def _sync_fully(self, snapshots: Snapshots) -> None:
        self._stream.syncs["full"] += 1
        _log.info("%s needs a full sync", self._name)
        async with snapshots.using() as snapshot:
            self.offset = snapshot.offset
            while not snapshot.ready.is_set():
                with trio.move_on_after(_KEEP_ALIVE_PERIOD):
                    await snapshot.ready.wait()
                    break
                await self._send(b"\n")
            self.state, self.offset = SENDING, snapshot.offset
            if not self.request.is_plain_sync:
                await self._send(b"+FULLRESYNC %b %d\r\n" % (snapshot.history.id, self.offset))
            rdb = snapshot.rdb()
            await self._send(b"$%d\r\n" % rdb.size)
            for piece in rdb:
                await self._send(piece)
        _log.info("%s has been sent its snapshot, of %d bytes", self._name, rdb.size)

    async def _send_stream(self) -> None:
        history = self._stream.history
        assert history is not None
        while True:
            while self.offset < history.end:
                await trio.lowlevel.checkpoint_if_cancelled()
                data = history.backlog.read(self.offset, history.end - self.offset)
                self.offset += len(data)
                await self._send(data)
            await self._stream.changed.park()

    async def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._sending_since = trio.current_time()
            rest = rest[await self._socket.send(rest) :]
        self._sending_since = math.inf

    async def _read_acks(self) -> None:
        parser = RequestParser()
        parser.trusted = False  # Which keeps its requests short.
        try:
            while data := await self._socket.recv(_READ_SIZE):
                self.heard_at = trio.current_time()
                parser.feed(data)
                while parser.next():
                    self._take(parser.name, parser.args)
            self.drop("it closed the connection")
        except (OSError, ReplyError) as error:
            self.drop(getattr(error, "strerror", None) or describe(error))

    def _take(self, name: bytes, args: list[bytes]) -> None:
        if name.lower() != b"replconf":
            return
        options = {word.lower(): as_int(value) for word, value in zip(args[::2], args[1::2])}  # noqa: B905
        offset, synced = options.get(b"ack", -1), options.get(b"fack", -1)
        if offset is None or synced is None or max(offset, synced) > self.offset:
            raise ReplyError(b"it acknowledged an offset that it has not been sent")
        if self.state == ONLINE:
            self.acknowledged = max(self.acknowledged, offset)
            self.synced = max(self.synced, synced)
            self.on_ack()

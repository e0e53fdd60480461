"""Answering a replica's PSYNC, with a partial or a full resync."""

import logging
import math
from time import monotonic

import trio

from shardkv.formats.errors import FormatError
from shardkv_supervisor.replicator.replica import SENDING, Replica
from shardkv_supervisor.replicator.snapshots import Snapshots
from shardkv_supervisor.replicator.stream import Stream

_log = logging.getLogger("shardkv")

_KEEP_ALIVE_PERIOD = 1.0


class Resync:
    def __init__(self, replica: Replica, stream: Stream, socket: trio.socket.SocketType) -> None:
        self._replica = replica
        self._stream = stream
        self._socket = socket
        self._name = f"{stream.name}replica {replica.request.address}"

    async def serve(self, snapshots: Snapshots) -> None:
        """Returns when the replica has been dropped."""
        replica = self._replica
        with trio.CancelScope() as scope:
            replica.open(scope.cancel)
            try:
                if not await self._continue():
                    await self._sync_fully(snapshots)
                replica.go_online()
                await trio.sleep_forever()
            except (OSError, FormatError) as error:
                replica.drop(getattr(error, "strerror", None) or str(error))
            finally:
                replica.close()
        _log.warning("%s is disconnected: %s", self._name, replica.cause)

    async def _continue(self) -> bool:
        stream, request, history = self._stream, self._replica.request, self._stream.history
        assert history is not None
        has_all_dbs = request.is_shardkv or request.offset > stream.foreign_floor
        if not has_all_dbs or not history.continues(request.history, request.offset):
            stream.syncs["partial_err"] += request.history not in (b"", b"?")
            return False
        self._replica.offset = request.offset
        stream.syncs["partial_ok"] += 1
        _log.info("%s continues, %d bytes behind", self._name, history.end - request.offset)
        await self._send(b"+CONTINUE %b\r\n" % history.id)
        return True

    async def _sync_fully(self, snapshots: Snapshots) -> None:
        replica = self._replica
        self._stream.syncs["full"] += 1
        _log.info("%s needs a full sync", self._name)
        async with snapshots.using() as snapshot:
            replica.offset = snapshot.offset
            while not snapshot.ready.is_set():
                with trio.move_on_after(_KEEP_ALIVE_PERIOD):
                    await snapshot.ready.wait()
                    break
                await self._send(b"\n")
            replica.state, replica.offset = SENDING, snapshot.offset
            if not replica.request.is_plain_sync:
                await self._send(b"+FULLRESYNC %b %d\r\n" % (snapshot.history.id, replica.offset))
            rdb = snapshot.rdb()
            await self._send(b"$%d\r\n" % rdb.size)
            for piece in rdb:
                await self._send(piece)
        _log.info("%s has been sent its snapshot, of %d bytes", self._name, rdb.size)

    async def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._replica.sending_since = monotonic()
            rest = rest[await self._socket.send(rest) :]
        self._replica.sending_since = math.inf

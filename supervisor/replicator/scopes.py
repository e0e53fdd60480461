"""One scope in the replicator: its stream, its replicas, and its master if it has one."""

import contextlib
import socket
from collections.abc import Callable
from time import monotonic_ns

import trio

from shardkv.config.master_address import MasterAddress
from shardkv.engine.roles import role_of
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.replication.calls import Record, SyncRequest
from shardkv_supervisor.replicator.follower import CONNECTED, Follower
from shardkv_supervisor.replicator.history import History
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.replica import ONLINE, Replica
from shardkv_supervisor.replicator.resync import Resync
from shardkv_supervisor.replicator.snapshots import Snapshots
from shardkv_supervisor.replicator.stream import Stream
from shardkv_supervisor.replicator.waits import replicas_of

_MOST_PER_TENANT = 8
_DRAIN_PATIENCE = 5.0  # Seconds for which a promotion or a stop waits for a worker.
_PAUSE_PATIENCE = 1.0
_NO_LINK = b"NOMASTERLINK Can't SYNC while not connected with my master"


class Scope:
    def __init__(
        self,
        name: bytes,
        peers: Peers,
        nursery: trio.Nursery,
        merge: Callable[[], None],
    ) -> None:
        self.stream = Stream(name, peers)
        self.follower: Follower | None = None
        self._peers = peers
        self._nursery = nursery
        self._merge = merge
        self._snapshots = Snapshots(self.stream, peers, nursery)
        self._good_replicas = 0

    # As a master

    async def serve_replica(self, peer: trio.socket.SocketType, request: SyncRequest) -> None:
        """Returns when the replica has left."""
        stream, follower = self.stream, self.follower
        if follower is not None and (follower.state != CONNECTED or not self._is_past_restart()):
            raise ReplyError(_NO_LINK)
        if stream.scope and len(stream.readers) >= _MOST_PER_TENANT:
            raise ReplyError(b"ERR A tenant may have only %d replicas" % _MOST_PER_TENANT)
        if follower is None and stream.feed is None:
            if role_of(self._peers.shared, stream.scope).follows:  # Its FOLLOW is still to come.
                raise ReplyError(_NO_LINK)
            stream.begin_feed()
        replica = Replica(stream, self._peers, peer.fileno(), request, self.review_replicas)
        await Resync(replica, stream, peer).serve(self._snapshots)
        with contextlib.suppress(OSError):
            peer.shutdown(socket.SHUT_RDWR)  # The supervisor has the socket open too.
        self.review_replicas()

    def review_replicas(self) -> None:
        most_lag = self._peers.settings.min_replicas_max_lag
        good = sum(each.state == ONLINE and each.lag <= most_lag for each in self._acknowledging())
        if good != self._good_replicas:
            self._good_replicas = good
            self.stream.set_role(good_replicas=good)

    async def freeze(self) -> None:
        """Merge the last writes, and add no more pings. Writes must have been paused."""
        stream, stamp = self.stream, monotonic_ns()
        stream.is_frozen = True  # Before any wait, or a `thaw` could come first and be lost.
        while stream.is_frozen and not stream.has_writes_before(stamp, stream.scope):
            await trio.sleep(0.001)
            self._merge()

    async def catch_up(self, address: str | None, everyone: bool) -> str:
        """Freeze the offset, and wait for a replica to reach it. Returns its address.

        With no address any replica will do, unless all are wanted.
        """
        await self.freeze()
        stream = self.stream
        offset = stream.offset  # An ACK need not count the GETACK that it answers.
        if any(each.acknowledged < offset for each in self._acknowledging()):
            stream.ask_for_acks(again=True)
            stream.announce()
        while stream.is_frozen:
            online = [each for each in self._acknowledging() if each.state == ONLINE]
            ready = [each.request.address for each in online if each.acknowledged >= offset]
            if everyone and len(ready) == len(online):
                return ""
            if not everyone and ready and address in (None, *ready):
                return address or ready[0]
            await stream.changed.park()
        raise ReplyError(b"ERR aborted")

    def thaw(self) -> None:
        self.stream.is_frozen = False
        self.stream.changed.unpark_all()

    # As a replica

    def follow(
        self, address: MasterAddress, is_explicit: bool, on_takeover: Callable[[str], None] | None
    ) -> None:
        if self.follower is None:
            self.follower = Follower(self.stream, self._peers, self._nursery, self._merge)
        self.follower.follow(address, is_explicit, on_takeover)

    async def promote(self) -> None:
        """The master's stream is continued if all of it has been applied."""
        follower, stream = self.follower, self.stream
        if follower is None:
            return
        is_whole = await follower.disconnect(_DRAIN_PATIENCE)
        follower.close()
        self.follower = None
        # A tenant's backlog exists only while it is needed.
        if is_whole and (stream.readers or not stream.scope):
            stream.continue_as_master()
        else:
            stream.replace_history(None, "its master was promoted before it had applied everything")

    def pause_applying(self, is_paused: bool) -> None:
        if self.follower is not None and self.follower.dispatcher is not None:
            self.follower.dispatcher.is_paused = is_paused
            self.follower.dispatcher.advance()

    async def applied_position(self) -> tuple[int, int]:
        """The offset and the selected db, once the paused workers have applied all up to there."""
        dispatcher = self.follower and self.follower.dispatcher
        while dispatcher and dispatcher.is_paused and not dispatcher.is_whole():
            applied = dispatcher.applied
            with trio.move_on_after(_PAUSE_PATIENCE):
                await dispatcher.wait_for(dispatcher.is_whole)
            if not dispatcher.is_whole() and dispatcher.applied == applied:
                break
        if not dispatcher or not dispatcher.history or not dispatcher.is_whole():
            raise ReplyError(b"a worker is not applying the master's writes")
        return dispatcher.history.end, dispatcher.history.db

    # Stopping and starting

    async def stop_following(self) -> bool:
        return self.follower is not None and await self.follower.disconnect(_DRAIN_PATIENCE / 2)

    def record(self) -> Record | None:
        """For the next start, if the data is the history. Writes must have ended."""
        history, feed, follower = self.stream.history, self.stream.feed, self.follower
        if follower is not None:
            is_whole = follower.dispatcher is not None and follower.dispatcher.is_whole()
        else:
            is_whole = feed is not None and feed.merge.oldest_stamp() is None
            is_whole &= not self._peers.is_withholding(self.stream.scope, monotonic_ns())
        if history is None or not is_whole or self._peers.keeps_off_disk(self.stream.scope):
            return None
        ids = (history.id.decode(), history.previous_id.decode())
        return Record(ids[0], history.end, history.db, ids[1], history.previous_end)

    def resume(self, record: Record) -> None:
        history = History.at(record.history.encode(), record.offset, record.db)
        history.previous_id, history.previous_end = record.previous.encode(), record.previous_end
        self.stream.replace_history(history, "")

    def close(self) -> None:
        if self.follower is not None:
            self.follower.close()
        self.stream.replace_history(None, "the tenant was deleted")

    def _acknowledging(self) -> list[Replica]:
        return [each for each in replicas_of(self.stream) if not each.request.is_plain_sync]

    def _is_past_restart(self) -> bool:
        """After a crash the workers are at different offsets, until the stream has passed all."""
        dispatcher = self.follower and self.follower.dispatcher
        return bool(dispatcher and self.stream.offset >= dispatcher.highest[1])

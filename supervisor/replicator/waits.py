"""WAIT and WAITAOF: counting the replicas that have every write made before some time."""

from time import monotonic_ns
from typing import final

from shardkv.engine.roles import WHOLE_SERVER
from shardkv.ipc.messages import AwaitReplicas, ReplicasCounted
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.replica import Replica
from shardkv_supervisor.replicator.stream import Stream


@final
class _Wait:
    def __init__(self, worker: int, request: AwaitReplicas) -> None:
        self.worker = worker
        self.request = request
        self.offsets: dict[Stream, int] = {}  # A replica counts once it is there.
        self.reported: int | None = None


def replicas_of(stream: Stream) -> list[Replica]:
    return [reader for reader in stream.readers if isinstance(reader, Replica)]


def count_at(stream: Stream, offset: int, synced: bool) -> int:
    count = 0
    for replica in replicas_of(stream):
        if (replica.synced if synced else replica.acknowledged) >= offset:
            count += 1
    return count


@final
class Waits:
    def __init__(self, peers: Peers, streams: dict[bytes, Stream]) -> None:
        self.has_unplaced = False  # Some wait has no offset yet, since writes before it may come.
        self._by_ticket: dict[tuple[int, int], _Wait] = {}  # By worker and ticket.
        self._peers = peers
        self._streams = streams

    def add(self, worker: int, request: AwaitReplicas) -> None:
        self._by_ticket[worker, request.ticket] = _Wait(worker, request)

    def remove(self, worker: int, ticket: int) -> None:
        self._by_ticket.pop((worker, ticket), None)

    def remove_all_of(self, worker: int) -> None:
        for key in [key for key in self._by_ticket if key[0] == worker]:
            del self._by_ticket[key]

    def count_now(self, tenant: bytes, synced: bool) -> int:
        if self._peers.is_withholding(tenant, monotonic_ns()):
            return 0
        return sum(
            count_at(stream, stream.feed.writes_end, synced)
            for stream in self._streams_of(tenant)
            if stream.feed is not None
        )

    def review(self) -> bool:
        """Report the counts that have changed. False if some wait's writes are yet to be merged."""
        are_merged = True
        self.has_unplaced = False
        if not self._by_ticket:
            return True
        for wait in list(self._by_ticket.values()):
            request = wait.request
            streams = self._streams_of(request.tenant)
            is_placed, count = True, 0
            for stream in streams:
                feed = stream.feed
                assert feed is not None
                if stream not in wait.offsets:
                    if not stream.has_writes_before(request.stamp, request.tenant):
                        are_merged = are_merged and feed.merged_until >= request.stamp
                        is_placed = False
                        continue
                    wait.offsets[stream] = feed.writes_end
                count += count_at(stream, wait.offsets[stream], request.synced)
            if is_placed:
                self._report(wait, count, streams)
            else:
                self.has_unplaced = True
        return are_merged

    def _report(self, wait: _Wait, count: int, streams: list[Stream]) -> None:
        request = wait.request
        if count >= request.replicas:
            self.remove(wait.worker, request.ticket)
        elif wait.reported is None:
            for stream in streams:
                stream.ask_for_acks()
        if count != (wait.reported or 0) or count >= request.replicas:
            self._peers.send(wait.worker, ReplicasCounted(request.ticket, count))
        wait.reported = count

    def _streams_of(self, tenant: bytes) -> list[Stream]:
        streams = []
        for scope in [WHOLE_SERVER, tenant] if len(tenant) else [WHOLE_SERVER]:
            stream = self._streams.get(scope)
            if stream is not None and stream.feed is not None:
                streams.append(stream)
        return streams

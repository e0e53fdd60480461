"""WAIT and WAITAOF: counting the replicas that have every write made before some time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic_ns

from shardkv.engine.roles import WHOLE_SERVER
from shardkv.ipc.messages import AwaitReplicas, ReplicasCounted
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.replica import Replica
from shardkv_supervisor.replicator.stream import Stream


@dataclass(eq=False)
class _Wait:
    request: AwaitReplicas
    offsets: dict[Stream, int] = field(default_factory=dict)  # A replica counts once it is there.
    reported: int | None = None


def replicas_of(stream: Stream) -> list[Replica]:
    return [reader for reader in stream.readers if isinstance(reader, Replica)]


def count_at(stream: Stream, offset: int, synced: bool) -> int:
    replicas = replicas_of(stream)
    return sum((each.synced if synced else each.acknowledged) >= offset for each in replicas)


class Waits:
    def __init__(self, peers: Peers, find: Callable[[bytes], Stream | None]) -> None:
        self.by_ticket: dict[tuple[int, int], _Wait] = {}  # By worker and ticket.
        self._peers = peers
        self._find = find

    def add(self, worker: int, request: AwaitReplicas) -> None:
        self.by_ticket[worker, request.ticket] = _Wait(request)

    def remove(self, worker: int, ticket: int) -> None:
        self.by_ticket.pop((worker, ticket), None)

    def remove_all_of(self, worker: int) -> None:
        for key in [key for key in self.by_ticket if key[0] == worker]:
            del self.by_ticket[key]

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
        for (worker, ticket), wait in list(self.by_ticket.items()):
            request, streams = wait.request, self._streams_of(wait.request.tenant)
            for stream in streams:
                feed = stream.feed
                if stream in wait.offsets or feed is None:
                    continue
                if stream.has_writes_before(request.stamp, request.tenant):
                    wait.offsets[stream] = feed.writes_end
                are_merged &= feed.merged_until >= request.stamp
            if not all(stream in wait.offsets for stream in streams):
                continue
            count = sum(count_at(each, wait.offsets[each], request.synced) for each in streams)
            if count >= request.replicas:
                del self.by_ticket[worker, ticket]
            elif wait.reported is None:
                for stream in streams:
                    stream.ask_for_acks()
            if count != (wait.reported or 0) or count >= request.replicas:
                self._peers.send(worker, ReplicasCounted(ticket, count))
            wait.reported = count
        return are_merged

    def _streams_of(self, tenant: bytes) -> list[Stream]:
        streams = map(self._find, {WHOLE_SERVER, tenant})
        return [stream for stream in streams if stream is not None and stream.feed is not None]

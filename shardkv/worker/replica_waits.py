"""The clients that are blocked in WAIT or WAITAOF on a worker."""

from functools import partial
from time import monotonic_ns
from typing import Any, final

from shardkv.engine.blocking import Wait, unblock
from shardkv.engine.surroundings import Replicas
from shardkv.ipc.messages import (
    Answer,
    AwaitReplicas,
    CountReplicas,
    ReplicasCounted,
    StopAwaiting,
    SyncLogs,
)
from shardkv.net.replicator_link import ReplicatorLink
from shardkv.net.supervisor_link import SupervisorLink


@final
class _Waiting:
    def __init__(self, ticket: int, wait: Wait, wanted: int, synced: bool) -> None:
        self.ticket = ticket
        self.wait = wait
        self.wanted = wanted
        self.synced = synced  # It is a WAITAOF.
        # Each is None until it has been answered.
        self.local: int | None = None if synced else 0
        self.replicas: int | None = None


@final
class ReplicaWaits(Replicas):
    def __init__(self, replicator: ReplicatorLink, supervisor: SupervisorLink) -> None:
        self.unsent: list[_Waiting] = []
        self._replicator = replicator
        self._supervisor = supervisor
        self._waiting: dict[int, _Waiting] = {}
        self._last_ticket = 0

    def count(self, tenant: bytes, synced: bool) -> int:
        if self._replicator.link is None:
            return 0
        count: int = self._supervisor.ask(lambda ticket: CountReplicas(ticket, tenant, synced))
        return count

    def wait(self, wait: Any, replicas: int, synced: bool) -> None:
        self._last_ticket += 1
        waiting = _Waiting(self._last_ticket, wait, replicas, synced)
        self._waiting[waiting.ticket] = waiting
        waiting.wait.on_end = partial(self._forget, waiting)
        self.unsent.append(waiting)
        self._review(waiting)

    def send_requests(self) -> None:
        """Call it once the turn's writes are in the log and the feeds."""
        unsent = [each for each in self.unsent if each.ticket in self._waiting]
        self.unsent = []
        for waiting in unsent:
            db = waiting.wait.db.index
            if waiting.synced and db not in self._supervisor.shared.settings.unlogged_dbs():
                ticket = self._supervisor.expect(partial(self._take_sync, waiting))
                self._supervisor.link.send(SyncLogs(ticket))
            else:
                waiting.local = 0
            self._ask(waiting)

    def ask_again(self) -> None:
        """There is a new replicator."""
        for waiting in [each for each in self._waiting.values() if each not in self.unsent]:
            self._ask(waiting)

    def take_count(self, counted: ReplicasCounted) -> None:
        waiting = self._waiting.get(counted.ticket)
        if waiting is not None:
            waiting.replicas = counted.replicas
            self._review(waiting)

    def _ask(self, waiting: _Waiting) -> None:
        if self._replicator.link is None:
            waiting.replicas = 0
            self._review(waiting)
        else:
            tenant = waiting.wait.call.namespace.tenant
            fields = (monotonic_ns(), tenant, waiting.wanted, waiting.synced)
            self._replicator.send(AwaitReplicas(waiting.ticket, *fields))

    def _take_sync(self, waiting: _Waiting, answer: Answer) -> None:
        if waiting.ticket in self._waiting and answer.error:
            unblock(waiting.wait.call, answer.error)
        elif waiting.ticket in self._waiting:
            waiting.local = int(answer.value)
            self._review(waiting)

    def _review(self, waiting: _Waiting) -> None:
        """The counts so far are also the reply on a timeout."""
        local, replicas = waiting.local, waiting.replicas
        start = b"*2\r\n:%d\r\n" % (local or 0) if waiting.synced else b""
        waiting.wait.timeout_reply = start + b":%d\r\n" % (replicas or 0)
        if local is not None and replicas is not None and replicas >= waiting.wanted:
            unblock(waiting.wait.call, None)

    def _forget(self, waiting: _Waiting) -> None:
        del self._waiting[waiting.ticket]
        if waiting.replicas is None or waiting.replicas < waiting.wanted:
            self._replicator.send(StopAwaiting(waiting.ticket))

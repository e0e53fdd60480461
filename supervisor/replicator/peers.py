"""The replicator's links to the other processes, and what it knows of them."""

import secrets
from collections.abc import Callable
from itertools import zip_longest
from time import monotonic_ns
from typing import Any, Final, final

import trio

from shardkv.config.layout import UNUSED
from shardkv.config.settings import Settings
from shardkv.config.tenant import Tenant
from shardkv.engine.context import PROXY_NUMBER, REPLICATOR_NUMBER
from shardkv.engine.shared_state import PLACEMENT, TENANTS
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, Attach, Change, Writes
from shardkv.ipc.scoreboard import FED_AT, SUPERVISOR_FED_AT, Scoreboard
from shardkv.net.links import Links
from shardkv.net.poller import Poller
from shardkv.runtime.bootstrap import Startup
from shardkv_supervisor.children.conversation import Conversation
from shardkv_supervisor.replication.calls import Endpoint
from shardkv_supervisor.replicator.pace import Pace

# As a source of writes, it takes the one number that is free.
SUPERVISOR: Final = REPLICATOR_NUMBER

# Nanoseconds for which a process that is stuck in the middle of sending holds back the others.
_ORDER_PATIENCE: Final = 1_000_000_000


@final
class Peers:
    def __init__(self, startup: Startup, scoreboard: Scoreboard, nursery: trio.Nursery) -> None:
        self.shared = startup.shared
        self.placement = startup.start.placement
        self.tenants: dict[bytes, Tenant] = {}
        self.on_message: Callable[[int, Any], None] = lambda source, message: None
        self.on_attach: Callable[[int], None] = lambda source: None
        self.on_death: Callable[[int], None] = lambda source: None
        self._conversation = Conversation(startup.supervisor)
        self.supervisor = Endpoint(self._conversation, nursery)
        self._scoreboard = scoreboard
        self.poller = Poller()
        self.pace = Pace()
        self._links = Links(self.poller, startup.supervisor, self._take, self._lose)
        self._by_number: dict[int, Link] = {}
        self._numbers = {startup.supervisor: SUPERVISOR}
        self._received = {SUPERVISOR: self._fed_at(SUPERVISOR)}  # Each source's last stamp.
        self._missing_since: dict[int, int] = {}
        self.shared.listen(TENANTS, self._tenant_changed)
        self.shared.listen(PLACEMENT, self._placement_changed)
        nursery.start_soon(self._conversation.send_backlog)

    @property
    def settings(self) -> Settings:
        return self.shared.settings

    def dbs_of(self, scope: bytes) -> list[int]:
        if scope:
            return self.tenants[scope].dbs if scope in self.tenants else []
        return [db for db, worker in enumerate(self.placement) if worker != UNUSED]

    def workers_of(self, scope: bytes) -> set[int]:
        return {self.placement[db] for db in self.dbs_of(scope)}

    def keeps_off_disk(self, scope: bytes) -> bool:
        """Whether the scope has a db with `appendfsync off`."""
        unlogged = self.settings.unlogged_dbs().difference(self.settings.retired_dbs)
        return bool(unlogged) and not unlogged.isdisjoint(self.dbs_of(scope))

    def send(self, number: int, message: Any) -> None:
        if number in self._by_number:
            self._by_number[number].send(message)
            self._links.flush()

    def proxy_is_behind(self) -> bool:
        return PROXY_NUMBER in self._by_number and self._by_number[PROXY_NUMBER].has_unsent()

    def poll(self, timeout: float) -> bool:
        """Handle what has arrived on any link or socket. False if nothing has by then."""
        was_busy = self.poller.poll(timeout)
        self._links.flush()
        return was_busy

    def read(self) -> int:
        """Handle what has arrived. Returns the time before which no more writes are expected."""
        now = horizon = monotonic_ns()
        sent = {source: self._fed_at(source) for source in self._received}
        self.poll(0.0)
        for source, stamp in sent.items():
            received = self._received.get(source, stamp)
            if received >= stamp:
                self._missing_since.pop(source, None)
            elif now - self._missing_since.setdefault(source, now) < _ORDER_PATIENCE:
                horizon = min(horizon, received)
        return horizon

    def is_withholding(self, scope: bytes, stamp: int) -> bool:
        """Whether one of the scope's workers has yet to send writes that may be older than that.

        `read` stops waiting for a stalled worker, but WAIT and FAILOVER must not.
        """
        if not self._missing_since:
            return False
        late = {each for each in self._missing_since if self._received.get(each, stamp) < stamp}
        return bool(late) and not late.isdisjoint(self.workers_of(scope))

    def _fed_at(self, source: int) -> int:
        if source == SUPERVISOR:
            return self._scoreboard.get(SUPERVISOR_FED_AT)
        return self._scoreboard.stat(source, FED_AT)

    def _take(self, link: Link, message: Any) -> None:
        source = self._numbers[link]
        if type(message) is Writes:
            self._received[source] = message.stamp
            self._missing_since.pop(source, None)
            self.on_message(source, message)
        elif source != SUPERVISOR:
            self.on_message(source, message)
        elif isinstance(message, Answer):
            self._conversation.take_answer(message)
        elif isinstance(message, Change):
            self.shared.apply(message.topic, message.key, message.value)
        elif isinstance(message, Attach):
            self._attach(message.peer, Link(link.take_descriptor()))
        else:
            self.supervisor.handle(message)

    def _attach(self, number: int, link: Link) -> None:
        if number in self._by_number:
            self._links.retire(self._by_number[number])
        self._by_number[number] = link
        self._numbers[link] = number
        self._received[number] = self._fed_at(number)
        self._links.watch(link)
        self.on_attach(number)
        self._links.read(link)

    def _lose(self, link: Link) -> None:
        number = self._numbers.pop(link)
        del self._by_number[number], self._received[number]
        self.on_death(number)

    def _placement_changed(self, key: bytes | None) -> None:
        """Tenants may have been given dbs since that list was made."""
        placement = self.shared.topic(PLACEMENT)[b""][0]
        pairs = zip_longest(placement, self.placement, fillvalue=UNUSED)
        self.placement = [known if worker == UNUSED else worker for worker, known in pairs]

    def _tenant_changed(self, name: bytes | None) -> None:
        assert name is not None
        fields = self.shared.topic(TENANTS).get(name)
        if fields is None:
            self.tenants.pop(name, None)
            return
        tenant = self.tenants[name] = Tenant(*fields)
        self.placement += [UNUSED] * (max(tenant.dbs) + 1 - len(self.placement))
        for db, worker in zip(tenant.dbs, tenant.workers, strict=True):
            self.placement[db] = worker


def new_number() -> int:
    """For a feed or a session. It is not 0, and no earlier replicator has used it."""
    return secrets.randbits(60) + 1

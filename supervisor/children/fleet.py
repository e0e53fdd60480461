"""The proxy and the workers: starting them, linking them, and replacing those that die."""

import logging
import math
import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from shardkv.commands.admin.server import ShardStatus
from shardkv.config.layout import Layout
from shardkv.engine.context import PROXY_NUMBER, REPLICATOR_NUMBER
from shardkv.engine.registry import ALL_COMMANDS
from shardkv.engine.shared_state import FLEET, PLACEMENT, SharedState
from shardkv.engine.stats.sample import running_db
from shardkv.engine.surroundings import RUNNING_DB_BITS
from shardkv.ipc.messages import Attach, Change, LinkWorkers, Start
from shardkv.ipc.scoreboard import (
    RUNNING,
    STATE,
    STATE_NAMES,
    SUPERVISOR_VERSION,
    WORKER_COUNT,
    Scoreboard,
)
from shardkv.persistence.files import describe
from shardkv.protocol.errors import LOADING, ReplyError
from shardkv.runtime.bootstrap import EXIT_TO_RELOAD, process_name
from shardkv_supervisor.children.admission import Admission
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.system.listening_sockets import Listener

_log = logging.getLogger("shardkv")

_HEALTHY_LIFE = 2.0  # seconds of service, after which a death counts as the first
_BACK_OFF = (0, 0, 0, 0.05, 0.1, 0.2, 0.4, 0.8, 1, 1, 1, 1, 2, 2, 2, 5)  # the last is repeated
# A worker sends the replicator no more in a turn than their link holds, and never waits for room.
# The kernel cuts this size to net.core.wmem_max, and then doubles it.
_STREAM_BUFFER = 2 << 20


class Fleet:
    def __init__(
        self,
        shared: SharedState,
        listeners: list[Listener],
        lock: int,
        layout: Layout | None = None,
        least_workers: int = 0,
    ) -> None:
        self.shared = shared
        self.layout = layout or Layout.at_start(shared.settings, {})
        self.workers = range(max(self.layout.workers, least_workers))
        self.on_new_proxy: Callable[[Child], None] = lambda proxy: None
        # It is given the worker, and the db that was running or NO_DB.
        self.on_death: Callable[[int, int], None] = lambda worker, db: None
        self.children: dict[int, Child] = {}  # by process number, once they have answered Start
        self.scoreboard = Scoreboard(len(self.workers))
        self.admission = Admission()
        self.layout_lock = trio.StrictFIFOLock()  # Held from copying the layout to replacing it.
        self.switching = trio.StrictFIFOLock()  # Held by a move's switch, or to keep those away.
        self.has_frozen_dbs = False
        self._listeners = [(listener.socket.fileno(), listener.purpose) for listener in listeners]
        self._lock = lock
        self._restarts: Counter[int] = Counter()
        self._deaths_in_a_row: Counter[int] = Counter()
        self._serving_since: dict[int, float] = {}
        self._lives: dict[int, tuple[trio.CancelScope, trio.Event]] = {}  # Of each `keep`.
        self._version = 0

    @property
    def placement(self) -> list[int]:
        return self.layout.placement

    async def keep(
        self,
        number: int,
        on_message: Callable[[Child, Any], None],
        recover: Callable[[Child], Awaitable[None]],
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Keep one child running until `dismiss`. `recover` readies each worker's replacement."""
        life, ended = self._lives[number] = trio.CancelScope(), trio.Event()
        try:
            with life:
                await self._keep(number, on_message, recover, task_status)
        finally:
            ended.set()

    async def _keep(
        self,
        number: int,
        on_message: Callable[[Child, Any], None],
        recover: Callable[[Child], Awaitable[None]],
        task_status: trio.TaskStatus[None],
    ) -> None:
        has_started = False

        async def ready(child: Child) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                task_status.started()
            elif number != PROXY_NUMBER:
                await recover(child)

        while True:
            death = await self._run_once(number, on_message, ready)
            if self._has_lasted(number):
                del self._deaths_in_a_row[number]
            self._serving_since.pop(number, None)
            if death is None:
                _log.warning("%s starts again to be rid of a stuck script", process_name(number))
                continue
            if not has_started:
                raise FatalError(death)
            delay = _BACK_OFF[min(self._deaths_in_a_row[number], len(_BACK_OFF) - 1)]
            self._deaths_in_a_row[number] += 1
            _log.error("%s; starting another%s", death, f" in {delay} s" if delay else "")
            await trio.sleep(delay)
            self._restarts[number] += 1

    async def _run_once(
        self,
        number: int,
        on_message: Callable[[Child, Any], None],
        ready: Callable[[Child], Awaitable[None]],
    ) -> str | None:
        """Gives how it died, or None if it left on purpose."""
        listeners = [fd for fd, _ in self._listeners_of(number)]
        try:
            child = Child(number, self.scoreboard, [self._lock, *listeners])
        except OSError as error:
            return f"cannot start {process_name(number)}: {error.strerror}"
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child.converse, on_message)
            try:
                await self._enrol(child)
                await ready(child)
                self._serving_since[number] = trio.current_time()
            except (ReplyError, OSError) as error:
                if not child.dead.is_set():
                    _log.error("%s", describe(error))
                    child.process.kill()
        death = f"{child.name} (pid {child.process.pid}) died of {child.cause_of_death()}"
        death += self._what_was_running(number)
        if number >= 0:
            self.on_death(number, running_db(self.scoreboard.stat(number, RUNNING)))
        self._strike_off(number)
        return None if child.process.returncode == EXIT_TO_RELOAD else death

    def keeps_dying(self, number: int) -> bool:
        """Whether its replacement has died too, and none since has served for long."""
        return self._deaths_in_a_row[number] > 1 and not self._has_lasted(number)

    def _has_lasted(self, number: int) -> bool:
        return trio.current_time() - self._serving_since.get(number, math.inf) > _HEALTHY_LIFE

    def count_workers(self, count: int) -> None:
        """Only the children with lower numbers are workers."""
        self.workers = range(count)
        self.scoreboard.set(WORKER_COUNT, count)

    async def dismiss(self, number: int) -> None:
        """End a child that does not count as a worker."""
        if number in self._lives:
            life, ended = self._lives.pop(number)
            life.cancel()
            await ended.wait()
        for by_number in (self._restarts, self._deaths_in_a_row, self._serving_since):
            by_number.pop(number, None)
        self._strike_off(number)

    def ready_workers(self, numbers: list[int] | None = None) -> list[Child]:
        """All of them unless told which. Raises LOADING if one is not ready."""
        wanted = self.workers if numbers is None else numbers
        if not all(number in self.children and self.children[number].ready for number in wanted):
            raise ReplyError(LOADING)
        return [self.children[number] for number in wanted]

    def all_ready(self) -> bool:
        return all(n in self.children and self.children[n].ready for n in self.workers)

    def living_workers(self) -> list[Child]:
        return [self.children[number] for number in self.workers if number in self.children]

    def pass_on(self, message: LinkWorkers, descriptor: int) -> None:
        if descriptor >= 0 and message.worker in self.children:
            self.children[message.worker].send(message, descriptor)
        elif descriptor >= 0:
            os.close(descriptor)

    def share(self, topic: str, key: bytes | None, value: Any) -> None:
        self.shared.apply(topic, key, value)
        self._version += 1
        # First, since a client may learn of the change from one child and then go to another.
        self.scoreboard.set(SUPERVISOR_VERSION, self._version)
        for child in self.children.values():
            child.send(Change(self._version, topic, key, value))

    def share_placement(self, frozen: list[int] | None = None, attempt: int = 0) -> None:
        """A worker makes an empty db for each that is new to it, unless a move has brought one."""
        self.has_frozen_dbs = bool(frozen)
        self.share(PLACEMENT, b"", [[*self.placement], frozen or [], attempt])

    async def wait_for_switch(self) -> None:
        """Until no db is frozen."""
        while self.has_frozen_dbs:
            async with self.switching:
                pass

    def shards(self) -> list[ShardStatus]:
        hosts_dbs: list[list[int]] = [[] for _ in self.workers]
        for db in range(self.layout.databases):
            hosts_dbs[self.placement[db]].append(db)
        return [
            ShardStatus(
                number,
                self.pid(number),
                STATE_NAMES[self.scoreboard.stat(number, STATE)],
                hosts_dbs[number],
                self._restarts[number],
                self.scoreboard.stat(number, RUNNING),
            )
            for number in self.workers
        ]

    def pid(self, number: int) -> int:
        return self.children[number].process.pid if number in self.children else 0

    def _listeners_of(self, number: int) -> list[tuple[int, str]]:
        return self._listeners if number == PROXY_NUMBER else []

    async def _enrol(self, child: Child) -> None:
        settings, listeners = self.shared.settings.as_fields(), self._listeners_of(child.number)
        fields = (child.number, self.placement, settings, listeners)
        await child.request(Start, *fields).value()
        for topic, entries in self.shared.topics.items():
            for key, value in entries.items():
                child.send(Change(0, topic, key, value))
        # Workers have no links to each other, and every other pair of children has one.
        peers = [c for c in self.children.values() if min(c.number, child.number) < 0]
        pairs = [socket.socketpair() for _ in peers]  # first, since descriptors may have run out
        self.children[child.number] = child
        for peer, (one_end, other_end) in zip(peers, pairs, strict=True):
            if REPLICATOR_NUMBER in (child.number, peer.number):
                for end in (one_end, other_end):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _STREAM_BUFFER)
            child.send(Attach(0, peer.number), one_end.detach())
            peer.send(Attach(self._version, child.number), other_end.detach())
        if child.number == PROXY_NUMBER:
            self.on_new_proxy(child)
        self.share(FLEET, None, None)  # nobody runs another command before taking the new links

    def _what_was_running(self, number: int) -> str:
        running = 0 if number < 0 else int(self.scoreboard.stat(number, RUNNING))
        if not running:
            return ""
        command, db = divmod(running, 1 << RUNNING_DB_BITS)
        name = ALL_COMMANDS[command].name.decode().upper()
        place = f"db {db - 1}"
        for tenant in self.layout.tenants.values():
            if db - 1 in tenant.dbs:
                place = f"db {tenant.dbs.index(db - 1)} of tenant {tenant.name}"
        return f" while running {name} on {place}, or a fast command just after it"

    def _strike_off(self, number: int) -> None:
        self.children.pop(number, None)
        if number >= 0:
            self.scoreboard.clear(number)
        self.share(FLEET, None, None)

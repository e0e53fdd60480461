"""The replicator process: it reads the others' links, and serves the supervisor's calls."""

import gc
import math
import socket
from typing import Any

import trio

from shardkv.config.master_address import MasterAddress
from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.procedures import SAMPLE_STATS
from shardkv.engine.roles import WHOLE_SERVER
from shardkv.engine.shared_state import PLACEMENT, SETTINGS, TENANTS
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.net.loop_driver import OtherTasks
from shardkv.protocol.errors import ReplyError
from shardkv.runtime.bootstrap import bootstrap
from shardkv.runtime.malloc import TRIM_PERIOD, HeapTrimmer
from shardkv_supervisor.replication import calls
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.report import report_on, sample_of
from shardkv_supervisor.replicator.scopes import Scope
from shardkv_supervisor.replicator.turns import Turns
from shardkv_supervisor.replicator.waits import replicas_of

_TICK = 0.25
_STAY = 0.1  # Seconds for which a task that waits for a thread may go unnoticed.
_TRICKLE = 1 << 20  # With fewer bytes in a TRIM_PERIOD, the process counts as idle.


async def main(link: int, scoreboard: Scoreboard) -> None:
    startup = bootstrap(link)
    gc.set_threshold(2000, 10, 10)  # It stores no keys, and trio's objects do form cycles.
    async with trio.open_nursery() as nursery:
        replicator = Replicator(Peers(startup, scoreboard, nursery), nursery)
        nursery.start_soon(replicator.keep_time)
        nursery.start_soon(replicator.return_memory)
        await replicator.run()


class Replicator:
    def __init__(self, peers: Peers, nursery: trio.Nursery) -> None:
        self._peers = peers
        self._nursery = nursery
        self._scopes: dict[bytes, Scope] = {}
        self._turns = Turns(peers, self._on_lane_message)
        self._idling = trio.CancelScope()
        self._highest_db = len(peers.placement) - 1
        self._databases = peers.settings.databases
        peers.on_attach = self._reopen_lanes
        peers.on_death = self._on_death
        peers.shared.listen(TENANTS, self._tenant_changed)
        peers.shared.listen(PLACEMENT, self._placement_changed)
        peers.shared.listen(SETTINGS, self._settings_changed)
        self._serve_calls()

    async def run(self) -> None:
        """A pass of trio's scheduler costs many turns, so it is made only for a task."""
        turns, others = self._turns, OtherTasks()
        await others.start_watching()
        while True:
            turns.turn(0.0)
            stay = min(others.seconds_until_due(), _STAY)
            # While a task waits for a socket, only trio can wait for both that and the next turn.
            if not others.wait_for_sockets() and turns.take_turns(stay, others.woken):
                await trio.lowlevel.checkpoint()
                continue
            if turns.nap:
                await trio.sleep(turns.nap)
            patience = math.inf if turns.patience is None else turns.patience
            with trio.move_on_after(patience) as self._idling:
                await trio.lowlevel.wait_readable(self._peers.poller.fileno())

    async def keep_time(self) -> None:
        while True:
            await trio.sleep(_TICK)
            for scope in self._scopes.values():
                scope.stream.tick()
                scope.review_replicas()
                for replica in replicas_of(scope.stream):
                    replica.check_health()

    async def return_memory(self) -> None:
        """A large value or a lagging worker leaves hundreds of megabytes free in the heap."""
        trimmer, idle_seconds, last_end = HeapTrimmer(), 0.0, 0
        while True:
            await trio.sleep(TRIM_PERIOD)
            scopes = self._scopes.values()
            backlogs = [each.stream.history.backlog for each in scopes if each.stream.history]
            end = sum(backlog.end for backlog in backlogs)
            lag = sum(each.stream.offset - each.follower.offset for each in scopes if each.follower)
            is_busy, last_end = abs(end - last_end) + lag > _TRICKLE, end
            idle_seconds = 0.0 if is_busy else idle_seconds + TRIM_PERIOD
            await trimmer.trim(idle_seconds, sum(backlog.in_memory for backlog in backlogs))

    def _merge_now(self) -> None:
        self._turns.merge_now()
        if self._turns.patience is not None:
            self._idling.cancel()  # It has taken the messages that would have woken a turn.

    def _scope(self, name: bytes) -> Scope:
        if name and name not in self._peers.tenants:
            raise ReplyError(b"ERR The tenant has been deleted")
        if name not in self._scopes:
            self._scopes[name] = Scope(name, self._peers, self._nursery, self._merge_now)
            self._turns.streams[name] = self._scopes[name].stream
        return self._scopes[name]

    # Messages

    def _on_lane_message(self, source: int, message: Any) -> None:
        if message.scope in self._scopes and (follower := self._scopes[message.scope].follower):
            follower.handle(source, message)

    def _on_death(self, source: int) -> None:
        """A worker may have logged writes that it did not send, or lost some that it did."""
        self._turns.waits.remove_all_of(source)
        self._reopen_lanes(source)
        for name, scope in self._scopes.items():
            if source != PROXY_NUMBER and source in self._peers.workers_of(name):
                scope.stream.interrupt(f"worker {source} died")
                if scope.follower is not None:
                    scope.follower.worker_has_died = True

    def _reopen_lanes(self, worker: int) -> None:
        for scope in self._scopes.values():
            if scope.follower is not None and scope.follower.dispatcher is not None:
                scope.follower.dispatcher.lanes.reopen(worker)

    def _placement_changed(self, key: bytes | None) -> None:
        for scope in self._scopes.values():
            if scope.follower is not None and scope.follower.dispatcher is not None:
                scope.follower.dispatcher.route()
        self._review_highest_db()

    def _settings_changed(self, key: bytes | None) -> None:
        if self._databases != self._peers.settings.databases:
            self._databases = self._peers.settings.databases
            self._placement_changed(None)

    def _tenant_changed(self, name: bytes | None) -> None:
        if name in self._scopes and name not in self._peers.tenants:
            self._scopes.pop(name).close()
            del self._turns.streams[name]
        for each in {WHOLE_SERVER, name} & self._scopes.keys():
            follower = self._scopes[each or b""].follower
            if follower is not None and follower.dispatcher is not None:
                follower.dispatcher.route()
        self._review_highest_db()

    def _review_highest_db(self) -> None:
        stream = self._turns.streams.get(WHOLE_SERVER)
        if len(self._peers.placement) - 1 > self._highest_db and stream is not None:
            # A Redis with too few dbs would ignore the failed SELECT, and write the new dbs' keys
            # to another db. A full sync is safe, since it refuses a snapshot with such dbs.
            stream.foreign_floor = stream.offset
            for replica in replicas_of(stream):
                if not replica.request.is_shardkv:
                    replica.drop("there are new dbs, which it may lack")
        self._highest_db = len(self._peers.placement) - 1

    # The supervisor's calls, which are described in replication/calls.py

    def _serve_calls(self) -> None:
        supervisor = self._peers.supervisor
        scope = self._scope

        @supervisor.serves(calls.SERVE_REPLICA)
        async def serve_replica(name: bytes, key: int, request: list[Any]) -> None:
            if (fd := supervisor.take_file(key)) < 0:
                raise ReplyError(b"ERR The replicator has too many open files")
            with trio.socket.from_stdlib_socket(socket.socket(fileno=fd)) as peer:
                await scope(name).serve_replica(peer, calls.SyncRequest(*request))

        @supervisor.obeys(calls.FOLLOW)
        def follow(name: bytes, address: list[Any], is_explicit: bool) -> None:
            scope(name).follow(MasterAddress(*address), is_explicit, None)

        @supervisor.serves(calls.HAND_OVER)
        async def hand_over(address: list[Any]) -> str:
            sender, receiver = trio.open_memory_channel[str](1)
            scope(WHOLE_SERVER).follow(MasterAddress(*address), True, sender.send_nowait)
            return await receiver.receive()

        @supervisor.serves(calls.PROMOTE)
        async def promote(name: bytes) -> None:
            await scope(name).promote()

        @supervisor.obeys(calls.RESET_COUNTS)
        def reset_counts() -> None:
            for each in self._scopes.values():
                each.stream.syncs.clear()

        @supervisor.obeys(calls.RECONNECT)
        def reconnect(name: bytes) -> None:
            if (follower := scope(name).follower) is not None and not follower.is_halted:
                follower.reconnect()

        @supervisor.obeys(calls.PAUSE_APPLYING)
        def pause_applying(name: bytes, is_paused: bool) -> None:
            scope(name).pause_applying(is_paused)

        @supervisor.serves(calls.APPLIED_POSITION)
        async def applied_position(name: bytes) -> tuple[int, int]:
            return await scope(name).applied_position()

        @supervisor.serves(calls.SETTLE)
        async def settle(name: bytes) -> None:
            follower = scope(name).follower
            if follower is not None and follower.dispatcher is not None:
                await follower.dispatcher.settle()

        @supervisor.serves(calls.FREEZE)
        async def freeze(name: bytes) -> None:
            await scope(name).freeze()

        @supervisor.serves(calls.CATCH_UP)
        async def catch_up(name: bytes, address: str | None, everyone: bool) -> str:
            return await scope(name).catch_up(address, everyone)

        @supervisor.obeys(calls.THAW)
        def thaw(name: bytes) -> None:
            scope(name).thaw()

        @supervisor.serves(calls.STOP_FOLLOWING)
        async def stop_following(name: bytes) -> bool:
            return await scope(name).stop_following()

        @supervisor.serves(calls.RECORD)
        async def record(name: bytes) -> list[Any] | None:
            self._merge_now()
            found = scope(name).record()
            return None if found is None else list(found)

        @supervisor.serves(calls.RESUME)
        async def resume(name: bytes, record: list[Any], as_master: bool) -> None:
            scope(name).resume(calls.Record(*record))
            if as_master:
                scope(name).stream.continue_as_master()

        @supervisor.serves(calls.REPORT)
        async def report(name: bytes) -> dict[str, Any] | None:
            self._merge_now()
            return report_on(self._scopes[name]) if name in self._scopes else None

        @supervisor.serves(SAMPLE_STATS)
        async def sample_stats(tenant: int, by_tenant: bool) -> dict[str, Any]:
            return sample_of(self._scopes, self._peers, tenant)

        @supervisor.serves(calls.COUNT)
        async def count(tenant: bytes, synced: bool) -> int:
            self._merge_now()
            return self._turns.waits.count_now(tenant, synced)

"""Replication as the service and its commands use it."""

import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import trio

from shardkv.commands.admin.replication_report import LinkReport, ReplicationReport
from shardkv.commands.admin.server import Server
from shardkv.config.settings import Settings
from shardkv.engine.roles import WHOLE_SERVER, followed_scope
from shardkv.protocol.errors import DIED, ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.scheduler import Saves
from shardkv_supervisor.replication import calls
from shardkv_supervisor.replication.definitions import Definitions, RefusalError
from shardkv_supervisor.replication.failover import NO_FAILOVER, Failover
from shardkv_supervisor.replication.fitness import fault_of, keep_judging
from shardkv_supervisor.replication.process import ReplicatorProcess
from shardkv_supervisor.replication.restart_record import take_records, write_records
from shardkv_supervisor.replication.roles import Roles
from shardkv_supervisor.replication.snapshot_loading import SnapshotLoading
from shardkv_supervisor.replication.snapshot_taking import SnapshotTaking, dbs_in
from shardkv_supervisor.tenants import Tenants

_log = logging.getLogger("shardkv")

_REPORT_PATIENCE = 0.5
_STOP_PATIENCE = 3.0  # Seconds for a worker or the replicator to come to a stand.


class Replication:
    def __init__(
        self,
        server: Server,
        fleet: Fleet,
        holds: Holds,
        directory: DataDirectory,
        saves: Saves,
        tenants: Tenants,
        loaded: trio.Event,
        nursery: trio.Nursery,
        share_settings: Callable[[Settings], None],
    ) -> None:
        self._server = server
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._nursery = nursery
        self._share_settings = share_settings
        self._process = process = ReplicatorProcess(fleet, nursery)
        self._roles = Roles(fleet, process, loaded, nursery)
        self.definitions = Definitions(server, tenants, process)
        self._taking = SnapshotTaking(fleet, holds, saves, process)
        self._loading = SnapshotLoading(server, fleet, holds, directory, saves, self.definitions)
        self._failover = Failover(fleet, holds, self._roles, self._set_replicaof)
        self._reports: dict[bytes, ReplicationReport] = {}
        self._stopped: set[bytes] = set()  # The scopes whose streams have come to a stand.
        self._stop_wait: trio.CancelScope | None = None
        self._roles.on_change = self._loading.abort
        process.on_first_use = partial(keep_judging, fleet, partial(self.report, WHOLE_SERVER))
        process.on_start = self._serve_calls
        process.on_death = self._replicator_died

    # Commands

    @property
    def failover_state(self) -> str:
        return self._failover.state

    async def replicate_from(self, master: str, wait: bool) -> None:
        if self._failover.state != NO_FAILOVER:
            raise ReplyError(b"ERR REPLICAOF not allowed while failing over.")
        self._set_replicaof(master)
        await self.insist(WHOLE_SERVER, wait)

    async def insist(self, scope: bytes, wait: bool) -> None:
        if self._roles.master_of(scope) is not None:
            self._roles.insist(scope)
        elif wait:
            await self._roles.settle(scope)

    async def serve_replica(self, scope: bytes, fd: int, request: list[Any]) -> None:
        endpoint = await self._process.endpoint()
        is_refused = False
        try:
            await endpoint.call(calls.SERVE_REPLICA, scope, endpoint.send_file(fd), request)
        except ReplyError as error:
            is_refused = error.text != DIED
            if is_refused:
                raise
        except OSError as error:
            is_refused = True
            raise ReplyError(b"ERR " + os.fsencode(str(error.strerror))) from None
        finally:
            if not is_refused:  # The replica would take an error reply for a part of the stream.
                peer = socket.socket(fileno=fd)
                with contextlib.suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)
                peer.detach()

    @contextlib.asynccontextmanager
    async def applying_paused(self, dbs: list[int]) -> AsyncIterator[None]:
        """For a move: the workers have applied all that they were given for these dbs' masters."""
        tenants = self._fleet.layout.tenants.values()
        names = [each.name.encode() for each in tenants if not set(dbs).isdisjoint(each.dbs)]
        followed = {followed_scope(self._fleet.shared, name) for name in [WHOLE_SERVER, *names]}
        endpoint = self._process.running
        with contextlib.ExitStack() as resumptions:
            for scope in followed:
                if scope is not None and endpoint is not None:
                    endpoint.tell(calls.PAUSE_APPLYING, scope, True)
                    resumptions.callback(endpoint.tell, calls.PAUSE_APPLYING, scope, False)
                    await endpoint.call(calls.SETTLE, scope)
            yield

    def reset_counts(self) -> None:
        if self._process.running is not None:
            self._process.running.tell(calls.RESET_COUNTS)

    def drop_master_link(self, scope: bytes) -> None:
        if self._process.running is not None:
            self._process.running.tell(calls.RECONNECT, scope)

    def fail_over(self, target: str | None, force: bool, seconds: float) -> None:
        if self._process.running is None:
            raise ReplyError(b"ERR FAILOVER requires connected replicas.")
        self._failover.begin()
        self._nursery.start_soon(self._failover.run, self._process.running, target, force, seconds)

    async def abort_failover(self, wait: bool) -> None:
        self._failover.abort()
        if wait:
            await self._failover.ended.wait()

    async def report(self, scope: bytes) -> ReplicationReport:
        """If the replicator does not answer in time, this is its last report."""
        endpoint, is_old = self._process.running, True
        with trio.move_on_after(_REPORT_PATIENCE), contextlib.suppress(ReplyError):
            fields = None if endpoint is None else await endpoint.call(calls.REPORT, scope)
            is_old = False
            self._reports.pop(scope, None)
            if fields is not None:
                fields["link"] = fields["link"] and LinkReport(**fields["link"])
                self._reports[scope] = ReplicationReport(**fields)
        report, master = self._reports.get(scope, ReplicationReport()), self._roles.master_of(scope)
        if not self._roles.of(scope).follows:
            return replace(report, link=None, is_behind=report.is_behind or is_old)
        link = report.link or LinkReport()
        if master is not None and (master.host, master.port) != (link.host, link.port):
            link = replace(link, host=master.host, port=master.port, state="connect")
        are_sound = self._fleet.all_ready() and not fault_of(self._fleet)
        return replace(report, link=replace(link, workers_are_sound=are_sound))

    async def reports(self) -> dict[bytes, ReplicationReport]:
        reports = dict.fromkeys([WHOLE_SERVER, *self._roles.scopes()], ReplicationReport())

        async def fetch(scope: bytes) -> None:
            reports[scope] = await self.report(scope)

        async with trio.open_nursery() as nursery:
            for scope in reports:
                nursery.start_soon(fetch, scope)
        return reports

    async def count(self, tenant: bytes, synced: bool) -> int:
        endpoint = self._process.running
        with trio.move_on_after(_REPORT_PATIENCE), contextlib.suppress(ReplyError):
            return 0 if endpoint is None else await endpoint.call(calls.COUNT, tenant, synced)
        return 0

    # Starting and stopping

    async def resume(self) -> None:
        """Call it before the load, so that no write can precede a feed."""
        layout, manifest = self._fleet.layout, self._directory.manifest
        records = take_records(self._directory)
        if (layout.placement, layout.stored_tenants()) != (manifest.placement, manifest.tenants):
            return
        unlogged = self._fleet.shared.settings.unlogged_dbs()
        for scope, record in records.items():
            with contextlib.suppress(ReplyError):
                if unlogged.isdisjoint(dbs_in(layout, scope)):
                    endpoint = await self._process.endpoint()
                    as_master = not self._roles.of(scope).follows
                    await endpoint.call(calls.RESUME, scope, list(record), as_master)

    async def wind_down(self, waits_for_replicas: bool) -> None:
        """Writes have been paused for a stop. Raises ReplyError if that is aborted meanwhile."""
        endpoint = self._process.running
        self._failover.abort()
        if endpoint is None:
            return
        seconds = self._fleet.shared.settings.shutdown_timeout if waits_for_replicas else 0
        for scope in self._roles.scopes():
            self._loading.abort(scope)
            with trio.move_on_after(_STOP_PATIENCE), contextlib.suppress(ReplyError):
                if self._roles.of(scope).follows and await endpoint.call(
                    calls.STOP_FOLLOWING, scope
                ):
                    self._stopped.add(scope)
        masters = [scope for scope in self._roles.scopes() if self._roles.of(scope).feed]
        with trio.move_on_after(_STOP_PATIENCE if masters else 0), contextlib.suppress(ReplyError):
            async with self._holds.stopped():
                self._stopped.update(masters)  # No worker is in the middle of a write after this.
        for scope in masters:
            with trio.move_on_after(_STOP_PATIENCE), contextlib.suppress(ReplyError):
                await endpoint.call(calls.FREEZE, scope)
        with trio.CancelScope() as self._stop_wait:
            with trio.move_on_after(seconds) as waiting:
                # A GETACK that nobody waits for may not arrive, which would cost a full sync.
                for scope in masters if seconds else []:
                    with contextlib.suppress(ReplyError):
                        await endpoint.call(calls.CATCH_UP, scope, None, True)
            if waiting.cancelled_caught:
                _log.warning("stopping although a replica has not caught up in shutdown-timeout")
        was_aborted, self._stop_wait = self._stop_wait.cancelled_caught, None
        if was_aborted:
            raise ReplyError(b"the shutdown was aborted")

    def abort_stop(self) -> bool:
        """False unless a stop is waiting for replicas."""
        if self._stop_wait is not None:
            self._stop_wait.cancel()
        return self._stop_wait is not None

    def go_on(self) -> None:
        """The stop has failed."""
        self._stopped.clear()
        for scope in self._roles.scopes():
            if self._process.running is not None:
                self._process.running.tell(calls.THAW, scope)
            self.drop_master_link(scope)

    async def record_stop(self) -> None:
        """Call it only if the files have every write."""
        endpoint, records = self._process.running, {}
        for scope in self._stopped.copy():
            with trio.move_on_after(_STOP_PATIENCE), contextlib.suppress(ReplyError):
                if endpoint and (fields := await endpoint.call(calls.RECORD, scope)):
                    records[scope] = calls.Record(*fields)
        write_records(self._directory, records)

    # Internals

    def _set_replicaof(self, master: str) -> None:
        if master != self._fleet.shared.settings.replicaof:
            self._share_settings(replace(self._fleet.shared.settings, replicaof=master))

    def _replicator_died(self) -> None:
        self._reports.clear()
        self._roles.replicator_died()

    def _serve_calls(self, endpoint: calls.Endpoint) -> None:
        endpoint.obeys(calls.SET_ROLE)(self._roles.change)
        endpoint.serves(calls.SYNC_LOGS)(self._server.sync_logs)
        endpoint.serves(calls.TAKE_SNAPSHOT)(partial(self._take_snapshot, endpoint))
        endpoint.serves(calls.LOAD_SNAPSHOT)(partial(self._load_snapshot, endpoint))
        endpoint.serves(calls.APPLY_CHANGE)(self._apply_change)

    async def _take_snapshot(self, endpoint: calls.Endpoint, scope: bytes, feed: int) -> list[Any]:
        return list(await self._taking.take(endpoint, scope, feed))

    async def _load_snapshot(
        self, endpoint: calls.Endpoint, scope: bytes, key: int, is_foreign: bool, is_unrelated: bool
    ) -> tuple[str, int]:
        if (fd := endpoint.take_file(key)) < 0:
            raise ReplyError(b"the supervisor has too many open files")
        try:
            self._require_master(scope)
            return "", await self._loading.load(scope, fd, is_foreign, is_unrelated)
        except RefusalError as refusal:
            return str(refusal), 0
        finally:
            os.close(fd)

    async def _apply_change(self, scope: bytes, words: list[bytes]) -> str:
        if not self._roles.of(scope).follows:
            return "is no longer followed"
        try:
            with trio.CancelScope(shield=True):  # Half of a change to a tenant must not be left.
                await self.definitions.apply(scope, words)
        except RefusalError as refusal:
            return str(refusal)
        return ""

    def _require_master(self, scope: bytes) -> None:
        if self._roles.master_of(scope) is None:
            raise ReplyError(b"it is no longer wanted")

"""The running server, from the children's start to the final save."""

import contextlib
import gc
import logging
import os
import signal
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import trio

from shardkv.commands.admin.acl import initial_users, settings_changed
from shardkv.commands.admin.server import Result, ShardStatus
from shardkv.commands.admin.stats_collector import collector_of
from shardkv.config.live import config_failure
from shardkv.config.rewrite import rewrite_config
from shardkv.config.settings import Settings
from shardkv.config.tenant import HOST, Tenant
from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.procedures import Args, Procedure
from shardkv.engine.registry import commands_by_word
from shardkv.engine.scripts.libraries import RELOAD_TIME_LIMIT, Declaration, library_codes
from shardkv.engine.shared_state import CONDITIONS, FUNCTIONS, SETTINGS, USERS, SharedState, scoped
from shardkv.ipc import messages as m
from shardkv.ipc.scoreboard import MEMORY, PLAIN_SIZE, SAVED_KEYS
from shardkv.net.tls_context import server_context, tls_directives
from shardkv.persistence.files import as_file_error, describe
from shardkv.protocol.errors import BUSY_SCRIPT, DIED, TENANT_DELETED, ReplyError
from shardkv.runtime.log_setup import set_log_level
from shardkv.scripting.sandbox import LOAD_TIME_LIMIT
from shardkv_supervisor.children.broadcasts import Broadcasts
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.children.library_trial import try_libraries
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.moves import Moves
from shardkv_supervisor.persistence.backup_socket import Transfers
from shardkv_supervisor.persistence.backups import Backups
from shardkv_supervisor.persistence.commits import Commits
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.emergency_save import save_survivors
from shardkv_supervisor.persistence.growth import Growth
from shardkv_supervisor.persistence.load_errors import own_file_refused
from shardkv_supervisor.persistence.log_state import LogMode
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.purges import list_as_purged
from shardkv_supervisor.persistence.recovery import Recovery
from shardkv_supervisor.persistence.save_rules import Job
from shardkv_supervisor.persistence.scheduler import Saves
from shardkv_supervisor.persistence.stored_layout import layout_at_start, shards_to_keep
from shardkv_supervisor.placing.controller import PlacementController
from shardkv_supervisor.placing.placer import Placer, placement_directive
from shardkv_supervisor.replication.control import Replication
from shardkv_supervisor.server_commands import (
    answering_failure,
    run_server_command,
    run_socket_command,
)
from shardkv_supervisor.swaps import Swaps
from shardkv_supervisor.system.listening_sockets import METRICS, Listener
from shardkv_supervisor.system.systemd import Notifier
from shardkv_supervisor.tenants import Tenants

_log = logging.getLogger("shardkv")

_PEAK_SAMPLING = 0.5  # seconds
_STOP_PATIENCE = 5.0  # seconds; docker kills a container ten seconds after asking it to stop


class Service:
    """It is the `Server` that commands of server scope are given."""

    persistence: Saves
    replication: Replication
    moves: Moves
    _nursery: trio.Nursery
    _transfers: Transfers
    _growth: Growth
    _placer: Placer
    _swaps: Swaps
    _controller: PlacementController

    def __init__(
        self,
        settings: Settings,
        directory: DataDirectory,
        listeners: list[Listener],
        notifier: Notifier,
    ) -> None:
        layout = layout_at_start(settings, directory)
        # The lines have done their work, and would slow every change to the shared settings.
        tenant_lines, settings = settings.tenant, replace(layout.applied_to(settings), tenant={})
        self.shared = SharedState(settings)
        self.started = time.time()
        self.under_systemd = notifier.is_heard
        self._functions_locks: defaultdict[int, trio.Lock] = defaultdict(trio.Lock)
        self._directory = directory
        self._notifier = notifier
        self._commands = commands_by_word(settings.rename_command)
        self._metrics_listeners = [each for each in listeners if each.purpose == METRICS]
        for_clients = [each for each in listeners if each.purpose != METRICS]
        shards = shards_to_keep(layout, directory.manifest)
        self._fleet = Fleet(self.shared, for_clients, directory.lock, layout, shards)
        self._broadcasts = Broadcasts(self._fleet)
        self.tenants = Tenants(
            self,
            self._fleet,
            directory,
            tenant_lines,
            self._follow_layout,
            self._wait_until_logged,
            lambda: self.persistence,
            lambda change: self._growth.add_worker(change),
            lambda: self._placer,
        )
        self._holds = Holds(self._fleet, Commits(self._fleet, directory, self._reload_soon))
        self._recovery = Recovery(self._fleet, self._holds, directory)
        self._growth = Growth(
            *(self._fleet, self._holds, directory, self._recovery),
            *(lambda: self.persistence, lambda number: self._nursery.start(self._keep, number)),
        )
        self._switching_log = trio.Lock()
        self._stopping = trio.Lock()
        self.share(SETTINGS, b"", settings.as_fields())
        self.share(CONDITIONS, b"loading", True)
        for name, user in initial_users(settings, layout.tenants).items():
            self.share(USERS, name, user)

    def run(self, on_ready: Callable[[], None] | None) -> None:
        gc.freeze()  # or a collection would copy the pages that the children share
        gc.enable()
        try:
            self.tenants.start()
            trio.run(self._supervise, on_ready)
        finally:
            self.tenants.ports.close_all()

    async def _supervise(self, on_ready: Callable[[], None] | None) -> None:
        try:
            async with trio.open_nursery() as self._nursery:
                self.persistence = Saves(
                    self._fleet, self._holds, self._directory, self._recovery, self._nursery
                )
                backups = Backups(self._fleet, self._holds, self._directory, self.persistence)
                self._transfers = Transfers(self.shared, backups)
                self.replication = Replication(
                    self,
                    *(self._fleet, self._holds, self._directory, self.persistence, self.tenants),
                    *(self._recovery.finished, self._nursery, self._share_settings),
                )
                self.moves = Moves(
                    *(self._fleet, self._holds, self._directory, self.persistence),
                    *(self.tenants, self.replication),
                )
                self._placer = Placer(
                    self, self._fleet, self._directory, self.tenants, self.moves, self._growth
                )
                self._swaps = Swaps(
                    self._fleet, self._holds, self._directory, self.persistence, self._placer
                )
                self._controller = PlacementController(self, self._fleet, self._placer)
                await self._nursery.start(self._obey_signals)
                self._nursery.start_soon(self._watch_memory)
                self._nursery.start_soon(self._serve_metrics)
                self._nursery.start_soon(self._notifier.keep_reporting, self, self._progress)
                await self._start()
                self._nursery.start_soon(backups.history.retention.watch)
                if on_ready is not None:
                    on_ready()
                self._nursery.start_soon(self._controller.run, self._nursery)
                await self.persistence.watch()
        except* FatalError as failures:
            raise _first_of(failures) from None

    # Server

    def share(self, topic: str, key: bytes | None, value: Any) -> None:
        self._fleet.share(topic, key, value)

    def share_libraries(self, tenant: Tenant | None, changes: dict[bytes, Any] | None) -> None:
        self.share(scoped(FUNCTIONS, HOST if tenant is None else tenant.id), None, changes)
        self.replication.definitions.feed_libraries(tenant)

    async def broadcast(
        self,
        procedure: Procedure[Result, *Args],
        *args: *Args,
        patience: float = 0.05,
        on_answer: Callable[[int, Result], None] | None = None,
        among: set[int] | None = None,
    ) -> dict[int, Result]:
        answers = await self._broadcasts.run(procedure.name, args, patience, on_answer, among)
        return {number: procedure.result_from(value) for number, value in answers.items()}

    async def configure(self, change: Callable[[Settings], Settings], nested: bool) -> None:
        directive = placement_directive(self.shared.settings, change(self.shared.settings))
        if directive and nested:  # Its worker waits for the answer, and so could move nothing.
            raise config_failure(directive, "it cannot be changed in a transaction")
        apply = partial(self._apply_settings, nested=nested)
        await (self._placer.configure(change, apply) if directive else apply(change))

    async def _apply_settings(self, change: Callable[[Settings], Settings], nested: bool) -> None:
        wanted = change(self.shared.settings)
        if (wanted.appendonly or wanted.save) and not self._directory.is_attached:
            await self._recovery.finished.wait()
            try:
                await self._directory.attach()
            except OSError as error:
                raise _config_failure(error) from None
        if self.shared.settings.unlogged_dbs() - wanted.unlogged_dbs():
            still_purged = set(self._directory.manifest.purged) & wanted.unlogged_dbs()
            try:
                await list_as_purged(self._directory, still_purged)
            except OSError as error:
                raise _config_failure(error) from None
        # Another client may have changed the settings during those waits.
        old = self.shared.settings
        settings = change(old)
        if settings.tls_port and tls_directives(settings) != tls_directives(old):
            server_context(settings)  # or else refuse the change
        self._share_settings(settings)
        if settings.appendonly != old.appendonly:
            if nested or not self._recovery.finished.is_set():
                self._nursery.start_soon(self._follow_appendonly)
            else:
                await self._follow_appendonly()
        if not nested:
            await self._wait_until_logged(old.unlogged_dbs() - settings.unlogged_dbs())

    async def rewrite_config(self, settings: Settings) -> None:
        await trio.to_thread.run_sync(rewrite_config, settings)

    def functions_lock(self, tenant: int) -> contextlib.AbstractAsyncContextManager[None]:
        return self._functions_locks[tenant]

    async def store_functions(self, libraries: dict[bytes, bytes], tenant: Tenant | None) -> None:
        name, tenant_id = ("", HOST) if tenant is None else (tenant.name, tenant.id)
        if libraries == self._directory.manifest.libraries(name):
            return  # many clients load their library again at every start
        live = library_codes(self.shared, tenant_id)

        def change(old: Manifest) -> Manifest:
            if name and name not in old.tenants:
                raise ReplyError(TENANT_DELETED)
            self.tenants.with_id(tenant_id)  # Another may have taken the name since.
            return old.with_functions(libraries, name)

        try:
            await self._directory.commit(change)
        except OSError as error:
            if self._directory.manifest.libraries(name) != live:  # only the last sync failed
                with contextlib.suppress(OSError):
                    await self._directory.commit(lambda old: old.with_functions(live, name))
            raise ReplyError(b"MISCONF " + os.fsencode(describe(error))) from None

    async def try_libraries(
        self, codes: list[bytes], tenant: Tenant | None, is_new: bool = True
    ) -> list[list[Declaration]]:
        if is_new:
            return await try_libraries(codes, LOAD_TIME_LIMIT, tenant)
        return await try_libraries(codes, RELOAD_TIME_LIMIT, None)

    async def sync_logs(self) -> bool:
        if not self._holds.commits.log.is_authoritative or self.persistence.log_is_failing():
            return False
        try:
            await self._directory.sync_logs()
        except OSError as error:
            raise ReplyError(b"MISCONF " + os.fsencode(describe(error))) from None
        return True

    async def shut_down(self, options: set[str]) -> None:
        if "nosave" not in options and any(shard.state == "busy" for shard in self.shards()):
            _log.error("cannot shut down while a script runs; use SCRIPT KILL or SHUTDOWN NOSAVE")
            raise ReplyError(BUSY_SCRIPT)
        await self._stop(options)

    async def _stop(self, options: set[str]) -> None:
        if self._recovery.finished.is_set():
            await self._finish_writing(options)
        self._notifier.stopping()  # no sooner, or systemd would kill a server that stays up
        _log.info("shardkv has stopped")
        self._nursery.cancel_scope.cancel()
        await trio.sleep_forever()

    def proxy_pid(self) -> int:
        return self._fleet.pid(PROXY_NUMBER)

    def shards(self) -> list[ShardStatus]:
        return self._fleet.shards()

    # Internals

    def _share_settings(self, settings: Settings) -> None:
        old = self.shared.settings
        self.share(SETTINGS, b"", settings.as_fields())
        set_log_level(settings)
        settings_changed(self, old, settings)
        turned_off = settings.unlogged_dbs() - old.unlogged_dbs()
        if turned_off.difference(self._directory.manifest.purged) and self._directory.is_attached:
            self.persistence.purge_files()

    def _follow_layout(self) -> None:
        settings = self._fleet.layout.applied_to(self.shared.settings)
        if settings != self.shared.settings:
            self._share_settings(settings)

    async def _start(self) -> None:
        try:
            async with trio.open_nursery() as starting:
                for number in (PROXY_NUMBER, *self._fleet.workers):
                    starting.start_soon(self._nursery.start, self._keep, number)
            await self.replication.resume()
            dbs_in_files = await self._recovery.load_all(self.tenants.load_functions)
            purged = set(self._directory.manifest.purged) - dbs_in_files
            if self.shared.settings.unlogged_dbs() - purged and self._directory.is_attached:
                self.persistence.purge_files()
        except* (ReplyError, OSError) as failures:
            raise _refusal_to_start(_first_of(failures), self._directory) from None

    async def _keep(self, number: int, task_status: trio.TaskStatus[None]) -> None:
        await self._fleet.keep(number, self._on_message, self._reload, task_status)

    def _on_message(self, child: Child, message: Any) -> None:
        def in_task(serve: Callable[..., Awaitable[None]], *arguments: Any) -> None:
            async def run() -> None:
                with answering_failure(child, message):
                    await serve(*arguments)

            self._nursery.start_soon(run)

        with answering_failure(child, message):
            match message:
                case m.ServerCommand():
                    admission = self._fleet.admission
                    in_task(run_server_command, self, self._commands, admission, child, message)
                case m.SocketCommand():
                    arguments = (self._transfers, child, message, child.take_descriptor())
                    in_task(run_socket_command, self, self._commands, *arguments)
                case m.Share():
                    self.share(message.topic, message.key, message.value)
                    child.send(m.Answer(message.ticket))
                case m.ShareScript():
                    self.tenants.scripts_of(message.tenant).add(message.sha, message.text)
                    self.share(scoped(message.topic, message.tenant), message.sha, message.listing)
                    child.send(m.Answer(message.ticket))
                case m.FetchScript():
                    text = self.tenants.scripts_of(message.tenant).get(message.sha)
                    child.send(m.Answer(message.ticket, text))
                case m.WantHold():
                    in_task(self._holds.run_for, child, message)
                case m.ExtendHold():
                    in_task(self._holds.extend, child, message)
                case m.WantSwap():
                    in_task(self._swaps.run_for, child, message)
                case m.LinkWorkers():
                    self._fleet.pass_on(message, child.take_descriptor())
                case m.Forward():
                    self._holds.forward(child, message)
                case m.SyncLogs():
                    in_task(_answer, child, message.ticket, self.sync_logs)
                case m.CountReplicas():
                    count = partial(self.replication.count, message.tenant, message.synced)
                    in_task(_answer, child, message.ticket, count)
                case m.Stalled():
                    self._controller.note_stalls(child.number, message)
                case m.Unloaded():
                    self._reload_soon(child)
                case m.SyncFailed():
                    self.persistence.distrust_log(child.number, message.refusal)
                case m.FlushedAll():
                    in_task(self._after_flush, child, message)

    async def _after_flush(self, child: Child, message: m.FlushedAll) -> None:
        layout, tenant = self._fleet.layout, self.tenants.with_id(message.tenant)
        if tenant is None:
            adopted = {db for each in layout.tenants.values() for db in each.dbs}
            dbs = [db for db in range(layout.databases) if db not in adopted]
        else:
            dbs = tenant.dbs
        await self.persistence.after_flush(dbs, is_host=tenant is None)
        child.send(m.Answer(message.ticket))

    async def _reload(self, child: Child) -> None:
        await self._recovery.finished.wait()
        if child.number not in self._fleet.workers:
            await (
                self._growth.wait_until_idle()
            )  # It replaces one that died while being added or retired.
        if child.ready:
            return  # it came in time to load with the others
        await self._fleet.wait_for_switch()
        await self.persistence.before_reload(child.number)
        await self._recovery.load_again(child)

    def _reload_soon(self, child: Child) -> None:
        async def reload() -> None:
            try:
                await self._reload(child)
            except ReplyError:
                child.process.kill()  # its replacement will say why, if it fails too

        child.ready = False
        self._nursery.start_soon(reload)

    async def _serve_metrics(self) -> None:
        if self._metrics_listeners:
            # Imported late: prometheus-client costs time and memory that most servers can spare.
            from shardkv_supervisor.metrics.http import MetricsPort

            await MetricsPort(self).serve(self._metrics_listeners)

    async def _watch_memory(self) -> None:
        while True:
            stats = self._fleet.scoreboard.stats
            collector_of(self).note_memory(sum(stats(MEMORY)), sum(stats(PLAIN_SIZE)))
            await trio.sleep(_PEAK_SAMPLING)

    async def _wait_until_logged(self, dbs: frozenset[int]) -> None:
        """A worker writes the dbs that join its log before it pauses."""
        for number in {self._fleet.placement[db] for db in dbs}:
            with contextlib.suppress(ReplyError):  # it is down or busy, and does so later
                async with self._holds.stopped([number]):
                    pass

    async def _follow_appendonly(self) -> None:
        await self._recovery.finished.wait()
        async with self._switching_log:
            await self.persistence.follow_appendonly()

    async def _finish_writing(self, options: set[str]) -> None:
        """No write is acknowledged after the last sync or the final snapshot's instant."""
        saves = self.persistence
        settings = self.shared.settings
        # A log that has no base yet is no record, so then only a snapshot keeps the data.
        unlogged = self._holds.commits.log.mode is LogMode.STARTING
        wanted = "save" in options or ("nosave" not in options and (settings.save or unlogged))
        saves.suspended = True
        self.share(CONDITIONS, b"stopping", True)
        try:
            await self._growth.wait_until_idle()
            await self.replication.wind_down(waits_for_replicas="now" not in options)
            await saves.abort(*Job)
            await self._directory.sync_logs()
            is_whole = self._holds.commits.log.is_authoritative and not saves.log_is_failing()
            if wanted:
                async with self._stopping:
                    is_whole |= await self._save_finally(must_be_whole="save" in options)
            if is_whole:
                await self.replication.record_stop()
        except (ReplyError, OSError) as error:
            cause = describe(error)
            if "force" in options:
                _log.error("stopping without the final save: %s", cause)
                return
            _log.error("the final save failed, so the server stays up: %s", cause)
            saves.suspended = False
            self.share(CONDITIONS, b"stopping", None)
            self.replication.go_on()
            raise ReplyError(b"ERR Errors trying to SHUTDOWN. Check logs.") from None

    async def _save_finally(self, must_be_whole: bool) -> bool:
        """A worker that is down or stuck must not cost the others their data. False if one was."""
        stuck: list[Child] = []
        while not await self.persistence.save_finally(_STOP_PATIENCE):
            if self._holds.commits.log.is_authoritative:
                if must_be_whole:
                    raise ReplyError(b"a worker is down or stuck")
                _log.warning("a worker is down or stuck, so the logs stand in for the final save")
                return False
            if not stuck or not all(child.ready for child in stuck):
                stuck = await save_survivors(self._fleet, self._holds, self._directory)
                if not stuck:
                    return False
                names = ", ".join(child.name for child in stuck)
                _log.warning("waiting to save %s; SCRIPT KILL or SHUTDOWN NOSAVE ends this", names)
        return True

    def _progress(self) -> object:
        """It changes while a load or a save gets on."""
        scoreboard = self._fleet.scoreboard
        loaded = self.persistence.report().get("loading_loaded_bytes")
        return loaded, scoreboard.stats(SAVED_KEYS), self._directory.total_size()

    async def _obey_signals(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            task_status.started()
            async for number in signals:
                if number == signal.SIGHUP:
                    continue  # as Redis does
                _log.info("received %s; shutting down", signal.Signals(number).name)
                self._notifier.stopping()
                settings = self.shared.settings
                on_term = number == signal.SIGTERM
                words = settings.shutdown_on_sigterm if on_term else settings.shutdown_on_sigint
                try:
                    await self._stop(set(words.split()))
                except ReplyError:
                    pass  # it has been logged


async def _answer(asker: Child, ticket: int, find: Callable[[], Awaitable[object]]) -> None:
    asker.send(m.Answer(ticket, await find()))


def _config_failure(error: OSError) -> ReplyError:
    return ReplyError(b"ERR CONFIG SET failed: " + os.fsencode(describe(error)))


def _first_of(failures: BaseException) -> BaseException:
    while isinstance(failures, BaseExceptionGroup):
        failures = failures.exceptions[0]
    return failures


def _refusal_to_start(failure: BaseException, directory: DataDirectory) -> FatalError:
    if isinstance(failure, OSError):
        return FatalError(f"cannot write to {directory.path}: {describe(failure)}")
    assert isinstance(failure, ReplyError)
    if failure.text == DIED:
        return FatalError("a worker died while loading; the data may not fit in memory")
    return own_file_refused(as_file_error(failure), directory.path)

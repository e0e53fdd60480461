"""Having the workers load: all at the start, and one again after a death or an undo."""

import logging
import time
from dataclasses import replace

import trio

from shardkv.commands.shared import CONDITIONS, FUNCTIONS
from shardkv.net.board import LOADED_BYTES
from shardkv.net.messages import Load, Loaded, Serve
from shardkv_supervisor.child import Child, Pending, all_values
from shardkv_supervisor.conversion import load_order, prepare
from shardkv_supervisor.directory import DataDirectory
from shardkv_supervisor.fleet import Fleet
from shardkv_supervisor.holds import Holds

_log = logging.getLogger("shardkv")

_PROGRESS_PERIOD = 2.0


class Recovery:
    def __init__(self, fleet: Fleet, holds: Holds, directory: DataDirectory) -> None:
        self.saved_changes = [0 for _ in fleet.workers]  # each worker's count when it was saved
        self.finished = trio.Event()
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._began = time.time()
        self._sizes: dict[int, int] = {}  # of the files of the workers that are loading
        self._keys = 0
        self._expired = 0
        self._rollbacks = 0

    async def prepare_directory(self) -> None:
        await prepare(self._directory, self._fleet.shared.settings)

    async def load_all(self) -> None:
        """No data file changes until every shard has been found sound."""
        fleet, directory = self._fleet, self._directory
        for name, code in directory.manifest.libraries().items():
            fleet.share(FUNCTIONS, name, code)
        children = fleet.living_workers()
        appendonly = fleet.shared.settings.appendonly
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._log_progress)
            answers = await all_values([self._load(child, appendonly) for child in children])
            nursery.cancel_scope.cancel()
        results = [Loaded(*answer) for answer in answers]
        source = " + ".join(filter(None, [directory.manifest.start(), *directory.manifest.logs]))
        await directory.make_shard_directories(len(children))
        if appendonly and not directory.manifest.logs:
            log = f"log-{directory.new_generation()}.aof"
            await directory.create_logs(log)
            await directory.commit(lambda old: replace(old, base=old.snapshot, logs=[log]))
        self._holds.logs_are_the_data = appendonly
        await directory.remove_unused()
        for child, result, shard in zip(children, results, fleet.shards(), strict=True):
            await self._serve(child, result)
            dbs = " ".join(map(str, shard.dbs[:16])) + (" ..." if len(shard.dbs) > 16 else "")
            _log.info("%s has dbs %s, with %d keys", child.name, dbs, sum(result.keys.values()))
        self._keys = sum(sum(result.keys.values()) for result in results)
        self._expired = sum(result.expired for result in results)
        fleet.share(CONDITIONS, b"loading", None)
        self.finished.set()
        _log.info(
            "Ready to accept connections: %d keys loaded from %s (%s) in %.2f s",
            *(self._keys, directory.path, source or "new", time.time() - self._began),
        )

    async def load_again(self, child: Child) -> None:
        """No job may be running, since one could replace the files."""
        async with self._holds.turn:
            logging = self._holds.logs_are_the_data  # and whatever was to be undone has been
        self._began = time.time()
        if not logging:
            self._rollbacks += 1
            _log.warning("appendonly is off, so %s goes back to its last snapshot", child.name)
        result = Loaded(*await self._load(child, logging).value())
        await self._serve(child, result)
        _log.info("%s is ready again, with %d keys", child.name, sum(result.keys.values()))

    def report(self) -> dict[str, int | str]:
        report: dict[str, int | str] = {
            "loading": int(not self._fleet.all_ready()),
            "async_loading": 0,
            "rdb_last_load_keys_expired": self._expired,
            "rdb_last_load_keys_loaded": self._keys,
            "shard_rollbacks": self._rollbacks,
        }
        if report["loading"]:
            done, total = self._progress()
            report["loading_start_time"] = int(self._began)
            report["loading_total_bytes"] = total
            report["loading_loaded_bytes"] = done
            report["loading_loaded_perc"] = f"{100 * done / max(total, 1):.2f}"
            elapsed = time.time() - self._began
            report["loading_eta_seconds"] = int(elapsed * (total - done) / done) if done else 1
        return report

    def _load(self, child: Child, logging: bool) -> Pending:
        manifest = self._directory.manifest
        names = [manifest.start(), *manifest.logs]
        self._sizes[child.number] = self._directory.size_of(names, child.number)
        return child.request(Load, *load_order(self._directory, child.number, logging))

    async def _serve(self, child: Child, result: Loaded) -> None:
        log = None
        if self._holds.logs_are_the_data:
            log = self._directory.file(child.number, self._directory.manifest.logs[-1])
        self.saved_changes[child.number] = await child.request(Serve, result.cuts, log).value()
        del self._sizes[child.number]
        child.ready = True

    def _progress(self) -> tuple[int, int]:
        done = sum(self._fleet.board.figure(number, LOADED_BYTES) for number in self._sizes)
        return done, sum(self._sizes.values())

    async def _log_progress(self) -> None:
        while True:
            await trio.sleep(_PROGRESS_PERIOD)
            done, total = self._progress()
            _log.info("loading: %d%% of %d MB", 100 * done // max(total, 1), total >> 20)

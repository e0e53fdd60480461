"""Having the workers load: all at the start, and one again after a death or an undo."""

import contextlib
import logging
import time
from dataclasses import replace

import trio

from shardkv.engine.shared_state import CONDITIONS, FUNCTIONS
from shardkv.ipc.messages import Load, Loaded, Serve, SwitchMoveLog
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.children.library_trial import describe_stored
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.conversion import Conversion
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.progress import LoadPhase, Progress

_log = logging.getLogger("shardkv")

_ROLL_CALL_PERIOD = 0.05


class Recovery:
    def __init__(self, fleet: Fleet, holds: Holds, directory: DataDirectory) -> None:
        self.saved_changes = [0 for _ in fleet.workers]  # each worker's count when it was saved
        self.finished = trio.Event()
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._progress = Progress()
        self._conversion = Conversion(directory, fleet, self._progress)
        self._began = time.time()
        self._keys = 0
        self._expired = 0
        self._rollbacks = 0

    async def load_all(self) -> None:
        """No data file changes until every shard has been found sound."""
        fleet, directory = self._fleet, self._directory
        children = await self._roll_call()
        results = await self._conversion.run(children)
        for name, library in (await describe_stored(directory.manifest.libraries())).items():
            fleet.share(FUNCTIONS, name, library)
        appendonly = fleet.shared.settings.appendonly
        if results is None:
            children = await self._roll_call()  # one may have died during a conversion
            results = await self._load("loading", children, appendonly)
        source = " + ".join(filter(None, [directory.manifest.start(), *directory.manifest.logs]))
        if directory.is_attached:
            await self._settle_files(appendonly)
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
        async with self._holds.between([child.number]):
            logging = (
                self._holds.commits.aof_is_authoritative
            )  # and whatever was to be undone has been
        if not logging:
            self._note_rollback(child)
        (result,) = await self._load(f"loading {child.name}", [child], logging)
        with contextlib.suppress(OSError):  # a worker whose own log cannot be synced will say so
            await self._directory.sync_logs()
        await self._serve(child, result)
        _log.info("%s is ready again, with %d keys", child.name, sum(result.keys.values()))

    def report(self) -> dict[str, int | str]:
        loading = not self._fleet.all_ready()
        return {
            "loading": int(loading),
            "async_loading": 0,
            "rdb_last_load_keys_expired": self._expired,
            "rdb_last_load_keys_loaded": self._keys,
            "shard_rollbacks": self._rollbacks,
            **(self._progress.report() if loading else {}),
        }

    async def _roll_call(self) -> list[Child]:
        while len(children := self._fleet.living_workers()) < len(self._fleet.workers):
            await trio.sleep(_ROLL_CALL_PERIOD)
        return children

    async def _load(self, what: str, children: list[Child], logging: bool) -> list[Loaded]:
        if self._conversion.load_in_place is not None:
            return await self._conversion.load_in_place(children)
        directory = self._directory
        sizes = {child.number: directory.load_size(child.number) for child in children}
        requests = []
        for child in children:
            moves = [directory.file(child.number, name) for name in directory.move_logs]
            order = directory.load_order(child.number, logging)
            requests.append(child.request(Load, *order, False, moves))
        return await self._progress.follow(LoadPhase(what, self._fleet.scoreboard, sizes), requests)

    async def _settle_files(self, appendonly: bool) -> None:
        directory, placement = self._directory, self._fleet.placement
        await directory.make_shard_directories(len(self._fleet.workers))
        # What a killed server wrote may be in memory only, and is about to be built upon.
        await directory.sync_logs()
        if replace(directory.manifest, placement=placement) != directory.stored_manifest:
            # There are more dbs than before, or the files beside the manifest have changed.
            await directory.commit(lambda old: replace(old, placement=placement))
        if appendonly and not directory.manifest.logs:
            log = f"log-{directory.new_generation()}.aof"
            await directory.create_logs(log)
            await directory.commit(lambda old: replace(old, base=old.snapshot, logs=[log]))
        self._holds.commits.aof_is_authoritative = appendonly
        await directory.remove_unused()

    async def _serve(self, child: Child, result: Loaded) -> None:
        log = moves = None
        if self._holds.commits.aof_is_authoritative:
            log = self._directory.file(child.number, self._directory.manifest.logs[-1])
        elif self._directory.is_attached and self._directory.manifest.start():
            # A new one, since the last worker may have left its own unfinished.
            moves = self._directory.file(child.number, self._directory.new_move_log())
        truncate_to = result.truncate_to if self._directory.is_attached else {}
        child.send(SwitchMoveLog(moves))
        self.saved_changes[child.number] = await child.request(Serve, truncate_to, log).value()
        child.ready = True

    def _note_rollback(self, child: Child) -> None:
        self._rollbacks += 1
        _log.warning("appendonly is off, so %s goes back to its last snapshot", child.name)

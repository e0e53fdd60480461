"""Having the workers load: all at the start, and one again after a death or an undo."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import trio

from shardkv.engine.shared_state import CONDITIONS, ROLES
from shardkv.ipc.messages import Loaded, Serve, SwitchLog, SwitchMoveLog
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.conversion import Conversion
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.log_state import LogEvent
from shardkv_supervisor.persistence.manifest import ShardFiles
from shardkv_supervisor.persistence.progress import LoadPhase, Progress
from shardkv_supervisor.persistence.purges import list_as_purged
from shardkv_supervisor.persistence.snapshot_set import begin_part, write_set

_log = logging.getLogger("shardkv")

_ROLL_CALL_PERIOD = 0.05


class Recovery:
    def __init__(self, fleet: Fleet, holds: Holds, directory: DataDirectory) -> None:
        # Each worker's count of changes at its last save or load.
        self.saved_changes = [0 for _ in fleet.workers]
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

    async def load_all(self, load_functions: Callable[[], Awaitable[None]]) -> set[int]:
        """Have every worker load its shard, and return the dbs that have keys.

        No data file changes until every shard has been found sound.
        """
        fleet, directory = self._fleet, self._directory
        children = await self._roll_call()
        results = await self._conversion.run(children)
        await load_functions()
        appendonly = fleet.shared.settings.appendonly
        if results is None:
            children = await self._roll_call()  # A worker may have died during a conversion.
            results = await self._load("loading", children, appendonly)
        names = (name for n in fleet.workers for name in directory.manifest.load_names(n))
        source = " + ".join(dict.fromkeys(names))
        if directory.is_attached:
            await self._settle_files(children, appendonly)
        directory.is_served = True
        for child, result, shard in zip(children, results, fleet.shards(), strict=True):
            await self._serve(child, result)
            tenants = [t.name for t in fleet.layout.tenants.values() if child.number in t.workers]
            has = " and ".join([*_listed("dbs", shard.dbs), *_listed("tenants", tenants)])
            keys = sum(result.keys.values())
            _log.info("%s has %s, with %d keys", child.name, has or "no dbs", keys)
        await directory.remove_unused()
        self._keys = sum(sum(result.keys.values()) for result in results)
        self._expired = sum(result.expired for result in results)
        fleet.share(CONDITIONS, b"loading", None)
        self.finished.set()
        _log.info(
            "Ready to accept connections: %d keys loaded from %s (%s) in %.2f s",
            *(self._keys, directory.path, source or "new", time.time() - self._began),
        )
        return {db for result in results for db in result.keys}

    async def load_again(self, child: Child) -> None:
        """Reload one worker. First end any job that could replace its files."""
        directory = self._directory
        # By then, a hold that this worker broke has been rolled back.
        async with self._holds.between([child.number]):
            logging = self._holds.commits.log.is_authoritative
        if not logging:
            self._note_rollback(child)
        # The load may search the others' logs for a hold, while their rewrites go on.
        shards = range(directory.manifest.workers)
        with directory.keeping([path for shard in shards for path in directory.logs(shard)]):
            (result,) = await self._load(f"loading {child.name}", [child], logging)
        with contextlib.suppress(OSError):  # A worker reports it if its own log cannot be synced.
            await self._directory.sync_logs()
        await self._serve(child, result)
        _log.info("%s is ready again, with %d keys", child.name, sum(result.keys.values()))

    async def take_in(self, child: Child) -> None:
        """For a worker that has just been added. It is ready at once, having nothing to load."""
        self.saved_changes.append(0)
        child.ready = not child.dead.is_set()
        await child.request(SwitchLog, self._begin_logging(child)).value()

    def report(self) -> dict[str, int | str]:
        loading = not (self.finished.is_set() and self._fleet.all_ready())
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
        keeps_due = bool(self._fleet.shared.topic(ROLES))
        orders = {c: directory.load_order(c.number, logging) for c in children}
        requests = [c.ask(order._replace(keeps_due=keeps_due)) for c, order in orders.items()]
        return await self._progress.follow(LoadPhase(what, self._fleet.scoreboard, sizes), requests)

    async def _settle_files(self, children: list[Child], appendonly: bool) -> None:
        directory, layout = self._directory, self._fleet.layout
        await directory.make_shard_directories(len(self._fleet.workers))
        # What a killed server wrote may not be on the disk yet, and new writes will depend on it.
        await directory.sync_logs()
        is_current = directory.manifest.with_layout(layout) == directory.stored_manifest
        if not is_current or directory.manifest.workers < layout.workers:
            # The dbs, the tenants, the workers or the files beside the manifest have changed.
            await directory.add_shards(layout.workers, lambda old: old.with_layout(layout))
        # A db that is no longer off must leave the list before anything is written to it.
        off = self._fleet.shared.settings.unlogged_dbs()
        await list_as_purged(
            directory, off if directory.never_held_data() else off & set(directory.manifest.purged)
        )
        if appendonly:
            manifest = directory.manifest
            if not manifest.has_logs() or any(files.moves for files in manifest.shards):
                await self._begin_logs(children)
            self._holds.commits.log.advance(LogEvent.BASED)

    async def _begin_logs(self, children: list[Child]) -> None:
        """Start a new log for each shard. Its base is the snapshot, if only that was loaded."""
        directory, manifest = self._directory, self._directory.manifest
        generation = directory.new_generation()
        log, shards = f"log-{generation}.aof", []
        for child, files in zip(children, manifest.shards, strict=True):
            base = manifest.snapshot
            if files.moves or files.logs:
                base = f"base-{generation}.rdb"
                await write_set(directory, base, [begin_part(child)], manifest.libraries())
            shards.append(ShardFiles(base, [log]))
        await directory.create_logs(directory.files(log))
        await directory.commit(lambda old: replace(old, shards=shards))

    async def _serve(self, child: Child, result: Loaded) -> None:
        log = self._begin_logging(child)
        truncate_to = result.truncate_to if self._directory.is_attached else {}
        self.saved_changes[child.number] = await child.request(Serve, truncate_to, log).value()
        child.ready = True

    def _begin_logging(self, child: Child) -> str | None:
        """Returns the log that the worker is to write. Without one, it may get a move log."""
        log = moves = None
        if self._holds.commits.log.is_authoritative:
            log = self._directory.logs(child.number)[-1]
        elif self._directory.is_attached and self._directory.manifest.has_files():
            # It gets a new file, since its predecessor may have died in the middle of a batch.
            moves = self._directory.new_move_log(child.number)
        child.send(SwitchMoveLog(moves))
        return log

    def _note_rollback(self, child: Child) -> None:
        self._rollbacks += 1
        _log.warning("appendonly is off, so %s goes back to its last snapshot", child.name)


def _listed(noun: str, items: list[int] | list[str]) -> list[str]:
    """A phrase such as `dbs 0 2 4`, or none if there are no items."""
    words = [*map(str, items[:16]), *(["..."] if len(items) > 16 else [])]
    return [" ".join([noun, *words])] if items else []

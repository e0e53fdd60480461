"""Loading shards in this process, with no server, to see what they hold."""

import gc
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shardkv.config.settings import Settings
from shardkv.engine.context import ServerContext
from shardkv.engine.shared_state import SharedState
from shardkv.engine.surroundings import Surroundings
from shardkv.ipc.messages import Load, Loaded
from shardkv.persistence.files import DamageError
from shardkv.persistence.loader import Loader
from shardkv_supervisor.persistence.directory import DataDirectory

UNKNOWN = -1  # in a placement: the db may be in any shard


@dataclass(frozen=True)
class Finding:
    context: ServerContext  # with what could be loaded
    loaded: Loaded
    commands: int
    last_time: int  # That of the last batch, in Unix milliseconds, or 0 if it is not known.
    damage: DamageError | None


def loading_context(databases: int, owned: Iterable[int]) -> ServerContext:
    context = ServerContext(Surroundings(SharedState(Settings(databases=databases))), owned)
    context.keyspace.execution.set_loading(True)
    context.keyspace.execution.now = int(time.time() * 1000)
    return context


class Examiner:
    def __init__(self, directory: DataDirectory, advance: Callable[[int], None]) -> None:
        """`advance` is told of the bytes as they are read."""
        self.directory = directory
        self._advance = advance

    def shard(self, shard: int) -> Finding:
        """What a start would load."""
        return self.load(shard, self.directory.load_order(shard, True))

    def file(self, shard: int, name: str) -> Finding:
        """A snapshot or a base by itself."""
        path, strays = self.directory.file(shard, name), self.directory.manifest.strays(shard)
        return self.load(shard, Load(0, path, [], [], True, strays=strays))

    def load(self, shard: int, order: Load, log_offset: int = 0) -> Finding:
        context = self.empty_context(shard)
        loader = Loader(context)
        loader.salvaging = True
        damage: DamageError | None = None
        done = 0
        try:
            for position in loader.load_shard(order, log_offset):
                self._advance(position - done)
                done = position
        except DamageError as error:
            # A copy, since the traceback would keep the loaded shard in memory.
            damage = DamageError(str(error), error.kind, error.path, error.offset)
        except MemoryError:
            loader.discard()
            raise
        return Finding(context, loader.result(), loader.commands, loader.last_time, damage)

    def empty_context(self, shard: int) -> ServerContext:
        gc.collect()  # an earlier context is a cycle, and may hold a whole shard
        return loading_context(len(self.directory.manifest.placement), self._dbs_of(shard))

    def _dbs_of(self, shard: int) -> Iterable[int]:
        placement = self.directory.manifest.placement
        return [db for db, worker in enumerate(placement) if worker in (shard, UNKNOWN)]

"""The other workers' memory, as the scoreboard shows it."""

from mypy_extensions import i64

from shardkv.config.layout import UNUSED
from shardkv.engine.surroundings import Peers
from shardkv.ipc.scoreboard import EVICTABLE, MEMORY, Scoreboard


class ScoreboardPeers(Peers):
    """It reads their stats at most once a turn, which is as often as they are published."""

    def __init__(self, number: i64, placement: list[int], scoreboard: Scoreboard) -> None:
        super().__init__()
        self.number = number
        self.placement = placement
        self.scoreboard = scoreboard
        self._db_of_worker = {worker: db for db, worker in enumerate(placement)}  # Any one will do.
        self._is_current = False
        self._memory: i64 = 0
        self._evictable = (0, 0, 0)

    def place(self, db: int, worker: int) -> bool:
        if db >= len(self.placement):
            self.placement += [UNUSED] * (db + 1 - len(self.placement))
        self.placement[db] = worker
        self._db_of_worker.setdefault(worker, db)
        return worker == self.number

    def follow(self, placement: list[int]) -> list[int]:
        """Tenants may have been given dbs since that list was made."""
        own: list[int] = []
        self._db_of_worker = {}
        for db, worker in enumerate(placement + self.placement[len(placement) :]):
            if worker == UNUSED and db < len(self.placement):
                worker = self.placement[db]
            if worker != UNUSED and self.place(db, worker):
                own.append(db)
        return own

    def forget_stats(self) -> None:
        self._is_current = False

    def memory(self) -> i64:
        self._read()
        return self._memory

    def evictable(self) -> tuple[int, int, int]:
        self._read()
        return self._evictable

    def _read(self) -> None:
        if not self._is_current:
            self._is_current = True
            self._memory = self._sum_and_largest(MEMORY)[0]
            total, largest, worker = self._sum_and_largest(EVICTABLE)
            # A process that is in a long command may not have heard of a new worker's dbs.
            db = self._db_of_worker.get(worker)
            self._evictable = (total, 0, 0) if db is None else (total, largest, db)

    def _sum_and_largest(self, stat: i64) -> tuple[i64, i64, i64]:
        """The third is the worker that has the largest."""
        total: i64 = 0
        largest: i64 = 0
        whose: i64 = 0
        for worker in range(self.scoreboard.workers):
            if worker != self.number:
                amount = self.scoreboard.stat(worker, stat)
                total += amount
                if amount > largest:
                    largest, whose = amount, worker
        return total, largest, whose

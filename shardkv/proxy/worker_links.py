"""The workers, as the proxy has them: a link to each that is alive."""

from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.engine.conditions import busy_refusal_for
from shardkv.engine.context import PROXY_NUMBER
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Notify
from shardkv.ipc.scoreboard import (
    BUSY,
    BUSY_TENANT,
    EXITING,
    LOANS_TAKEN,
    LOG_FAILING,
    READY,
    STATE,
    Scoreboard,
)
from shardkv.net.peer_stats import ScoreboardPeers
from shardkv.protocol.errors import BUSY_SCRIPT, LOADING, LOG_UNWRITABLE
from shardkv.proxy.load_shedding import AbandonedRequests

_MOST_LOANS_UNDER_WAY: Final = 32


@final
class WorkerLinks(ScoreboardPeers):
    def __init__(self, placement: list[int], scoreboard: Scoreboard) -> None:
        super().__init__(PROXY_NUMBER, placement, scoreboard)
        self.links: list[Link | None] = []
        self.results_sent_at: list[int] = []  # Each worker's stamp on the last results to arrive.
        self._loans: list[int] = []  # What each worker's LOANS_TAKEN is once it has caught up.
        self.abandoned = AbandonedRequests()
        self.make_room_for(scoreboard.workers - 1)

    def make_room_for(self, worker: int) -> None:
        """The proxy hears of a new worker through its link or, if it is down, through its dbs."""
        while len(self.links) <= worker:
            self.links.append(None)
            self.results_sent_at.append(0)
            self._loans.append(0)
            self.abandoned.add_worker()

    def attach(self, worker: int, link: Link) -> None:
        self.links[worker] = link
        self._loans[worker] = self.scoreboard.stat(worker, LOANS_TAKEN)

    def count_loan(self, worker: i64) -> None:
        self._loans[worker] += 1

    def is_taking_loans(self, worker: i64, maxclients: int) -> bool:
        """Whether it keeps up with the sockets that it is sent.

        Nobody sees a client leave while its socket is in a link, so those that wait for a stuck
        worker must stay a small part of `maxclients`.
        """
        under_way = self._loans[worker] - int(self.scoreboard.stat(worker, LOANS_TAKEN))
        most = min(maxclients // (16 * len(self.links)), _MOST_LOANS_UNDER_WAY)
        return under_way < most and self.scoreboard.stat(worker, STATE) == READY

    def place(self, db: int, worker: int) -> bool:
        self.make_room_for(worker)
        return super().place(db, worker)

    def notify(self, db: int, name: str, args: Any) -> None:
        link = self.links[self.placement[db]]
        if link is not None:
            link.send(Notify(db, name, args))

    def link_for_clients(self, worker: i64) -> Link | None:
        """None if the worker is down, or is about to be and would take the client with it."""
        return None if self.scoreboard.stat(worker, STATE) == EXITING else self.links[worker]

    def refusal_for(self, db: int, tenant: int) -> bytes:
        worker: i64 = self.placement[db]
        state = self.scoreboard.stat(worker, STATE)
        if state == READY:
            return LOG_UNWRITABLE if self.scoreboard.stat(worker, LOG_FAILING) else b""
        if state == BUSY:
            return busy_refusal_for(tenant, self.scoreboard.stat(worker, BUSY_TENANT), BUSY_SCRIPT)
        return LOADING

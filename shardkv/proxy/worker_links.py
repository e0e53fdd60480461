"""The workers, as the proxy has them: a link to each that is alive."""

from typing import Any, final

from mypy_extensions import i64

from shardkv.engine.context import PROXY_NUMBER
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Notify
from shardkv.ipc.scoreboard import BUSY, LOG_FAILING, READY, STATE, Scoreboard
from shardkv.net.peer_stats import ScoreboardPeers
from shardkv.protocol.errors import BUSY_SCRIPT, LOADING, LOG_UNWRITABLE
from shardkv.proxy.load_shedding import AbandonedRequests


@final
class WorkerLinks(ScoreboardPeers):
    def __init__(self, placement: list[int], scoreboard: Scoreboard) -> None:
        super().__init__(PROXY_NUMBER, placement, scoreboard)
        self.links: list[Link | None] = [None] * scoreboard.workers
        self.abandoned = AbandonedRequests(scoreboard.workers)

    def notify(self, db: int, name: str, args: Any) -> None:
        link = self.links[self.placement[db]]
        if link is not None:
            link.send(Notify(db, name, args))

    def refusal_for(self, db: int) -> bytes:
        worker: i64 = self.placement[db]
        state = self.scoreboard.stat(worker, STATE)
        if state == READY:
            return LOG_UNWRITABLE if self.scoreboard.stat(worker, LOG_FAILING) else b""
        return BUSY_SCRIPT if state == BUSY else LOADING

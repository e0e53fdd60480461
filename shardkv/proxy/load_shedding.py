"""Clients that have left while a worker still owes them a reply."""

from typing import Final, final

from mypy_extensions import i64

NOT_ANSWERING: Final = b"BUSY The worker of this db is not answering. Try again later."

_PATIENCE: Final = 1000  # milliseconds


@final
class AbandonedRequests:
    """A circuit breaker for a worker that does not answer.

    Such a client keeps its place among `maxclients` until the reply comes. Clients that time out
    and reconnect again and again would otherwise take the places of the other workers' clients.
    """

    def __init__(self) -> None:
        self.count: i64 = 0
        self._since: list[dict[int, int]] = []  # by worker, by client id

    def add_worker(self) -> None:
        self._since.append({})

    def add(self, worker: i64, client_id: int, now: int) -> None:
        if client_id not in self._since[worker]:
            self._since[worker][client_id] = now
            self.count += 1

    def discard(self, worker: i64, client_id: int) -> None:
        if self._since[worker].pop(client_id, None) is not None:
            self.count -= 1

    def should_shed(self, worker: i64, maxclients: int, now: int) -> bool:
        """Whether so many have been there for so long that the worker should be sent no more."""
        since = self._since[worker]
        share = maxclients // (4 * len(self._since))
        return len(since) > share and now - next(iter(since.values())) > _PATIENCE

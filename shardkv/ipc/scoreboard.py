"""A few numbers in shared memory, which any process reads without asking."""

import mmap
from time import monotonic_ns
from typing import Any, Final, final

from librt.strings import read_i64_le
from mypy_extensions import i64

from shardkv.config.kinds import MAX_WORKERS

SUPERVISOR_VERSION: Final = 0
PROXY_VERSION: Final = 1
LAST_CLIENT_ID: Final = 2
DELIVERY_BEHIND: Final = 3  # `tenant_bit` of those with more events than a turn can deliver
WORKER_COUNT: Final = 4
SUPERVISOR_FED_AT: Final = 5

# Each worker's figures.
STATE: Final = 0
CHANGES: Final = 1
MEMORY: Final = 2
EVICTABLE: Final = 3
LOG_FAILING: Final = 4
LOADED_BYTES: Final = 5
SAVED_KEYS: Final = 6
RESTORE_PROGRESS: Final = 7  # percent
RESULTS_SENT_AT: Final = 8  # when it last sent results to the proxy
RUNNING: Final = 9  # `ServerContext.running`, or 0 between turns
LOANS_TAKEN: Final = 10  # how many sockets it has received
PLAIN_SIZE: Final = 11  # What MEMORY would be without compression.
BUSY_TENANT: Final = 13  # whose script it is, while the state is BUSY
STEP_TAKEN: Final = 16  # the deadline of the last step that another worker asked for directly

# Figures that the proxy has too, as worker -1, in the row that starts with the cells above.
FED_AT: Final = 12  # The stamp of its last writes for the replicator.
CLIENT_MEMORY: Final = 14
LARGEST_CLIENT: Final = 15

# States.
DOWN: Final = 0
LOADING: Final = 1
READY: Final = 2
BUSY: Final = 3
EXITING: Final = 4  # to be rid of a stuck script
STATE_NAMES: Final = ("down", "loading", "ready", "busy", "down")

_ROW: Final = 24  # a whole number of cache lines, so that writers do not share one
_MARKS: Final = 4096  # a power of two


def tenant_bit(tenant: i64) -> i64:
    """A set of tenants must fit in one cell, so some share a bit."""
    return i64(1) << tenant % 62


@final
class ClosedClients:
    """The ids of lent clients that have closed. A message would wake the proxy for each.

    Each worker has a row. Only it fills an empty cell there, and only the proxy empties a full one.
    """

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 8 * _ROW * MAX_WORKERS)
        self._cells: Any = memoryview(self._memory).cast("q")

    def add(self, worker: i64, client_id: i64) -> bool:
        """False if the worker's row is full."""
        for cell in range(_ROW * worker, _ROW * (worker + 1)):
            if not self._cells[cell]:
                self._cells[cell] = client_id
                return True
        return False

    def take(self, workers: i64) -> list[int]:
        ids: list[int] = []
        rows: bytes = self._memory[: 8 * _ROW * workers]  # One copy is cheaper than many reads.
        for cell in range(_ROW * workers):
            if read_i64_le(rows, 8 * cell):
                ids.append(self._cells[cell])
                self._cells[cell] = 0
        return ids


@final
class PushMarks:
    """Numbers that change when the proxy may have a push for a client (worker/lent_trackers.py).

    Any worker writes any cell. A mark is the time, so that two writers cannot undo a change.
    """

    def __init__(self) -> None:
        self._cells: Any = memoryview(mmap.mmap(-1, 8 * _MARKS)).cast("q")

    def change(self, owners: list[int]) -> None:
        """Each is a client's id, or `~tenant` for all the clients of a tenant."""
        now = monotonic_ns()
        for owner in owners:
            self._cells[owner & (_MARKS - 1)] = now

    def read(self, client_id: i64, tenant: i64) -> i64:
        own: i64 = self._cells[client_id & (_MARKS - 1)]
        shared: i64 = self._cells[~tenant & (_MARKS - 1)]
        return own + shared


@final
class Scoreboard:
    """The processes that are forked after it is made share it, so it has room for every worker."""

    def __init__(self, workers: int) -> None:
        self._cells: Any = memoryview(mmap.mmap(-1, 8 * _ROW * (MAX_WORKERS + 1))).cast("q")
        self.closed_clients = ClosedClients()
        self.push_marks = PushMarks()
        self.set(WORKER_COUNT, workers)

    @property
    def workers(self) -> i64:
        """It can grow at any time."""
        return self.get(WORKER_COUNT)

    def get(self, cell: i64) -> i64:
        value: i64 = self._cells[cell]
        return value

    def set(self, cell: i64, value: i64) -> None:
        self._cells[cell] = value

    def stat(self, worker: i64, stat: i64) -> i64:
        return self.get(_ROW * (worker + 1) + stat)

    def stats(self, stat: i64) -> list[int]:
        return [self.stat(worker, stat) for worker in range(self.workers)]

    def publish(self, worker: i64, stat: i64, value: i64) -> None:
        self.set(_ROW * (worker + 1) + stat, value)

    def clear(self, worker: i64) -> None:
        for stat in range(_ROW):
            self.publish(worker, stat, 0)

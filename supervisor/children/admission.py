"""Sharing the supervisor's time between single clients and whole workers.

A hold, or a command inside a MULTI or a script, is *urgent*: workers serve nobody until it is done,
and it takes many passes of the scheduler. An ordinary command of server scope keeps only its own
client waiting, but hundreds can be ready at once: when they arrive, and again when the children
answer their broadcasts. So at both points they are admitted one in each pass, in order, and beside
urgent work they get a quarter of the time.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

_URGENT_WEIGHT = 3
_LONGEST_GAP = 0.05  # Seconds between two admissions.


class Admission:
    def __init__(self) -> None:
        self._queue = trio.StrictFIFOLock()
        self._urgent_tasks = 0
        self._admitted_at = 0.0

    @contextmanager
    def urgent_work(self) -> Iterator[None]:
        self._urgent_tasks += 1
        try:
            yield
        finally:
            self._urgent_tasks -= 1

    async def wait(self) -> None:
        """Wait until this task may run up to its next `await`."""
        follows_another = self._queue.locked()
        async with self._queue:
            if follows_another and self._urgent_tasks:
                used = trio.current_time() - self._admitted_at
                await trio.sleep(min(_URGENT_WEIGHT * used, _LONGEST_GAP))
            self._admitted_at = trio.current_time()

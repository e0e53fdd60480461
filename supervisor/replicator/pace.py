"""Whether the replicator lets writes gather, or passes each on at once.

A turn costs about the same for one write as for a thousand. So after a turn that had writes the
replicator naps, unless a client is waiting for replicas or the turn has left work behind.
"""

from time import monotonic
from typing import Final, final

_NAP: Final = 0.003
_WAIT_MEMORY: Final = 1.0  # A client that has waited is expected to wait again for so long.


@final
class Pace:
    def __init__(self) -> None:
        self.had_writes = False
        self.is_behind = False
        self._prompt_until = 0.0

    def note_wait(self) -> None:
        """A client of this server, or of its master, waits for replicas."""
        self._prompt_until = monotonic() + _WAIT_MEMORY

    def end_turn(self) -> float:
        """Returns the seconds to nap."""
        gathers = self.had_writes and not self.is_behind and monotonic() > self._prompt_until
        self.had_writes = self.is_behind = False
        return _NAP if gathers else 0.0

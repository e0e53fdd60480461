"""Where the server is between `appendonly no` and `appendonly yes`.

The directive changes at once, and the logs follow it later:

    OFF --TURNED_ON--> STARTING --BASED--> ON --TURNED_OFF--> STOPPING --CLOSED--> OFF

The directive may change again half-way, which gives the other transitions of the table.
"""

from enum import Enum, auto

from shardkv.engine.shared_state import AOF_IS_AUTHORITATIVE, CONDITIONS, SETTINGS
from shardkv_supervisor.children.fleet import Fleet


class LogMode(Enum):
    OFF = auto()
    STARTING = auto()  # The first rewrite has yet to finish, so the logs promise nothing.
    ON = auto()
    STOPPING = auto()  # The logs still count, until no hold is running and they are closed.


class LogEvent(Enum):
    TURNED_ON = auto()
    TURNED_OFF = auto()
    BASED = auto()  # The manifest names a base and a log for each shard, which have every write.
    CLOSED = auto()


# An event that is not listed for a mode leaves it as it is.
_TRANSITIONS = {
    (LogMode.OFF, LogEvent.TURNED_ON): LogMode.STARTING,
    (LogMode.OFF, LogEvent.BASED): LogMode.STOPPING,
    (LogMode.STARTING, LogEvent.TURNED_OFF): LogMode.OFF,
    (LogMode.STARTING, LogEvent.BASED): LogMode.ON,
    (LogMode.ON, LogEvent.TURNED_OFF): LogMode.STOPPING,
    (LogMode.ON, LogEvent.CLOSED): LogMode.STARTING,
    (LogMode.STOPPING, LogEvent.TURNED_ON): LogMode.ON,
    (LogMode.STOPPING, LogEvent.CLOSED): LogMode.OFF,
}


class LogState:
    def __init__(self, fleet: Fleet) -> None:
        self.mode = LogMode.OFF
        self._fleet = fleet
        fleet.shared.listen(SETTINGS, self._follow_directive)
        self._follow_directive(None)

    @property
    def is_authoritative(self) -> bool:
        """Whether the logs have every write, so that a worker loses nothing by loading its own."""
        return self.mode in (LogMode.ON, LogMode.STOPPING)

    def advance(self, event: LogEvent) -> None:
        was_authoritative = self.is_authoritative
        self.mode = _TRANSITIONS.get((self.mode, event), self.mode)
        if self.is_authoritative != was_authoritative:
            self._fleet.share(CONDITIONS, AOF_IS_AUTHORITATIVE, self.is_authoritative or None)

    def _follow_directive(self, key: bytes | None) -> None:
        is_on = self._fleet.shared.settings.appendonly
        self.advance(LogEvent.TURNED_ON if is_on else LogEvent.TURNED_OFF)

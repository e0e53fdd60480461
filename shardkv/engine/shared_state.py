"""State that has one owner, the supervisor or the proxy, and a copy in each process.

The owner raises a version on the scoreboard before a change leaves it. Each process catches up to
that version before it runs requests. So every later command sees the change, and the owner never
waits for a busy process.
"""

from collections.abc import Callable
from typing import Any, Final, final

from shardkv.config.settings import Settings

# Topics that the supervisor owns.
SETTINGS: Final = "settings"  # under b"": the fields of Settings
# b"loading", b"save-failed", b"stopping", b"failover", b"lazy expiry only",
# and b"pause": [its end on the monotonic clock, whether reads wait too]
CONDITIONS: Final = "conditions"
AOF_IS_AUTHORITATIVE: Final = b"logs are the data"  # a condition: a start would load the logs
FLEET: Final = "fleet"  # always empty; cleared whenever a process joins or dies
KILLED: Final = "killed"  # under b"": the ids of the clients that were last killed
FUNCTIONS: Final = "functions"  # library name: its code and its functions
LATENCY_RESET: Final = "latency reset"  # under b"": a tenant, and events to forget; none is all
LOADED_SCRIPTS: Final = "loaded scripts"  # by SCRIPT LOAD. SHA-1: [its size, its flags]
SEEN_SCRIPTS: Final = "seen scripts"  # by EVAL. SHA-1: the same, and the worker that may evict it
# under b"": the worker of each db, the dbs that a move has frozen, and the number of its attempt
PLACEMENT: Final = "placement"
PAUSES: Final = "pauses"  # a tenant's name: its own pause, like the condition b"pause"
ROLES: Final = "roles"  # a scope of replication: its Role
STATS_EPOCH: Final = "stats epoch"  # under b"": how often CONFIG RESETSTAT has run
TENANTS: Final = "tenants"  # a tenant's name: its fields
USERS: Final = "users"  # ACL user name: its rules

# Topics that the proxy owns start with this. They go when it does, as its clients do.
PROXY_TOPICS: Final = "proxy:"
# Each name, with how many clients listen to it.
CHANNELS: Final = "proxy:channels"
PATTERNS: Final = "proxy:patterns"
SHARD_CHANNELS: Final = "proxy:shard channels"
PREFIXES: Final = "proxy:prefixes"  # of CLIENT TRACKING's BCAST
LISTENERS: Final = "proxy:listeners"  # b"trackers" and b"monitors"

_SCOPE: Final = "@"


def scoped(topic: str, tenant: int) -> str:
    """Each tenant has its own functions, scripts, and topics of the proxy."""
    return f"{topic}{_SCOPE}{tenant}" if tenant else topic


# Told which key has changed, or None when the whole topic has been cleared.
Listener = Callable[[bytes | None], None]


@final
class SharedState:
    """Topics, each a dict of plain data. Only `apply` changes them, in the owner's order."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.topics: dict[str, dict[bytes, Any]] = {}
        self._listeners: dict[str, list[Listener]] = {}

    def topic(self, name: str) -> dict[bytes, Any]:
        """Always the same dict for a name, so it may be kept."""
        entries = self.topics.get(name)
        if entries is None:
            entries = self.topics[name] = {}
        return entries

    def listen(self, topic: str, listener: Listener) -> None:
        self._listeners.setdefault(topic, []).append(listener)

    def forget_topics_of(self, tenant: int) -> None:
        ending = scoped("", tenant)
        for name in [name for name in [*self.topics, *self._listeners] if name.endswith(ending)]:
            self.topics.pop(name, None)
            self._listeners.pop(name, None)

    def apply(self, topic: str, key: bytes | None, value: Any) -> None:
        """Set a key; a value of None deletes it.

        A key of None clears the topic, or with a dict makes each of its changes in one step.
        """
        if key is None and value is not None:
            for each_key, each_value in value.items():
                self.apply(topic, each_key, each_value)
            return
        entries = self.topic(topic)
        if key is None:
            entries.clear()
        elif value is None:
            if key in entries:
                del entries[key]
        else:
            entries[key] = value
        if topic == SETTINGS:
            self.settings = Settings(**value)
        listeners = self._listeners.get(topic)
        if listeners is not None:
            for listener in listeners:
                listener(key)

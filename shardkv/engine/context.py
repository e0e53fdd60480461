"""The process that runs a command, as the command sees it."""

from collections import deque
from collections.abc import Iterable
from typing import Any, Final

from mypy_extensions import i64, mypyc_attr

from shardkv.acl.denials import DenialLog
from shardkv.engine.access.users import UserTable
from shardkv.engine.client import Client
from shardkv.engine.command import Command
from shardkv.engine.events.notifier import KeyspaceNotifier
from shardkv.engine.events.subscriptions import Subscriptions
from shardkv.engine.events.trackers import Listeners
from shardkv.engine.procedures import PROCEDURES
from shardkv.engine.registry import ALL_COMMANDS, commands_by_word
from shardkv.engine.scripts.libraries import Libraries
from shardkv.engine.scripts.script_cache import ScriptCache
from shardkv.engine.shared_state import (
    CONDITIONS,
    LISTENERS,
    SETTINGS,
    STATS_EPOCH,
    USERS,
    SharedState,
)
from shardkv.engine.stats.counters import Stats
from shardkv.engine.stats.slowlog import SlowLog
from shardkv.engine.timers import Timers
from shardkv.protocol.errors import ReplyError
from shardkv.store.database import DbStats
from shardkv.store.eviction import Eviction
from shardkv.store.keyspace import Keyspace
from shardkv.store.types.limits import LIMITS

PROXY_NUMBER: Final = -1  # workers count from 0

RUNNING_DB_BITS: Final = (
    32  # `ServerContext.running` has the db below these, and the command's number + 1
)

# Modes, each of which opens a gate that commands otherwise skip.
IS_LOADING: Final = 1 << 0
IS_BUSY: Final = 1 << 1  # a script has run past its time limit
PAUSED: Final = 1 << 2
WRITES_REFUSED: Final = 1 << 3
MONITORED: Final = 1 << 6
RESTRICTED: Final = 1 << 8  # some user lacks some right
LIMITED: Final = 1 << 9  # the server or a db has a memory limit

_LOAD_PATIENCE: Final = 500  # milliseconds for which clients wait, before they hear LOADING

SAVE_FAILED: Final = (
    b"MISCONF Redis is configured to save RDB snapshots, but it's currently unable to persist to"
    b" disk. Commands that may modify the data set are disabled, because this instance is"
    b" configured to report errors during writes if RDB snapshotting fails"
    b" (stop-writes-on-bgsave-error option). Please check the Redis logs for details about the"
    b" RDB error."
)
OUT_OF_REACH: Final = b"ERR That db belongs to a worker that this command has not stopped"


@mypyc_attr(allow_interpreted_subclasses=True)
class ServerContext:
    """This one stands alone, as when files are converted. The proxy and the workers extend it."""

    def __init__(self, shared: SharedState, owned: Iterable[int], number: i64 = 0) -> None:
        self.number = number
        self.shared = shared
        self.subscriptions: Subscriptions = Subscriptions(self)
        self.listeners: Listeners = Listeners(self)
        self.notifier: KeyspaceNotifier = KeyspaceNotifier(self)
        self.keyspace = Keyspace(shared.settings.databases, owned, self.notifier)
        self.commands: dict[bytes, Command] = commands_by_word(shared.settings.rename_command)
        self.stats = Stats(len(ALL_COMMANDS))
        self.slowlog = SlowLog(shared)
        self.timers = Timers()
        self.user_table = UserTable(shared)
        self.denials = DenialLog()
        self.eviction = Eviction(self.keyspace)
        self.scripts = ScriptCache(shared, number, self.fetch_script)
        self.libraries = Libraries(shared)
        self.script_run: Any = None  # made at the first script
        self.mode: i64 = 0
        self.instant = 0.0  # seconds since the epoch, as of the end of the last command
        self.holding = False  # it is in a hold, and so may reach that hold's other workers
        self.has_peers = len(self.keyspace.owned) < len(self.keyspace.by_index)
        self.unsent_reply: deque[Any] = deque()  # to the driver of a hold, of its last step here
        self.events_emitted: i64 = 0
        self.loading = False
        self.log_failure = b""  # why the log cannot be written
        self.write_refusal = b""
        self.busy_refusal = b""
        self.pauses_reads = False
        self.waits_for_load = False  # a load has just begun, and may end in a moment
        self.running: i64 = 0  # what was last given to `publish_running`
        self.next_refusal_logged = 0  # by the timers' clock
        self._script_texts: dict[bytes, bytes] = {}  # unless a supervisor keeps them
        self._pause_timer = 0
        self._load_timer = 0
        shared.listen(SETTINGS, self._settings_changed)
        shared.listen(CONDITIONS, self._conditions_changed)
        shared.listen(STATS_EPOCH, self._reset_counts)
        shared.listen(USERS, self._users_changed)
        shared.listen(LISTENERS, self._listeners_changed)
        self._users_changed(None)
        self._apply_settings()

    def owns(self, db: int) -> bool:
        return self.keyspace.by_index[db] is not None

    def set_mode(self, mode: i64, on: bool) -> None:
        self.mode = self.mode | mode if on else self.mode & ~mode

    def invoke(self, db: int, procedure: str, args: list[Any]) -> Any:
        """Run a procedure where `db` lives. Another worker's db needs a hold."""
        if self.owns(db):
            return PROCEDURES[procedure](self, *args)
        if not self.holding:
            raise ReplyError(OUT_OF_REACH)
        return self.invoke_owner(db, procedure, args)

    def review_conditions(self) -> None:
        """Work out the modes that follow from shared state and from this host's own."""
        conditions = self.shared.topic(CONDITIONS)
        settings = self.shared.settings
        self._review_loading(self.loading or b"loading" in conditions)
        stopped = settings.stop_writes_on_bgsave_error and len(settings.save) > 0
        failed = stopped and b"save-failed" in conditions
        log_failure: bytes = self.log_failure or conditions.get(b"log-unsound", b"")
        self.write_refusal = SAVE_FAILED if failed else log_failure
        self.set_mode(WRITES_REFUSED, len(self.write_refusal) > 0)
        self.keyspace.expires_unasked = b"lazy expiry only" not in conditions
        until, self.pauses_reads = conditions.get(b"pause", (0, False))
        execution = self.keyspace.execution
        left = until - self.timers.clock()
        execution.paused = left > 0
        self.timers.cancel(self._pause_timer)
        if execution.paused:
            self._pause_timer = self.timers.after(left, self.review_conditions)
        elif b"stopping" in conditions:
            execution.paused, self.pauses_reads = True, False
        self.set_mode(PAUSED, execution.paused)
        self.retry_postponed()

    # What needs other processes.

    def invoke_owner(self, db: int, procedure: str, args: list[Any]) -> Any:
        raise ReplyError(OUT_OF_REACH)

    def may_reach(self, db: int) -> bool:
        """Whether the running command can use that db without stopping another worker."""
        return self.owns(db)

    def extend_hold(self, client_id: int, db: int, writes: bool) -> None:
        """Stop that db's worker in the middle of this client's command. Raises ReplyError."""
        raise ReplyError(OUT_OF_REACH)

    def share_script(self, topic: str, sha: bytes, listing: list[int], text: bytes) -> None:
        self._script_texts[sha] = text
        self.share(topic, sha, listing)

    def fetch_script(self, sha: bytes) -> bytes | None:
        return self._script_texts.get(sha)

    def invoke_proxy(self, procedure: str, args: list[Any]) -> Any:
        """Run a procedure in the proxy, and wait for it."""
        return PROCEDURES[procedure](self, *args)

    def tell(self, db: int, procedure: str, args: list[Any]) -> None:
        """Have a procedure run where `db` lives, some time soon."""
        PROCEDURES[procedure](self, *args)

    def ask_server(self, client: Client, name: bytes, args: list[bytes]) -> bytes:
        """Run a command of server scope in the middle of another, and return its reply."""
        raise ReplyError(b"ERR This command needs a running server")

    def share(self, topic: str, key: bytes | None, value: Any) -> None:
        """Change shared state. On return, every later command anywhere sees the change."""
        self.shared.apply(topic, key, value)

    def emit(self, procedure: str, args: list[Any]) -> None:
        """Have the proxy run a procedure that delivers pushes, in server-wide order."""
        PROCEDURES[procedure](self, *args)

    def withdraw_events(self, since: i64) -> None:
        """Drop what has been emitted since `events_emitted` had that value."""

    def deliver(self) -> None:
        """In the proxy: run now the procedures that have been emitted so far."""

    def push(self, client_id: int, resp2: bytes, resp3: bytes) -> None:
        """In the proxy: send a client, wherever it is, the form of a push that suits it."""

    def calls(self) -> list[Any]:
        """The Call of each client that is here. The proxy lists those that are away too."""
        return []

    def find_call(self, client_id: int) -> Any:
        """The Call of one of those clients, or None."""
        return None

    def refusal_for(self, db: int) -> bytes:
        """Why the worker that owns `db` cannot serve now, if it cannot."""
        return b""

    def serve_while_busy(self) -> None:
        """Answer other clients from inside a script. Set `busy_refusal` and BUSY first."""

    def publish_stats(self) -> None:
        """Let the other processes see this one's footprint."""

    def publish_running(self, running: i64) -> None:
        """Let the supervisor see which command runs on which db, even after a crash."""
        self.running = running

    def memory_elsewhere(self) -> i64:
        """The sum of the other workers' footprints."""
        return 0

    def evictable_elsewhere(self) -> tuple[int, int, int]:
        """What the other workers could evict: the sum, the largest share, and a db of its owner."""
        return 0, 0, 0

    def flushed_all(self) -> None:
        """FLUSHALL has run. On return, no snapshot can bring back what it removed."""

    def retry_postponed(self) -> None:
        """Give the commands that a pause or a load held back another go."""

    def _review_loading(self, loading: bool) -> None:
        if loading and not self.mode & IS_LOADING:
            self.waits_for_load = True
            self.timers.cancel(self._load_timer)
            self._load_timer = self.timers.after(_LOAD_PATIENCE, self._stop_waiting_for_load)
        self.set_mode(IS_LOADING, loading)

    def _stop_waiting_for_load(self) -> None:
        self.waits_for_load = False
        self.retry_postponed()

    def _settings_changed(self, key: bytes | None) -> None:
        self._apply_settings()
        self.review_conditions()

    def _conditions_changed(self, key: bytes | None) -> None:
        self.review_conditions()

    def _reset_counts(self, key: bytes | None) -> None:
        self.stats.reset(len(ALL_COMMANDS))
        self.scripts.evicted = self.keyspace.lazyfree.freed = 0
        for db in self.keyspace.owned:
            db.stats = DbStats()

    def _listeners_changed(self, key: bytes | None) -> None:
        self.set_mode(MONITORED, b"monitors" in self.shared.topic(LISTENERS))

    def _users_changed(self, key: bytes | None) -> None:
        self.user_table.refresh(key)
        self.set_mode(RESTRICTED, self.user_table.needs_checks)

    def _apply_settings(self) -> None:
        settings = self.shared.settings
        LIMITS.configure(settings)
        self.stats.keep_histograms(settings.latency_tracking)
        self.eviction.configure(settings)
        self.set_mode(LIMITED, settings.maxmemory > 0 or any(settings.db_maxmemory.values()))

"""Why a process may refuse or postpone commands, and the mode bits that make the gates ask."""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from shardkv.config.tenant import HOST
from shardkv.engine.shared_state import CONDITIONS, SETTINGS
from shardkv.engine.surroundings import Surroundings
from shardkv.protocol.errors import WORKER_NOT_ANSWERING
from shardkv.store.keyspace import Keyspace

# The bits of `ServerContext.mode`. Each opens a gate that commands otherwise skip.
IS_LOADING: Final = 1 << 0
IS_BUSY: Final = 1 << 1  # A script has run past its time limit.
PAUSED: Final = 1 << 2  # In a namespace, by the tenant's own CLIENT PAUSE.
WRITES_REFUSED: Final = 1 << 3
SLOWED: Final = 1 << 4  # A move has to catch up with the writers of its dbs.
RESTRICTED: Final = 1 << 8  # Some user lacks some right.
BOUND_BY_ROLE: Final = 1 << 10  # Only in a namespace: replication refuses some commands.
LIMITED: Final = 1 << 9  # The server, a db or a tenant has a memory limit.

_LOAD_PATIENCE: Final = 500  # Milliseconds for which clients wait before they hear LOADING.

SAVE_FAILED: Final = (
    b"MISCONF Redis is configured to save RDB snapshots, but it's currently unable to persist to"
    b" disk. Commands that may modify the data set are disabled, because this instance is"
    b" configured to report errors during writes if RDB snapshotting fails"
    b" (stop-writes-on-bgsave-error option). Please check the Redis logs for details about the"
    b" RDB error."
)


def busy_refusal_for(tenant: i64, scripts_tenant: i64, refusal: bytes) -> bytes:
    """Only the host and the script's own tenant may learn that a script is the cause."""
    return refusal if tenant in (HOST, scripts_tenant) else WORKER_NOT_ANSWERING


@final
class Conditions:
    """It combines the server's conditions, which are shared state, with this process's own."""

    def __init__(
        self, surroundings: Surroundings, keyspace: Keyspace, set_mode: Callable[[i64, bool], None]
    ) -> None:
        self.loading = False  # This process is, whatever the others do.
        self.waits_for_load = False  # A load has just begun, and may end in a moment.
        self.log_failure = b""
        self.write_refusal = b""
        self.db_refusals: dict[int, bytes] = {}
        self.unlogged_dbs = surroundings.shared.settings.unlogged_dbs()
        self.slowed_dbs: frozenset[int] = frozenset()
        self.busy_refusal = b""
        self.busy_tenant: i64 = HOST
        self.pauses_reads = False
        self._shared = surroundings.shared
        self._timers = surroundings.timers
        self._clients = surroundings.clients
        self._keyspace = keyspace
        self._set_mode = set_mode
        self._was_loading = False
        self._pause_timer = 0
        self._load_timer = 0
        self._shared.listen(SETTINGS, self._shared_state_changed)
        self._shared.listen(CONDITIONS, self._shared_state_changed)

    def set_loading(self, loading: bool) -> None:
        self.loading = loading
        self._keyspace.execution.set_loading(loading)
        self._review()

    def set_log_failure(self, refusal: bytes) -> None:
        """The error for writes while this process's log cannot be written, or nothing."""
        self.log_failure = refusal
        self._review()

    def refusal_for(self, db: int) -> bytes:
        """Why a write to this db is refused. One that is never on disk needs no disk."""
        if db in self._shared.settings.unlogged_dbs():
            return b""
        return self.write_refusal or self.db_refusals.get(db, b"")

    def set_db_refusals(self, refusals: dict[int, bytes]) -> None:
        """The errors for writes to dbs that should be in the log, and do not fit there."""
        if refusals != self.db_refusals:
            self.db_refusals = refusals
            self._review()

    def set_slowed(self, dbs: frozenset[int]) -> None:
        """Writes to these dbs wait, until it is called with none."""
        self.slowed_dbs = dbs
        self._set_mode(SLOWED, len(dbs) > 0)
        if not dbs:
            self._clients.retry_postponed()

    def set_busy(self, refusal: bytes, tenant: i64 = HOST) -> None:
        """The error for other clients while a script of that tenant overruns, or nothing."""
        self.busy_refusal = refusal
        self.busy_tenant = tenant
        self._set_mode(IS_BUSY, len(refusal) > 0)

    def _shared_state_changed(self, key: bytes | None) -> None:
        self._review()

    def _review(self) -> None:
        conditions = self._shared.topic(CONDITIONS)
        settings = self._shared.settings
        self.unlogged_dbs = settings.unlogged_dbs()
        self._review_loading(self.loading or b"loading" in conditions)
        stops_on_error = settings.stop_writes_on_bgsave_error and len(settings.save) > 0
        log_failure: bytes = self.log_failure or conditions.get(b"log-unsound", b"")
        save_failed = stops_on_error and b"save-failed" in conditions
        self.write_refusal = SAVE_FAILED if save_failed else log_failure
        self._set_mode(WRITES_REFUSED, len(self.write_refusal) + len(self.db_refusals) > 0)
        self._keyspace.expires_unasked = b"lazy expiry only" not in conditions
        self._review_pause()
        self._clients.retry_postponed()

    def _review_pause(self) -> None:
        conditions = self._shared.topic(CONDITIONS)
        until, of_reads = conditions.get(b"pause", (0, False))
        left = until - self._timers.clock()
        paused = left > 0
        self.pauses_reads = paused and of_reads
        self._timers.cancel(self._pause_timer)
        if paused:
            self._pause_timer = self._timers.after(left, self._review)
        elif b"stopping" in conditions or b"failover" in conditions:
            paused = True
        self._keyspace.execution.paused = paused
        self._set_mode(PAUSED, paused)

    def _review_loading(self, loading: bool) -> None:
        if loading and not self._was_loading:
            self.waits_for_load = True
            self._timers.cancel(self._load_timer)
            self._load_timer = self._timers.after(_LOAD_PATIENCE, self._stop_waiting_for_load)
        self._was_loading = loading
        self._set_mode(IS_LOADING, loading)

    def _stop_waiting_for_load(self) -> None:
        self.waits_for_load = False
        self._clients.retry_postponed()

"""Watching the target copy the source, and then catch up with it."""

import time

from rich.progress import Progress

from shardkv.commands.admin.memory_report import human_size
from shardkv_supervisor.tools.migrate.sides import Fields, MigrationError, Source, Target
from shardkv_supervisor.tools.server_client import without_secrets

_GLANCE = 0.05  # seconds
_CLOSE_BEHIND = 0.25  # Seconds. A target that is no further behind has caught up.
_HALT_PATIENCE = 1.0  # A halt from before this run shows until the new link has begun.
_REPORT_PERIOD = 5.0  # Between lines, where there is no terminal for a bar.


def applied_offset(link: Fields, master: Fields) -> int | None:
    """How far the target is in the source's stream. None if it is not reading that stream."""
    is_up = link.get("master_link_status") == "up"
    is_same = link["master_replid"] == master["master_replid"]
    return int(link["slave_repl_offset"]) if is_up and is_same else None


class Following:
    def __init__(self, source: Source, target: Target, bars: Progress, patience: float) -> None:
        self.has_copied = False
        self._source = source
        self._target = target
        self._bars = bars
        self._bar = bars.add_task("Connecting", total=None)
        self._patience = patience
        self._shown_at = time.monotonic()
        self._failing_since: float | None = None

    def wait_until_close(self) -> int:
        """Returns the lag in bytes. Raises MigrationError if the link keeps failing."""
        goal, goal_set_at = None, 0.0
        while True:
            now = time.monotonic()
            master, link = self._source.info("replication"), self._target.own_info("replication")
            if link["role"] != "slave":
                raise MigrationError(f"{self._target.name} has been promoted, or has restarted")
            applied, offset = applied_offset(link, master), int(master["master_repl_offset"])
            if applied is None:
                goal = None
                self._wait_for_link(link)
            else:
                self.has_copied, self._failing_since = True, None
                if applied >= (offset if goal is None else goal):
                    return max(offset - applied, 0)
                if goal is None or now - goal_set_at > _CLOSE_BEHIND:
                    goal, goal_set_at = offset, now
                self._show(f"Catching up: {human_size(offset - applied)} behind")
            time.sleep(_GLANCE)

    def _wait_for_link(self, link: Fields) -> None:
        error = without_secrets(link["master_link_error"])
        if link["master_link_status"] == "up":
            self.has_copied = True
            error = "the server reaches another master at that address than this tool does"
        if link["master_sync_in_progress"] == "1":
            read, size = int(link["master_sync_read_bytes"]), int(link["master_sync_total_bytes"])
            if read == size:
                self._show(f"Loading a snapshot of {human_size(read)}")
            else:
                self._show(f"Copying: {human_size(read)}", read, size if size > 0 else None)
        elif error:
            self._failing_since = self._failing_since or time.monotonic()
            patience = _HALT_PATIENCE if link["master_link_halted"] == "1" else self._patience
            if time.monotonic() - self._failing_since > patience:
                raise MigrationError(f"{self._target.name} cannot follow the source: {error}")
            self._show(f"Trying again: {error}")
        else:
            self._show("Waiting for the source's snapshot")

    def _show(self, text: str, done: int = 0, total: int | None = None) -> None:
        self._bars.tasks[0].total = total  # `update` cannot make it unknown again.
        self._bars.update(self._bar, description=text, completed=done)
        if self._bars.disable and time.monotonic() - self._shown_at > _REPORT_PERIOD:
            self._shown_at = time.monotonic()
            print(text + (f" of {human_size(total)}" if total else ""), flush=True)

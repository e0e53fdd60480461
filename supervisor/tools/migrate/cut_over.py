"""The cut-over: the source stops taking writes, and the target starts.

    pause -> wait for the last byte -> compare -> fence -> wait again -> promote -> unpause

The pause ends by itself, so if the tool dies in the first three steps the source just goes on.
But writes that waited in it would then run on the source and be lost. So before the promotion the
source is *fenced*: it is set to refuse writes, the waiting ones included. The second wait takes in
whatever ran if the pause ended early. At no moment do both sides take writes.

A source that allows no CONFIG SET is fenced by a very long pause instead.
"""

import contextlib
import signal
import time
from collections.abc import Iterator

from shardkv_supervisor.tools.migrate.following import applied_offset
from shardkv_supervisor.tools.migrate.sides import (
    FENCE,
    MIN_REPLICAS,
    Fields,
    MigrationError,
    RefusedError,
    Source,
    Target,
    keys_by_db,
)

_PAUSE = 900  # milliseconds
_CATCH_UP = 0.6  # Seconds of the pause. The rest is for the fence and the promotion.
_LAST_WAIT = 2.0
_GLANCE = 0.002
_YEAR = 365 * 86_400_000  # milliseconds
_MAX_LAG = "min-replicas-max-lag"  # At 0, it turns the fence off.


class TooSlowError(MigrationError):
    """Both sides are as they were, and another try may succeed."""


class CutOver:
    def __init__(self, source: Source, target: Target) -> None:
        """It changes nothing, and raises MigrationError if the source cannot be cut over."""
        self.is_fenced = False
        self.is_promoted: bool | None = False  # None if the target has not said.
        self.keys = 0
        self.seconds = 0.0  # For which neither side took writes.
        self._source = source
        self._target = target
        info = source.info()
        if info["role"] != "master":
            raise MigrationError(f"{source.name} is a replica. Cut over from its master")
        try:
            source.run("CLIENT", "PAUSE", 0, "WRITE")
        except RefusedError as error:
            raise MigrationError(f"a cut-over needs CLIENT PAUSE WRITE, but {error}") from None
        self._is_shardkv = "shardkv_version" in info
        self._is_tenant = self._is_shardkv and "proxy_pid" not in info
        self._dbs = range(int(source.setting("databases") or 16) if self._is_shardkv else 0)
        self._unfenced = self._settings_to_restore()

    @property
    def fences_by_pause(self) -> bool:
        return not self._unfenced

    def run(self) -> None:
        source, began = self._source, time.monotonic()
        try:
            source.run("CLIENT", "PAUSE", _PAUSE, "WRITE")
            self._wait_for_last_byte(began + _CATCH_UP)
            self._compare(began + _PAUSE / 1000)
        except BaseException:
            self._unpause()
            raise
        with _uninterrupted():
            try:
                self._fence()
                self._wait_for_last_byte(time.monotonic() + _LAST_WAIT)
                self._promote()
                self.seconds = time.monotonic() - began
            finally:
                if self.is_promoted is False:
                    self._lift_fence()
                if not (self.is_fenced and self.fences_by_pause):
                    self._unpause()
            self._target.forget_source()

    def state_of_source(self) -> str:
        """Once it is fenced."""
        if self.fences_by_pause:
            return (
                "The source allows no CONFIG SET, so it is left PAUSED: it serves reads, and its"
                " writers wait.\nWARNING: if that pause ends, by CLIENT UNPAUSE, a restart or a"
                " failover, the source will acknowledge writes that never reach the target. Move"
                " its clients, and then shut it down."
            )
        undo = " ".join(f"{name} {value}" for name, value in self._unfenced.items())
        lasting = "" if self._is_tenant else (
            "\nA restart of the source, or a failover to a replica of it, ends that refusal, and"
            " writes to it would then be lost. Move its clients, and then shut it down."
        )  # fmt: skip
        return (
            "The source keeps its data and serves reads, which grow stale. It refuses writes with"
            f" NOREPLICAS, also those that were waiting. `CONFIG SET {undo}` there undoes that."
            + lasting
        )

    def _settings_to_restore(self) -> Fields:
        """Empty if the source's settings cannot be changed."""
        source = self._source
        needed, max_lag = source.setting(MIN_REPLICAS), source.setting(_MAX_LAG)
        if needed is None or max_lag is None:
            return {}
        try:
            source.configure({MIN_REPLICAS: needed})
        except RefusedError:
            return {}
        self.is_fenced = needed == FENCE  # By a run that was killed half way.
        settings = {MIN_REPLICAS: "0" if self.is_fenced else needed}
        return settings | ({_MAX_LAG: "0"} if max_lag == "0" and not self._is_tenant else {})

    def _wait_for_last_byte(self, deadline: float) -> None:
        goal = None
        while time.monotonic() < deadline:
            goal = goal or self._final_position()
            if goal is not None:
                applied = applied_offset(self._target.own_info("replication"), goal)
                if applied is not None and applied >= int(goal["master_repl_offset"]):
                    return
            time.sleep(_GLANCE)
        raise TooSlowError(f"{self._target.name} did not get the source's last write in time")

    def _final_position(self) -> Fields | None:
        """A shardkv answers the pause while its workers may still be in the middle of writes."""
        if self._is_shardkv:
            self._source.touch(self._dbs)
            # A host cannot select its tenants' dbs, but INFO shows whether each worker answers.
            if any("state=" in line and "state=ready" not in line for line in self._shards()):
                return None
        position = self._source.info("replication")
        return None if "master_repl_offset_behind" in position else position

    def _shards(self) -> list[str]:
        return [] if self._is_tenant else [*self._source.info("shards").values()]

    def _compare(self, end_of_pause: float) -> None:
        sides = (self._source.info(), self._target.own_info())
        theirs, ours = ({f"db {db}": n for db, n in keys_by_db(i).items()} for i in sides)
        if int(sides[0].get("tenants", 0)):
            theirs["tenants"], ours["tenants"] = (int(i.get("tenants_keys", 0)) for i in sides)
        if time.monotonic() > end_of_pause:
            raise TooSlowError("the keys were not counted in time")
        differences = [
            f"{place} has {theirs.get(place, 0):,} there and {ours.get(place, 0):,} here"
            for place in sorted(theirs.keys() | ours.keys())
            if theirs.get(place, 0) != ours.get(place, 0)
        ]
        if differences:
            raise MigrationError(f"the counts of keys differ: {'; '.join(differences)}")
        self.keys = sum(theirs.values())

    def _fence(self) -> None:
        self.is_fenced = True
        if self.fences_by_pause:
            self._source.run("CLIENT", "PAUSE", _YEAR, "WRITE")
        else:
            values = {MIN_REPLICAS: FENCE, _MAX_LAG: "10"}
            self._source.configure({name: values[name] for name in self._unfenced})

    def _lift_fence(self) -> None:
        with contextlib.suppress(MigrationError):
            if self.fences_by_pause:
                self._source.run("CLIENT", "UNPAUSE")
            self._source.configure(self._unfenced)
            self.is_fenced = False

    def _promote(self) -> None:
        self._target.lift_fence()
        self.is_promoted = None
        try:
            self._target.promote()
        except RefusedError:
            self.is_promoted = False
            raise
        self.is_promoted = True

    def _unpause(self) -> None:
        with contextlib.suppress(MigrationError):  # The pause ends in a moment anyway.
            self._source.run("CLIENT", "UNPAUSE")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A signal must not leave the source fenced and the target read-only. It comes afterwards."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])

"""The replicator's event loop, which carries the streams once their links are up. A turn:

1. Reads every link and socket that is ready. A master's bytes go straight on to the workers, and
   a worker's report that it has applied them goes straight on as an ACK.
2. Merges the writes that have come from this server's processes.
3. Reviews the WAITs, which may add a GETACK.
4. Sends the replicas what is new, so a write and the GETACK for it travel together.

Handshakes, full syncs, timeouts and the supervisor's calls are trio tasks, which run between turns.
"""

from collections.abc import Callable, Sized
from time import monotonic, sleep
from typing import Any, Final, final

from shardkv.ipc.messages import AwaitReplicas, Gap, StopAwaiting, Writes
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.stream import Stream
from shardkv_supervisor.replicator.waits import Waits

_GLANCE: Final = 0.001  # Seconds between turns while writes wait to be merged.
_LINGER: Final = 0.02  # Seconds to wait for more input, before trio does the waiting.


@final
class Turns:
    def __init__(self, peers: Peers, on_lane_message: Callable[[int, Any], None]) -> None:
        self.streams: dict[bytes, Stream] = {}  # By scope.
        self.waits = Waits(peers, self.streams)
        self.nap = 0.0  # Seconds that should pass before the next turn.
        self.patience: float | None = None  # The next turn is due after so long without input.
        self._peers = peers
        self._on_lane_message = on_lane_message
        self._has_news = False  # Writes or WAITs, since the last merge began.
        peers.on_message = self._on_message

    def take_turns(self, seconds: float, woken_tasks: Sized) -> bool:
        """Run turns for up to so long, or until a task is woken. False if it fell idle first."""
        until = monotonic() + seconds
        while seconds > 0 and not woken_tasks:
            if self.nap:
                sleep(self.nap)
            patience = self.patience
            if not self.turn(min(seconds, _LINGER if patience is None else patience)):
                return False
            seconds = until - monotonic()
        return True

    def turn(self, timeout: float) -> bool:
        """False if nothing came within `timeout` seconds."""
        was_busy = self._peers.poll(timeout)
        if self._has_news or self.patience is not None or self.waits.has_unplaced:
            self._merge()
        else:
            self._pass_on()
        self.nap = self._peers.pace.end_turn()
        return was_busy

    def merge_now(self) -> None:
        """For a task that needs every write so far to be in the backlog."""
        self._merge()
        self._merge()

    def _merge(self) -> None:
        self._has_news = False
        horizon = self._peers.read()
        is_done = True
        for stream in self.streams.values():
            feed = stream.feed
            if feed is not None:
                stream.merge(horizon)
                is_done = is_done and feed.merged_until == horizon and feed.merge.is_empty()
        is_done = self._pass_on() and is_done
        # What came during the read may be stamped after the horizon, and needs only another look.
        self.patience = None if is_done else 0.0 if self._has_news else _GLANCE

    def _pass_on(self) -> bool:
        """False if some WAIT's writes are yet to be merged."""
        are_merged = self.waits.review()
        for stream in self.streams.values():
            if stream.has_grown:
                stream.announce()
        return are_merged

    def _on_message(self, source: int, message: Any) -> None:
        kind = type(message)
        if kind is Writes:
            writes: Writes = message
            self._has_news = self._peers.pace.had_writes = True
            stream = self._fed_by(writes.feed)
            if stream is not None:
                stream.add(source, writes)
        elif kind is AwaitReplicas:
            self._has_news = True
            self._peers.pace.note_wait()
            self.waits.add(source, message)
        elif kind is StopAwaiting:
            self.waits.remove(source, message.ticket)
        elif kind is Gap:
            stream = self._fed_by(message.feed)
            if stream is not None:
                stream.interrupt(message.cause)
        else:
            self._on_lane_message(source, message)

    def _fed_by(self, feed_id: int) -> Stream | None:
        for stream in self.streams.values():
            if stream.feed is not None and stream.feed.id == feed_id:
                return stream
        return None

"""The master's end of the link to one replica: the stream goes out, and ACKs come in.

Until the replica is online, it is resync.py that writes to the socket.
"""

import math
import os
from collections.abc import Callable
from time import monotonic
from typing import Final, final

from mypy_extensions import i64

from shardkv.net.poller import READABLE, WRITABLE
from shardkv.persistence.files import describe
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import as_int
from shardkv.protocol.parser import RequestParser
from shardkv_supervisor.replication.calls import SyncRequest
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.stream import Reader, Stream

_READ_SIZE: Final = 4096
_WRITES_PER_TURN: Final = 4

# The states, as INFO names them.
WAITING: Final = "wait_bgsave"
SENDING: Final = "send_bulk"
ONLINE: Final = "online"


@final
class Replica(Reader):
    def __init__(
        self,
        stream: Stream,
        peers: Peers,
        fd: int,
        request: SyncRequest,
        on_fresh: Callable[[], None],
    ) -> None:
        """`on_fresh` is called when it comes online, and when it has lagged and is heard again."""
        super().__init__(stream.offset)
        self.request = request
        self.state = WAITING
        self.acknowledged = -1
        self.synced = -1  # The offset that it has on disk.
        self.sending_since = math.inf  # When it last took bytes, if there are more for it.
        self.cause = ""  # Why it was dropped.
        self._stream = stream
        self._peers = peers
        self._fd = fd
        self._on_fresh = on_fresh
        self._on_drop: Callable[[], None] | None = None
        self._heard_at = monotonic()
        self._is_streaming = False
        self._waits_for_room = False
        self._parser = RequestParser()
        self._parser.trusted = False  # Which keeps its requests short.

    @property
    def lag(self) -> int:
        return int(monotonic() - self._heard_at)

    def open(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop
        self._peers.poller.register(self._fd, READABLE, self._on_ready)
        self._stream.readers.append(self)

    def go_online(self) -> None:
        if self._on_drop is not None:
            self.state = ONLINE
            self._heard_at = monotonic()
            self._is_streaming = True
            self._on_fresh()
            self.send()

    def drop(self, cause: str) -> None:
        on_drop = self._on_drop
        if on_drop is not None:
            self.cause = cause
            self._on_drop = None
            self._is_streaming = False
            on_drop()

    def close(self) -> None:
        self._peers.poller.unregister(self._fd)
        self._stream.remove_reader(self)

    def check_health(self) -> None:
        limit, now = self._peers.settings.repl_timeout, monotonic()
        acknowledges = self.state == ONLINE and not self.request.is_plain_sync
        if now - self.sending_since > limit or (acknowledges and now - self._heard_at > limit):
            self.drop(f"it has been silent for repl-timeout ({limit} s)")

    def send(self) -> None:
        if not self._waits_for_room:
            self._write()

    def _on_ready(self, ready: i64) -> None:
        if ready != WRITABLE:
            self._read_acks()
        if ready & WRITABLE:
            self._peers.pace.is_behind = True
            self._write()

    def _write(self) -> None:
        history = self._stream.history
        if history is None or not self._is_streaming:
            return
        try:
            for _ in range(_WRITES_PER_TURN):
                if self.offset >= history.end:
                    break
                data = history.backlog.view(self.offset, history.end - self.offset)
                self.offset += os.write(self._fd, data)
        except BlockingIOError:
            pass
        except OSError as error:
            self.drop(error.strerror or str(error))
        has_more = self.offset < history.end
        self.sending_since = monotonic() if has_more else math.inf
        if has_more != self._waits_for_room:
            self._waits_for_room = has_more
            self._peers.poller.modify(self._fd, READABLE | WRITABLE if has_more else READABLE)

    def _read_acks(self) -> None:
        parser = self._parser
        try:
            data = os.read(self._fd, _READ_SIZE)
            if not len(data):
                self.drop("it closed the connection")
                return
            has_lagged = self.lag > 0
            self._heard_at = monotonic()
            parser.feed(data)
            while self._on_drop is not None and parser.next():
                self._take(parser.name, parser.args)
            if has_lagged:
                self._on_fresh()
        except BlockingIOError:
            pass
        except (OSError, ReplyError) as error:
            self.drop(getattr(error, "strerror", None) or describe(error))

    def _take(self, name: bytes, args: list[bytes]) -> None:
        if name.lower() != b"replconf":
            return
        offset, synced = self._offset_after(b"ack", args), self._offset_after(b"fack", args)
        if self.state == ONLINE:
            self.acknowledged = max(self.acknowledged, offset)
            self.synced = max(self.synced, synced)
            if self._stream.is_frozen:
                self._stream.changed.unpark_all()

    def _offset_after(self, word: bytes, args: list[bytes]) -> int:
        """-1 if the word is not among the options."""
        for at in range(0, len(args) - 1, 2):
            if args[at].lower() == word:
                offset = as_int(args[at + 1])
                if offset is None or offset > self.offset:
                    raise ReplyError(b"it acknowledged an offset that it has not been sent")
                return offset
        return -1

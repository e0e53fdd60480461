"""Reading a master's stream into the backlog, in the replicator's turns."""

from typing import final

from mypy_extensions import i64

from shardkv.net.poller import READABLE
from shardkv.replication.backlog import Backlog
from shardkv_supervisor.replicator.dispatcher import Dispatcher
from shardkv_supervisor.replicator.master_socket import READ_SIZE, WOULD_BLOCK, MasterSocket
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.stream import Stream
from shardkv_supervisor.replicator.wakeup import Wakeup


@final
class Intake:
    """There is no dispatcher while the snapshot that precedes the stream is being loaded."""

    def __init__(
        self,
        master: MasterSocket,
        backlog: Backlog,
        dispatcher: Dispatcher | None,
        stream: Stream,
        peers: Peers,
    ) -> None:
        self.is_reading = False
        self.failure: OSError | EOFError | None = None
        self.stopped = Wakeup()  # It has failed, or the backlog has no more room.
        self._master = master
        self._backlog = backlog
        self._dispatcher = dispatcher
        self._stream = stream
        self._peers = peers

    def resume(self) -> None:
        """Read now and whenever there is more, if there is room."""
        if self.failure is None and self._has_room():
            if not self.is_reading:
                self.is_reading = True
                self._peers.poller.register(self._master.fd, READABLE, self._read)
            self._read(READABLE)

    def stop(self) -> None:
        if self.is_reading:
            self.is_reading = False
            self._peers.poller.unregister(self._master.fd)
            self.stopped.unpark_all()

    def _read(self, ready: i64) -> None:
        try:
            data = self._master.read()
        except WOULD_BLOCK:
            return
        except OSError as error:
            self._fail(error)
            return
        if not len(data):
            self._fail(EOFError())
            return
        self._peers.pace.had_writes = True
        if len(data) >= READ_SIZE:
            self._peers.pace.is_behind = True
        self._backlog.append(data)
        if self._dispatcher is not None:
            self._dispatcher.advance()
        if not self._has_room():
            self.stop()

    def _fail(self, failure: OSError | EOFError) -> None:
        self.failure = failure
        self.stop()

    def _has_room(self) -> bool:
        if not self._stream.lack_of_room(self._backlog):
            return True
        # If the backlog is one large unit, no wait would make room.
        return self._dispatcher is not None and self._dispatcher.is_hungry()

"""One scope's replication stream, as its replicas read it.

On a master, the stream is made here from a *feed*: the writes of all processes, merged. On a
replica it is the master's own bytes, which follower.py adds. A stream has no history until it has
had a replica or a master, so a server without either produces nothing.

Replicas can resync in part only while the history is unbroken. So whatever changes the data
without passing through the feed (a worker's death, a rollback, a restore) ends the history. The
next replica then starts another, with a full sync.
"""

from collections import Counter
from time import monotonic
from typing import Final, final

from shardkv.ipc.messages import Writes
from shardkv.persistence.files import describe
from shardkv.persistence.nameless_files import file_on_disk, room_on_disk
from shardkv.protocol.reply import encode_command
from shardkv.replication.backlog import Backlog
from shardkv.replication.merge import Merge
from shardkv.store.journal import EXEC, MULTI
from shardkv_supervisor.replication.calls import SET_ROLE
from shardkv_supervisor.replicator.history import NO_DB, History, new_id
from shardkv_supervisor.replicator.peers import SUPERVISOR, Peers, new_number
from shardkv_supervisor.replicator.wakeup import Wakeup

_MOST_UNMERGED: Final = 256 << 20
_MOST_WITHOUT_DISK: Final = 256 << 20
_TENANTS_SHARE: Final = 4  # A tenant's stream may spill this fraction of what the server's may.
_PING: Final = encode_command(b"PING")
_GETACK: Final = encode_command(b"REPLCONF", b"GETACK", b"*")


class Reader:
    def __init__(self, offset: int) -> None:
        self.offset = offset  # It needs the backlog from here on.

    def send(self) -> None:
        """The stream has grown."""
        raise NotImplementedError

    def drop(self, cause: str) -> None:
        raise NotImplementedError


@final
class Feed:
    def __init__(self, unmarked: set[int], writes_end: int) -> None:
        self.id = new_number()
        # Feeding may begin in the middle of a hold, and then a part of it never comes. So until a
        # source has marked a snapshot, its parts wait for nothing. No replica gets those bytes.
        self.unmarked = unmarked
        self.merge = Merge()
        self.marks: dict[bytes, int] = {}  # Their offsets, by barrier.
        self.merged_until = 0  # A stamp. Every earlier write that has arrived is in the backlog.
        self.writes_end = writes_end  # The offset after which there are only pings.


@final
class Stream:
    def __init__(self, scope: bytes, peers: Peers) -> None:
        self.scope = scope
        self.name = f"tenant {scope.decode()}: " if scope else ""  # For log lines.
        self.history: History | None = None
        self.feed: Feed | None = None
        self.readers: list[Reader] = []
        self.own_offset: int | None = None  # On a replica: the dispatcher needs it from here on.
        self.is_frozen = False  # For a failover or a stop: the offset must stand still.
        self.changed = Wakeup()  # Its history, marks or readers have, or an ACK has come.
        self.has_grown = False  # Since `announce`.
        self.syncs: Counter[str] = Counter()
        # A replica that is not shardkv must sync fully unless it is past this offset.
        self.foreign_floor = -1
        self._peers = peers
        self._idle_id = new_id()
        self._idle_offset = 0
        self._last_read_at = self._last_ping_at = monotonic()
        self._asked_at_offset = -1

    @property
    def id(self) -> bytes:
        return self._idle_id if self.history is None else self.history.id

    @property
    def offset(self) -> int:
        return self._idle_offset if self.history is None else self.history.end

    # Histories

    def set_role(self, **fields: object) -> None:
        self._peers.supervisor.tell(SET_ROLE, self.scope, fields)

    def begin_feed(self) -> Feed:
        """Start a new history. It is of use only from the first snapshot on."""
        self.replace_history(History.at(new_id(), self.offset, NO_DB), "")
        self.feed = Feed({SUPERVISOR, *self._peers.workers_of(self.scope)}, 0)
        self.set_role(feed=self.feed.id)
        return self.feed

    def continue_as_master(self) -> None:
        """Go on from the history under a new id. Call it before clients may write."""
        assert self.history is not None
        self.history.rename(new_id())
        self.history.db = NO_DB
        self.drop_readers("its master has a new replication id")
        self.feed = Feed(set(), self.offset)
        self._last_read_at = self._last_ping_at = monotonic()
        self.set_role(feed=self.feed.id)

    def end_feed(self) -> None:
        if self.feed is not None:
            self.feed = None
            self.set_role(feed=0)

    def replace_history(self, history: History | None, cause: str) -> None:
        self.drop_readers(cause)
        self.end_feed()
        if self.history is not None:
            self._idle_id, self._idle_offset = new_id(), self.history.end
            self.history.backlog.close()
        self.history = history
        self.foreign_floor = -1
        self._last_read_at = monotonic()
        self.changed.unpark_all()

    def interrupt(self, cause: str) -> None:
        """The data no longer follows from the feed."""
        if self.feed is not None:
            self.replace_history(None, f"{cause}, so it needs a full sync")

    def drop_readers(self, cause: str) -> None:
        for reader in self.readers.copy():
            reader.drop(cause)

    def remove_reader(self, reader: Reader) -> None:
        self.readers.remove(reader)
        self._last_read_at = monotonic()
        self.changed.unpark_all()

    # The feed

    def add(self, source: int, writes: Writes) -> None:
        assert self.feed is not None
        if writes.is_mark:
            self.feed.unmarked.discard(source)
        elif source in self.feed.unmarked:
            writes = writes._replace(barrier=b"")
        self.feed.merge.add(source, writes)
        if self.feed.merge.size - len(writes.data) > _MOST_UNMERGED:
            self.interrupt("a worker is stuck in the middle of work across workers")

    def merge(self, horizon: int) -> None:
        feed, history = self.feed, self.history
        assert feed is not None and history is not None
        began = history.end
        for parts in feed.merge.take(horizon):
            if parts[0].is_mark:
                feed.marks[parts[0].barrier] = history.end
                history.db = NO_DB
                self.changed.unpark_all()
            else:
                _append_work(history, parts)
        oldest = feed.merge.oldest_stamp()
        feed.merged_until = horizon if oldest is None else min(horizon, oldest - 1)
        if history.end != began:
            feed.writes_end = history.end
            self.has_grown = True

    def has_writes_before(self, stamp: int, tenant: bytes) -> bool:
        """Whether the backlog has all the earlier writes to that tenant, or else to the server."""
        if self.feed is None:
            return True
        return self.feed.merged_until >= stamp and not self._peers.is_withholding(tenant, stamp)

    def ask_for_acks(self, again: bool = False) -> None:
        """The request goes out with the next `announce`."""
        is_due = again or (self._asked_at_offset != self.offset and not self.is_frozen)
        if self.feed is not None and self.readers and is_due:
            self._append(_GETACK)
            self._asked_at_offset = self.offset

    def tick(self) -> None:
        settings, now = self._peers.settings, monotonic()
        if self.feed is not None and not self.readers:
            self._last_ping_at = now
            if 0 < settings.repl_backlog_ttl < now - self._last_read_at:
                self.replace_history(None, "")
        elif self.feed and now - self._last_ping_at >= settings.repl_ping_replica_period:
            self._last_ping_at = now
            if not self.is_frozen:
                self._append(_PING)
        self.announce()

    # The backlog

    def announce(self) -> None:
        """Send the readers what they lack."""
        self.has_grown = False
        for reader in self.readers:
            reader.send()
        self.trim()

    def trim(self) -> None:
        """Drop what nobody needs, and then the replicas that need more than may be kept."""
        while self.history is not None:
            backlog = self.history.backlog
            own = backlog.end if self.own_offset is None else self.own_offset
            needed, slowest = own, None
            for reader in self.readers:
                if reader.offset < needed:
                    needed, slowest = reader.offset, reader
            backlog.drop_before(min(needed, backlog.end - self._peers.settings.repl_backlog_size))
            cause = self.lack_of_room(backlog)
            if not cause or slowest is None:
                return
            slowest.offset = backlog.end
            slowest.drop(f"it is too far behind: {cause}")

    def lack_of_room(self, backlog: Backlog) -> str:
        """Move the backlog's old bytes to the disk. Returns the cause if it has too many."""
        settings = self._peers.settings
        excess = backlog.in_memory - settings.repl_backlog_size
        return "" if excess < 1 << 20 else self._spill(backlog, excess)

    def _spill(self, backlog: Backlog, excess: int) -> str:
        settings = self._peers.settings
        limit = settings.repl_backlog_disk_size // (_TENANTS_SHARE if self.scope else 1)
        try:
            if self._peers.keeps_off_disk(self.scope):
                cause = "a db is off, so the backlog stays in memory"
            elif backlog.on_disk + excess > limit:
                return "the backlog is at repl-backlog-disk-size"
            elif backlog.on_disk + excess > room_on_disk(settings.dir):
                cause = "the backlog would take over half of the disk's free space"
            else:
                backlog.spill(settings.repl_backlog_size, lambda: file_on_disk(settings.dir))
                return ""
        except OSError as error:
            cause = f"the backlog cannot be written: {describe(error)}"
        return cause if excess > _MOST_WITHOUT_DISK else ""

    def _append(self, data: bytes) -> None:
        assert self.history is not None
        self.history.backlog.append(data)
        self.history.end += len(data)
        self.has_grown = True


def _append_work(history: History, parts: list[Writes]) -> None:
    backlog = history.backlog
    parts = [part for part in parts if part.data]
    is_joined = bool(parts and parts[0].barrier)
    if is_joined:
        backlog.append(MULTI)
    for part in parts:
        if part.starts_multi:
            backlog.append(MULTI)
        if part.first_db != history.db and part.first_db != NO_DB:
            backlog.append(encode_command(b"SELECT", b"%d" % part.first_db))
        backlog.append(part.data)
        history.db = history.db if part.last_db == NO_DB else part.last_db
    if is_joined:
        backlog.append(EXEC)
    history.end = backlog.end

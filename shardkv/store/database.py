"""One db: its keys, and the bookkeeping that goes with reading and changing them.

Code outside `store` reaches keys only through this class and the value types. Expiry on lookup, hit
counts, access clocks, watches, blocked clients and keyspace events are handled here, so that no
handler has to remember them.

A deadline is an absolute expiry time in milliseconds, and a key is due once that has passed.
"""

from collections.abc import Iterator
from typing import Final, cast, final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.protocol.errors import WRONG_TYPE, ReplyError
from shardkv.protocol.reply import Reply
from shardkv.store.compression.compressor import (
    LARGEST_PAID_WRITE,
    SMALLEST_DB,
    STEP_EFFORT,
    Compressor,
    expand_whole,
)
from shardkv.store.compression.parts import NO_PARTS
from shardkv.store.compression.recoder import SHORTEST_PART
from shardkv.store.execution_context import AccessClock, ExecutionContext
from shardkv.store.journal import Journal
from shardkv.store.lazyfree import LazyFree
from shardkv.store.limits import Limits
from shardkv.store.observers import (
    EVICTED,
    EXPIRED,
    GENERIC,
    KEY_MISS,
    NEW_KEY,
    OVERWRITTEN,
    TYPE_CHANGED,
    KeyspaceObserver,
    Waiter,
    Watches,
)
from shardkv.store.prefetch import (
    AHEAD,
    FEWEST_BUCKETS,
    prefetch_buckets,
    prefetch_keys,
)
from shardkv.store.table.bucket import saved_by
from shardkv.store.table.table import Table
from shardkv.store.types.string.edited import String, Text
from shardkv.store.value import (
    EDITED_STRING,
    EVERYTHING,
    HASH,
    INLINE_LIMIT,
    MISSING,
    NO_DEADLINE,
    SET,
    STRING,
    ZSET,
    Entry,
    Value,
)

KEEP_DEADLINE: Final = -1
_FIELD_BUCKETS_PER_STEP: Final = 8
_LARGE_COLLECTION: Final = 4096  # The members of a smaller one stay in the CPU's cache anyway.
_REPLACEMENTS: Final = OVERWRITTEN | TYPE_CHANGED


@final
class DbStats:
    """One db's counters since the last CONFIG RESETSTAT."""

    def __init__(self) -> None:
        self.commands: i64 = 0
        self.hits: i64 = 0
        self.misses: i64 = 0
        self.expired: i64 = 0
        self.expired_fields: i64 = 0
        self.evicted: i64 = 0

    def is_used(self) -> bool:
        lookups = self.hits + self.misses
        return self.commands + lookups + self.expired + self.expired_fields + self.evicted > 0


@final
class ChangedDbs:
    """The dbs whose tables have changed since the keyspace last counted them.

    They are linked through `Database.next_changed`, so that joining the list allocates nothing.
    """

    def __init__(self) -> None:
        self.first: Database | None = None


@final
class Database:
    def __init__(
        self,
        index: i64,
        execution: ExecutionContext,
        limits: Limits,
        journal: Journal,
        lazyfree: LazyFree,
        observer: KeyspaceObserver,
        ready: list[tuple["Database", bytes]],
        changed_dbs: ChangedDbs,
    ) -> None:
        self.index = index
        self.tenant: i64 = 0  # The id of the tenant whose clients may use it, or 0 for the host.
        self.is_replica = False  # Only its master expires and evicts its keys.
        self.is_paused = False  # By its tenant. The server's pause is in `execution`.
        self.keeps_keys = False  # It neither expires nor evicts them, for either reason.
        self.table = Table()  # Only modules in `store` may use it.
        self.compresses = False
        self.compressor: Compressor | None = None  # Only a large db has one.
        self.limits = limits
        self.execution: Final = execution
        self.access = AccessClock(execution)
        self.stats = DbStats()
        self.watches = Watches()
        # The clients that are blocked on each key, oldest first.
        self.waiters: dict[bytes, dict[Waiter, None]] = {}
        self._journal: Final = journal
        self._lazyfree = lazyfree
        self.observer = observer
        self._ready = ready  # The keys that have changed and have blocked clients.
        self._changed_dbs = changed_dbs
        self.is_changed = False
        self.next_changed: Database | None = None
        self.counted: i64 = 0  # The table's footprint when the keyspace last counted it.
        self.counted_saving: i64 = 0

    def size(self) -> i64:
        return self.table.count

    def used_memory(self) -> i64:
        return self.table.footprint()

    def saved_memory(self) -> i64:
        """The bytes that compression saves."""
        return self.table.saved()

    def plain_size(self) -> i64:
        """What `used_memory` would be without compression."""
        return self.table.footprint() + self.table.saved()

    def keys_with_deadlines(self) -> i64:
        return self.table.deadline_count

    def keys_with_field_deadlines(self) -> i64:
        return self.table.slots.timed_values

    def mean_deadline(self) -> int:
        """The average over the keys that have a deadline, or 0 if none has."""
        table = self.table
        return int(table.deadline_sum / float(table.deadline_count)) if table.deadline_count else 0

    # Lookups for commands. If the running command is declared as one that reads, each lookup is a
    # read: it counts as a hit or a miss, and may update the key's access clock. In any other
    # command, `as_read` makes a single lookup a read.

    def exists(self, key: bytes) -> bool:
        return self._look_up(key, False, False)

    def touch(self, key: bytes) -> bool:
        """Update a key's access clock, even under CLIENT NO-TOUCH. False if it is missing."""
        if not self._look_up(key, False, True):
            return False
        self._note_read()
        return True

    def kind(self, key: bytes) -> i64:
        return self.table.kind() if self._look_up(key, False, False) else i64(MISSING)

    def deadline(self, key: bytes) -> i64:
        """Returns NO_DEADLINE for a key without one, and MISSING if there is no such key."""
        return self.table.deadline() if self._look_up(key, False, False) else i64(MISSING)

    def find(self, key: bytes, kind: i64, as_read: bool = False) -> bytes | Value | None:
        """A key's packed form or object, for its type's module to wrap. May raise WRONGTYPE."""
        return self._found_content(key, kind) if self._look_up(key, True, as_read) else None

    def string(self, key: bytes, as_read: bool = False) -> bytes | None:
        return self._found_string(key) if self._look_up(key, True, as_read) else None

    def reply_string(self, key: bytes, reply: Reply) -> None:
        """Send what `string` would return. A short one is copied straight from its record."""
        if not self._look_up(key, True, False):
            reply.null()
        elif self.table.is_inline_string():
            self.table.write_as_bulk(reply.buffer)
        else:
            reply.bulk(self._found_string(key))

    def string_as_stored(self, key: bytes, as_read: bool = False) -> String | None:
        """Like `string`, but an edited string is not copied. For commands that use a part of it."""
        return cast(String | None, self.find(key, STRING, as_read))

    def entry(self, key: bytes, touch: bool = True, as_read: bool = False) -> Entry | None:
        """A key of any type. Its content must not be edited or stored under a second key."""
        return self.table.entry() if self._look_up(key, touch, as_read) else None

    def clock(self, key: bytes) -> i64:
        """The key's access clock, which `self.access` can interpret, or MISSING."""
        return self.table.clock() if self._look_up(key, False, False) else i64(MISSING)

    # Lookups that never count as reads. Like the others, they delete a key that has expired.

    def peek(self, key: bytes) -> Entry | None:
        return self.table.entry() if self.is_live(key) else None

    def peek_kind(self, key: bytes) -> i64:
        return self.table.kind() if self.is_live(key) else i64(MISSING)

    def is_overdue(self, key: bytes) -> bool:
        """Whether the key has expired, but is still stored."""
        return not self.is_live(key) and self.table.find(key)

    def footprint(self, key: bytes) -> i64:
        return self.table.record_footprint() if self.is_live(key) else i64(MISSING)

    def saved_on(self, key: bytes) -> i64:
        """The bytes that compression saves on this key."""
        if not self.is_live(key):
            return 0
        if self.table.is_compressed():
            return saved_by(self.table.part())
        value = self.table.value()
        return i64(0) if value is None else value.parts.counted

    def is_edited_string(self, key: bytes) -> bool:
        return self.is_live(key) and self.table.stored_kind() == EDITED_STRING

    def is_live(self, key: bytes) -> bool:
        """Whether the key exists, after deleting it if it is due. It counts as no hit or miss.

        If it does exist, the table's cursor is left on it.
        """
        table = self.table
        if not table.find(key):
            return False
        if table.deadlines is None:
            return True
        if self.is_due(table.deadline()):
            if not self._keeps_due_keys():
                self.stats.expired += 1
                self._drop(key, EXPIRED, b"expired")
            return False
        if table.kind() == HASH:
            value = table.value()
            if value is None or self._keeps_due_keys():
                return True
            if self.is_due(value.next_deadline()):
                return self._expire_fields(key, value, EVERYTHING)
        return True

    def hides_due_keys(self) -> bool:
        """Whether expired keys and fields look gone but stay: on a replica, or during a pause."""
        return self.keeps_keys or self.execution.paused

    def is_due(self, deadline: i64) -> bool:
        return (
            deadline != NO_DEADLINE
            and deadline < self.execution.now
            and not self.execution.replaying
        )

    # Writing. Each of these counts the change, tells the observers and keeps snapshots right.

    def set_string(
        self, key: bytes, data: bytes, event: bytes = b"set", deadline: i64 = NO_DEADLINE
    ) -> None:
        self._put(key, STRING, data, deadline, event)
        self._announce(key, 1 << STRING, event, 1)

    def changed(self, key: bytes, value: Value, event: bytes, count: i64 = 1) -> None:
        """Store a new or edited value, keeping the key's deadline. An emptied value is deleted."""
        if value.is_gone():
            self._remove(key)
            self._announce(key, 1 << value.kind, event, count)
            self.notify(GENERIC, b"del", key)
        else:
            self._put_edited(key, value)
            self._announce(key, 1 << value.kind, event, count)

    def annotated(self, key: bytes, value: Value, event: bytes = b"", count: i64 = 1) -> None:
        """Like `changed`, for an edit to a stream's groups or counters.

        As in Redis, that does not spoil watches, invalidate client caches or wake blocked clients.
        """
        self._put_edited(key, value)
        self._journal.changes += count
        self.notify(1 << value.kind, event, key)

    def replace(self, key: bytes, value: Value, event: bytes) -> None:
        """Store a result over whatever the key held; an empty result deletes the key."""
        if value.is_gone():
            self.delete(key)
        else:
            self.announce_replacement(key, value.kind)
            self._put(key, value.kind, _content_of(value), NO_DEADLINE)
            self._announce(key, 1 << value.kind, event, 1)

    def place(self, key: bytes, entry: Entry, event: bytes) -> None:
        """Store an entry from another key, db or payload over whatever the key held."""
        content = entry.content
        if not isinstance(content, bytes):
            content = self._adopt(content)
        self.announce_replacement(key, entry.kind)
        self._put(key, entry.kind, content, entry.deadline)
        self._announce(key, GENERIC, event, 1)

    def take(self, key: bytes, event: bytes) -> Entry | None:
        """Remove a key in order to place it elsewhere."""
        if not self.is_live(key):
            return None
        entry = self.table.entry()
        self._note_change()
        self.table.remove(key)
        self._announce(key, GENERIC, event, 1)
        return entry

    def delete(self, key: bytes, event: bytes = b"del") -> bool:
        if not self.is_live(key):
            return False
        self._remove(key)
        self._announce(key, GENERIC, event, 1)
        return True

    def set_deadline(self, key: bytes, deadline: i64) -> None:
        """Give a key that exists an absolute deadline, or with NO_DEADLINE take it away."""
        table = self.table
        if table.find(key):
            self._put(key, table.stored_form(), table.stored_content(), deadline)
            self._announce(key, GENERIC, b"expire" if deadline else b"persist", 1)

    def set_clock(self, key: bytes, clock: i64) -> None:
        if self.table.find(key):
            self.table.set_clock(clock)

    def notify(self, event_class: i64, event: bytes, key: bytes) -> None:
        """Only publish a keyspace event. It is for a change that has more than one."""
        if self.observer.event_classes & event_class and len(event):
            self.observer.notify(self.index, event, key)

    def announce_replacement(self, key: bytes, kind: i64) -> None:
        """Call before a value of this kind is stored over whatever the key holds."""
        if self.observer.event_classes & _REPLACEMENTS and self.is_live(key):
            changes_type = self.table.kind() != kind
            self.notify(OVERWRITTEN, b"overwritten", key)
            if changes_type:
                self.notify(TYPE_CHANGED, b"type_changed", key)

    def evict(self, key: bytes) -> None:
        self.stats.evicted += 1
        self._drop(key, EVICTED, b"evicted")

    # The whole db. Watches, blocked clients and tracking clients are told of each replacement.

    def flush(self) -> None:
        self._journal.changes += self.table.count
        self.clear()

    def clear(self, at_once: bool = False) -> None:
        """Remove every key without counting changes. The memory is freed lazily by default."""
        old = self._exchange(Table())
        if not at_once:
            self._lazyfree.add_table(old)

    def swap_with(self, other: "Database") -> None:
        other._exchange(self._exchange(other.table))

    def take_keys_of(self, other: "Database") -> None:
        """Replace this db's keys with those of `other`, which is left empty."""
        self._lazyfree.add_table(self._exchange(other._exchange(Table())))

    def set_table(self, table: Table) -> None:
        """Only for modules in `store`. It tells nobody."""
        self.table = table
        self.compressor = None

    def announce_reload(self) -> None:
        """Tell whoever waits for a key, watches it or caches it that it may have changed."""
        self._exchange(self.table)

    def entries(self) -> list[Entry]:
        """Every stored key, including those that have expired."""
        return self._entries_in(0, self.table.bucket_count())

    def some_entries(self, cursor: i64) -> tuple[list[Entry], i64]:
        """The next few entries, and the next cursor, which is 0 at the start and at the end."""
        prefetch_buckets(self.table, cursor)
        buckets = self.table.bucket_count()
        stop = min(cursor + AHEAD, buckets)
        return self._entries_in(cursor, stop), stop if stop < buckets else i64(0)

    def set_role(self, is_replica: bool, is_paused: bool) -> None:
        self.is_replica, self.is_paused = is_replica, is_paused
        if self.keeps_keys != (is_replica or is_paused):
            self.keeps_keys = is_replica or is_paused
            self._note_change()

    def reserve(self, keys: i64) -> None:
        """Prepare an empty db for so many keys."""
        self.table.reserve(keys)

    def load(self, entry: Entry) -> bool:
        """Add a key without counting a change or sending events. False if it was there already."""
        self._note_change()
        content = entry.content
        if not isinstance(content, bytes):
            content = self._adopt(content)
        is_new = self.table.put(entry.key, content, entry.deadline, entry.kind, self.access.fresh())
        if not isinstance(content, bytes) or len(content) >= SHORTEST_PART:
            compressor = self.compressor_if_due()
            if compressor is not None:
                compressor.take_loaded(entry.key)
        return is_new

    def expire_some(self) -> bool:
        """Delete the due keys of one bucket, and some due fields. False when nothing is due."""
        keys = self.table.due_keys(self.execution.now)
        if keys is None:
            return False
        for key in keys:
            value = self.table.value() if self.table.find(key) else None
            if value is None or self.is_due(self.table.deadline()):
                self.is_live(key)
            else:
                self._expire_fields(key, value, _FIELD_BUCKETS_PER_STEP)
        return True

    # Compression

    def compressor_if_due(self, coming: i64 = 0) -> Compressor | None:
        """None unless this db compresses now. It is made when the db has grown large enough."""
        if not self.compresses or self.execution.defers_compression:
            return None
        if self.compressor is None and self.plain_size() + coming >= SMALLEST_DB:
            self.compressor = Compressor(self.table, self.access)
        return self.compressor

    def compress_some(self, takes_all: bool) -> bool:
        """Take a step, over the cold keys or over all. True if it paid."""
        compressor = self.compressor_if_due()
        if compressor is None:
            return False
        before = self.table.footprint()
        has_paid = compressor.step(takes_all)
        if self.table.footprint() != before:
            self._note_change()
        return has_paid

    def compress_for(self, written: i64) -> None:
        """Keep up with so many bytes of writes, where memory cannot wait for keys to go cold.

        It takes a few milliseconds at most, and so falls behind with a very large write.
        """
        compressor = self.compressor_if_due()
        if compressor is not None and compressor.pay_for(written):
            self._note_change()

    def compress_replayed(self, written: i64) -> None:
        """Like `compress_for`, but it takes as long as it needs to keep up."""
        while written > 0:
            self.compress_for(min(written, i64(LARGEST_PAID_WRITE)))
            written -= LARGEST_PAID_WRITE

    def compress_unfinished(self, value: Value) -> None:
        """Call it now and then while a collection is being built, which must then be loaded."""
        size = value.footprint()
        if size >= STEP_EFFORT and value.has_parts():
            compressor = self.compressor_if_due(size)
            if compressor is not None:
                compressor.take_unfinished(value)

    def compress_all(self) -> Iterator[None]:
        """One whole pass over every key, in steps."""
        compressor = self.compressor_if_due()
        if compressor is not None:
            compressor.note_change()
            while compressor.has_work() and not compressor.is_resting():
                self.compress_some(True)
                yield

    def drop_idle_compressor(self) -> bool:
        """Free the dictionary, with the samples in it, once the db is small again."""
        is_loading = self.compressor is not None and self.compressor.unfinished is not None
        if is_loading or self.plain_size() >= SMALLEST_DB // 2:
            return False
        self.compressor = self.table.parts.codec.dictionary = None
        return True

    # Prefetching

    def gains_from_prefetch(self) -> bool:
        return self.table.bucket_count() >= FEWEST_BUCKETS

    def prefetch(self, codes: vec[i64], count: i64) -> None:
        """Prefetch the keys that have the first `count` of these hash codes."""
        self.table.prefetch(codes, count)

    def prefetch_keys(self, keys: list[bytes], start: i64) -> None:
        """Prefetch up to AHEAD of the keys, from `start` on."""
        prefetch_keys(self.table, keys, start, 1)

    def large_collection(self, key: bytes) -> Value | None:
        """The key's hash, set or sorted set, if its members are worth prefetching."""
        value = self.table.value() if self.table.find(key) else None
        if value is None or (value.kind != HASH and value.kind != SET and value.kind != ZSET):
            return None
        return value if value.size() >= _LARGE_COLLECTION else None

    # Internals

    def _keeps_due_keys(self) -> bool:
        """A write that runs all the same does delete them, or its replay would find them."""
        return self.hides_due_keys() and not self.execution.writing

    def _exchange(self, table: Table) -> Table:
        """Put another table in place of this db's, and return the old one."""
        old = self.table
        self.set_table(table)
        self._note_change()
        for key in self.watches.by_key:
            if old.find(key) or table.find(key):
                self.watches.spoil(key)
        for key in self.waiters:
            self._ready.append((self, key))
        if self.observer.tracking:
            self.observer.invalidate_all(self.index)
        return old

    def _entries_in(self, first_bucket: i64, stop: i64) -> list[Entry]:
        table = self.table
        entries: list[Entry] = []
        for index in range(first_bucket, stop):
            table.enter(index)
            while table.advance():
                entries.append(table.entry())
        return entries

    def _note_change(self) -> None:
        """Have the keyspace recount this db. Call it for any change of size or of deadlines."""
        if not self.is_changed:
            self.is_changed = True
            self.next_changed = self._changed_dbs.first
            self._changed_dbs.first = self

    def _look_up(self, key: bytes, touch: bool, as_read: bool) -> bool:
        execution = self.execution
        if not self.is_live(key):
            if execution.reading or as_read:
                self.stats.misses += 1
                self.notify(KEY_MISS, b"keymiss", key)
            return False
        if execution.reading or as_read:
            self.stats.hits += 1
            if touch and execution.touching:
                self._note_read()
        return True

    def _found_content(self, key: bytes, kind: i64) -> bytes | Value:
        table = self.table
        if table.kind() != kind:
            raise ReplyError(WRONG_TYPE)
        content = table.content()
        if self.execution.writing and not isinstance(content, bytes):
            return self._unshare(key, content)
        return content

    def _found_string(self, key: bytes) -> bytes:
        content = self._found_content(key, STRING)
        return content if isinstance(content, bytes) else bytes(cast(Text, content).data)

    def _note_read(self) -> None:
        table = self.table
        if table.is_compressed() and self.compressor is not None and self.compressor.note_read():
            self._note_change()
        table.set_clock(self.access.after_read(table.clock()))

    def _adopt(self, value: Value) -> bytes | Value:
        """The content to store for a value that may come from another db."""
        if value.parts is not NO_PARTS and value.parts.codec is not self.table.parts.codec:
            expand_whole(value)
        return _content_of(value)

    def _expire_fields(self, key: bytes, value: Value, effort: i64) -> bool:
        value = self._unshare(key, value)
        fields = value.expire_parts(self.execution.now, effort)
        table = self.table
        gone = value.is_gone()
        if gone:
            self._remove(key)
        else:
            table.put(key, _content_of(value), table.deadline(), HASH, table.clock())
        if fields:
            self.stats.expired_fields += len(fields)
            self._journal.record_expiry(self.index, b"HDEL", [key] + fields)
            self._announce(key, 1 << HASH, b"hexpired", 0)
        if gone:
            self.notify(GENERIC, b"del", key)
        return table.find(key)

    def _unshare(self, key: bytes, value: Value) -> Value:
        table = self.table
        table.preserve()
        self._note_change()  # The caller is about to edit the value.
        if value.limits is not self.limits:  # It was loaded by another keyspace.
            value.limits = self.limits
        if value.shared:
            value = value.clone()
            table.put(key, value, table.deadline(), value.kind, table.clock())
            table.find(key)
        return value

    def _put(
        self, key: bytes, kind: i64, content: bytes | Value, deadline: i64, event: bytes = b""
    ) -> None:
        """Add or replace a record.

        `event` is given by string commands. Only "set" counts as overwriting; the others are edits.
        """
        table = self.table
        if table.find(key) and self.is_due(table.deadline()):
            self.is_live(key)
        self._note_change()
        if not table.find(key):
            table.put(key, content, max(deadline, i64(NO_DEADLINE)), kind, self.access.fresh())
            self.notify(NEW_KEY, b"new", key)
            return
        if self.observer.event_classes & _REPLACEMENTS and event == b"set":
            self.announce_replacement(key, kind)
        displaced = table.value()
        clock = self._clock_after_write()
        if deadline == KEEP_DEADLINE:
            deadline = table.deadline()
        table.put(key, content, deadline, kind, clock)
        if displaced is not None and displaced is not content:
            self._lazyfree.add_value(displaced)

    def _put_edited(self, key: bytes, value: Value) -> None:
        table = self.table
        kind = i64(EDITED_STRING) if value.kind == STRING else value.kind
        packed = _short_form(value)
        if packed is not None:
            self._put(key, kind, packed, KEEP_DEADLINE)
        elif table.reweigh(key, value) and table.stored_kind() == kind:
            self._note_change()
            table.set_clock(self._clock_after_write())
        else:
            self._put(key, kind, value, KEEP_DEADLINE)

    def _clock_after_write(self) -> i64:
        """The next access clock of the key under the cursor."""
        clock = self.table.clock()
        # If the command's lookups are reads, the lookup has updated the clock already.
        if self.execution.touching and not self.execution.reading:
            return self.access.touched(clock)
        return self.access.fresh() if self.access.by_writes else clock

    def _remove(self, key: bytes) -> None:
        if self.table.find(key):
            value = self.table.value()
            self._note_change()
            self.table.remove(key)
            if value is not None:
                self._lazyfree.add_value(value)

    def _drop(self, key: bytes, event_class: i64, event: bytes) -> None:
        """Delete a key that has expired or is evicted, and log that as a DEL."""
        self._remove(key)
        self._journal.record_expiry(self.index, b"DEL", [key])
        self._announce(key, event_class, event, 0)

    def _announce(self, key: bytes, event_class: i64, event: bytes, changes: i64) -> None:
        self._journal.changes += changes
        if len(self.watches.by_key):
            self.watches.spoil(key)
        if len(self.waiters) and key in self.waiters:
            self._ready.append((self, key))
        if self.observer.tracking:
            self.observer.invalidate(self.index, key, changes != 0)
        if self.observer.event_classes & event_class:  # This spares most writes a call.
            self.notify(event_class, event, key)


def _short_form(value: Value) -> bytes | None:
    packed = value.inline()
    return packed if packed is not None and len(packed) <= INLINE_LIMIT else None


def _content_of(value: Value) -> bytes | Value:
    packed = _short_form(value)
    return value if packed is None else packed

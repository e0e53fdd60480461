"""Sorted sets. A small one is a packed run; a large one is a table of scores and a tree of runs."""

import math
from typing import Final, cast, final

from librt.random import randrange
from librt.strings import BytesWriter, read_f64_le, write_f64_le
from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr

from shardkv.store.database import Database
from shardkv.store.limits import Limits
from shardkv.store.scan import scan_table
from shardkv.store.table.bulk_load import table_of
from shardkv.store.table.table import Table
from shardkv.store.types.packed import item_at, packed_size
from shardkv.store.types.set.indexed_set import distinct
from shardkv.store.types.survey import count_if_small
from shardkv.store.types.zset.rank_tree import RankTree
from shardkv.store.types.zset.scored_range import ScoredRange
from shardkv.store.types.zset.scored_run import (
    SCORE_SIZE,
    count_records,
    find_member,
    is_small_run,
    members_of,
    record_at,
    seek,
    skip_records,
    slice_records,
    unpack_records,
    with_record,
    without_record,
    without_records,
    write_record,
)
from shardkv.store.value import BYTES_OVERHEAD, ZSET, Value

_CHUNK: Final = 128
_OBJECT_BYTES: Final = 96
_INDEX_BYTES: Final = 1100  # The size of an empty table and tree.
_RECORD_OVERHEAD: Final = 4  # A record's share of the overhead of runs and nodes.
_next_after: Final = math.nextafter  # Bound once, to save a lookup in the module at each call.
_scratch: Final = BytesWriter()


@final
class _Index:
    """A large set: a table from member to score, and a tree in order of score."""

    def __init__(self, scores: Table, order: RankTree, record_bytes: i64) -> None:
        self.scores = scores
        self.order = order
        self.record_bytes = record_bytes

    def set_score(self, member: bytes, score: float) -> bool:
        """True if the member is new."""
        _scratch.truncate(0)
        write_f64_le(_scratch, score)
        added = self.scores.put(member, _scratch.getvalue())
        if added:
            self.record_bytes += SCORE_SIZE + packed_size(member)
        return added

    def forget(self, member: bytes) -> None:
        self.scores.remove(member)
        self.record_bytes -= SCORE_SIZE + packed_size(member)


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class SortedSet(Value):
    """Ranks count from 0 in ascending order.

    A range of ranks is half-open, and must be in bounds.
    """

    def __init__(self, limits: Limits, packed: bytes = b"") -> None:
        super().__init__(ZSET, limits)
        self._run = packed
        self._size: i64 = count_records(packed)
        self._index: _Index | None = None

    def size(self) -> i64:
        return self._size

    def footprint(self) -> i64:
        index = self._index
        if index is None:
            return _OBJECT_BYTES + BYTES_OVERHEAD + len(self._run)
        order = index.record_bytes + self._size * _RECORD_OVERHEAD
        return _OBJECT_BYTES + _INDEX_BYTES + index.scores.footprint() + order

    def clone(self) -> "SortedSet":
        twin = SortedSet(self.limits)
        twin._run = self._run
        twin._size = self._size
        index = self._index
        if index is not None:
            twin._index = _Index(index.scores.clone(), index.order.clone(), index.record_bytes)
        return twin

    def encoding(self) -> bytes:
        return b"listpack" if self._index is None else b"skiplist"

    def inline(self) -> bytes | None:
        return self._run if self._index is None else None

    def prefetch(self, codes: vec[i64], count: i64) -> None:
        if self._index is not None:
            self._index.scores.prefetch(codes, count)

    def free_part(self) -> bool:
        index = self._index
        return index is None or (index.scores.free_part([]) and index.order.free_part())

    # Reading

    def score(self, member: bytes) -> float | None:
        index = self._index
        if index is None:
            at = find_member(self._run, member)[0]
            return None if at < 0 else read_f64_le(self._run, at)
        return index.scores.score() if index.scores.find(member) else None

    def rank(self, member: bytes) -> i64:
        """-1 for a member that is not there."""
        if self._index is None:
            return find_member(self._run, member)[1]
        score = self.score(member)
        return i64(-1) if score is None else self._count_below(score, member)

    def score_rank(self, score: float, past: bool) -> i64:
        """How many members score less or, with `past`, no more."""
        if past:
            if score == math.inf:
                return self._size
            score = _next_after(score, math.inf)
        elif score == -math.inf:
            return 0
        return self._count_below(score, b"")

    def lex_rank(self, member: bytes, past: bool) -> i64:
        """How many members sort before `member` or, with `past`, not after it.

        It means something only where the members are in alphabetical order.
        """
        if self._size == 0:
            return 0
        if past:
            member += b"\0"
        score = self._score_at(0)
        if score == self._score_at(self._size - 1):
            return self._count_below(score, member)
        low: i64 = 0
        high = self._size
        while low < high:
            middle = (low + high) >> 1
            if self._member_at(middle) < member:
                low = middle + 1
            else:
                high = middle
        return low

    def records(self, start: i64, stop: i64) -> ScoredRange:
        return ScoredRange(self._run_between(start, stop), max(stop - start, i64(0)))

    def chunk(self, cursor: i64) -> tuple[ScoredRange, i64]:
        """The next few members, and the next cursor, which is 0 at the end."""
        stop = min(cursor + _CHUNK, self._size)
        return self.records(cursor, stop), stop if stop < self._size else i64(0)

    def scored_chunk(self, cursor: i64, members: list[bytes], scores: list[float]) -> i64:
        records, cursor = self.chunk(cursor)
        unpack_records(records.run, members, scores)
        return cursor

    def members(self) -> list[bytes]:
        return members_of(self._run_between(0, self._size))

    def random_member(self) -> bytes:
        return self._member_at(randrange(self._size))

    def scan(self, cursor: i64, count: i64, members: list[bytes], scores: list[float]) -> i64:
        """One step of ZSCAN. A small set comes whole."""
        if self._index is None:
            unpack_records(self._run, members, scores)
            return 0
        pairs: list[bytes] = []
        cursor = scan_table(self._index.scores, cursor, count, pairs, True)
        for at in range(0, len(pairs), 2):
            members.append(pairs[at])
            scores.append(read_f64_le(pairs[at + 1], 0))
        return cursor

    # Changing

    def reserve(self, count: i64) -> None:
        """Prepare an empty set for so many members."""
        if count > self.limits.zset_entries:
            self._expand(count)

    def put(self, member: bytes, score: float) -> bool:
        """True if the member is new."""
        old = self.score(member)
        if old is None:
            self.add(member, score)
        else:
            self.move(member, old, score)
        return old is None

    def add(self, member: bytes, score: float) -> None:
        """Add a member that is not there."""
        if self._index is None and not self._fits_packed(self._size + 1, len(member)):
            self._expand(self._size)
        self._insert(member, score)
        self._size += 1

    def move(self, member: bytes, old: float, new: float) -> None:
        """Change the score of a member that has the score `old`."""
        self._unlink(member, old)
        self._insert(member, new)

    def remove(self, member: bytes) -> bool:
        score = self.score(member)
        if score is None:
            return False
        self._unlink(member, score)
        if self._index is not None:
            self._index.forget(member)
        self._size -= 1
        return True

    def take(self, start: i64, stop: i64) -> ScoredRange:
        """Remove a range of ranks, and return it."""
        if start >= stop:
            return ScoredRange()
        run = self._run_between(start, stop)
        index = self._index
        if index is None:
            self._run = without_records(self._run, start, stop - start)
        else:
            index.order.cut(start, stop)
            at: i64 = 0
            while at < len(run):
                _score, member, at = record_at(run, at)
                index.forget(member)
        self._size -= stop - start
        return ScoredRange(run, stop - start)

    def adopt(self, records: bytes) -> bool:
        """Give an empty set these records from a file. False if they need `load` instead."""
        limits = self.limits
        count = count_if_small(records, limits.zset_entries, limits.zset_value, SCORE_SIZE, False)
        if count < 0 or self._index is not None or not is_small_run(records):
            return False
        self._run = records
        self._size = count
        return True

    def load(self, members: list[bytes], scores: list[float]) -> bool:
        """Add members from a file. False if one is a duplicate; the set must then be discarded."""
        count: i64 = len(members)
        index = self._index
        if (index is None and self._size) or not self._would_follow(members, scores):
            for at in range(count):  # noqa: SIM110 (a generator is slow when compiled)
                if not self.put(members[at], scores[at]):
                    return False
            return True
        out = BytesWriter()
        for at in range(count):
            write_record(out, scores[at], members[at])
            if index is not None and not index.set_score(members[at], scores[at]):
                return False
        if index is None:
            self.fill(out.getvalue())
            return len(distinct(members)) == count
        index.order.extend(out.getvalue(), count)
        self._size += count
        return True

    def fill(self, run: bytes) -> None:
        """Give a new set the records of a run, whose members are distinct."""
        self._run = run
        self._size = count_records(run)
        out = BytesWriter()
        at: i64 = 0
        while at < len(run):
            score, member, at = record_at(run, at)
            if not self._fits_packed(self._size, len(member)):
                self._expand(self._size)
                return
            write_record(out, _packed_score(score), member)
        self._run = out.getvalue()

    # Internals

    def _fits_packed(self, size: i64, longest: i64) -> bool:
        return size <= self.limits.zset_entries and longest <= self.limits.zset_value

    def _run_between(self, start: i64, stop: i64) -> bytes:
        if start >= stop:
            return b""
        index = self._index
        if index is None:
            return slice_records(self._run, self._size, start, stop - start)
        return index.order.records(start, stop)

    def _would_follow(self, members: list[bytes], scores: list[float]) -> bool:
        """Whether these members are in order, and sort after all those in the set."""
        last = self._size - 1
        score = self._score_at(last) if last >= 0 else -math.inf
        member = self._member_at(last) if last >= 0 else b""
        for at in range(i64(len(members))):
            if scores[at] < score or (scores[at] == score and members[at] < member):
                return False
            score = scores[at]
            member = members[at]
        return True

    def _count_below(self, score: float, member: bytes) -> i64:
        index = self._index
        if index is None:
            return seek(self._run, score, member)[1]
        return index.order.rank(score, member)

    def _locate(self, rank: i64) -> tuple[bytes, i64]:
        run = self._run
        if self._index is not None:
            run, rank = self._index.order.run_of_rank(rank)
        return run, skip_records(run, 0, rank)

    def _member_at(self, rank: i64) -> bytes:
        run, at = self._locate(rank)
        return item_at(run, at + SCORE_SIZE)

    def _score_at(self, rank: i64) -> float:
        run, at = self._locate(rank)
        return read_f64_le(run, at)

    def _insert(self, member: bytes, score: float) -> None:
        index = self._index
        if index is None:
            self._run = with_record(self._run, _packed_score(score), member)
        else:
            index.set_score(member, score)
            index.order.insert(score, member)

    def _unlink(self, member: bytes, score: float) -> None:
        """Remove a member from the run or tree, but not from the table of scores."""
        index = self._index
        if index is None:
            self._run = without_record(self._run, score, member)
        else:
            index.order.remove(score, member)

    def _expand(self, room: i64) -> None:
        """Convert a small set to a large one, with room for so many members."""
        run = self._run
        scores = table_of(run, self._size, SCORE_SIZE, room)
        self._index = _Index(scores, RankTree(run, self._size), len(run))
        self._run = b""


def _packed_score(score: float) -> float:
    """Redis's small sets keep whole scores as integers, and so lose the sign of a zero."""
    return 0.0 if score == 0.0 else score


def zset_of(limits: Limits, records: ScoredRange) -> SortedSet:
    """The members must be distinct and in order."""
    zset = SortedSet(limits)
    zset.fill(records.run)
    return zset


def as_zset(limits: Limits, content: bytes | Value) -> SortedSet:
    return SortedSet(limits, content) if isinstance(content, bytes) else cast(SortedSet, content)


def find_zset(db: Database, key: bytes) -> SortedSet | None:
    content = db.find(key, ZSET)
    return None if content is None else as_zset(db.limits, content)


def zset_or_new(db: Database, key: bytes) -> SortedSet:
    content = db.find(key, ZSET)
    return SortedSet(db.limits) if content is None else as_zset(db.limits, content)

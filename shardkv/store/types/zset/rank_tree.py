"""The order of a large sorted set: a B+ tree that counts records, with packed runs as leaves."""

from typing import Final, final

from librt.strings import read_f64_le
from librt.vecs import append, pop, vec
from mypy_extensions import i64

from shardkv.store.types.packed import bounds
from shardkv.store.types.zset.scored_run import (
    SCORE_SIZE,
    record_end,
    seek,
    shared_prefix,
    slice_records,
    sorts_before,
    with_record,
    without_record,
    without_records,
)

_RUN_RECORDS: Final = 48
_RUN_BYTES: Final = 4096
_WIDTH: Final = 32


@final
class _Node:
    """A row of slots, each with a run of records (in a leaf) or a child, and a count of records.

    A slot's fence is its separator key, a score and a member. It is above all records of the slots
    before it, and not above any of its own. The first slot's fence is never used.
    """

    def __init__(self, lowest: bool) -> None:
        self.lowest = lowest
        self.runs: list[bytes] = []
        self.children: list[_Node] = []
        self.sizes = vec[i64]()
        self.fence_scores = vec[float]()
        self.fence_members: list[bytes] = []

    def width(self) -> i64:
        return len(self.sizes)

    def size_before(self, slot: i64) -> i64:
        sizes = self.sizes
        total: i64 = 0
        for before in range(slot):
            total += sizes[before]
        return total

    def slot_for(self, score: float, member: bytes) -> i64:
        scores = self.fence_scores
        width: i64 = len(scores)
        low: i64 = 0
        span = width
        # Search by score alone first, which compiles to a loop with no branch to mispredict.
        while span > 1:
            half = span >> 1
            low += half * i64(scores[low + half] < score)
            span -= half
        high = width if low + 1 < width and scores[low + 1] == score else low
        while high - low > 1:
            middle = (low + high) >> 1
            if score < scores[middle] or sorts_before(
                member, 0, len(member), self.fence_members[middle]
            ):
                high = middle
            else:
                low = middle
        return low

    def slot_of_rank(self, rank: i64) -> tuple[i64, i64]:
        """The slot that holds a rank, and the rank within that slot."""
        sizes = self.sizes
        slot: i64 = 0
        while rank >= sizes[slot]:
            rank -= sizes[slot]
            slot += 1
        return slot, rank

    def insert(self, score: float, member: bytes) -> None:
        slot = self.slot_for(score, member)
        self.sizes[slot] += 1
        if self.lowest:
            self.runs[slot] = with_record(self.runs[slot], score, member)
        else:
            self.children[slot].insert(score, member)
        self.divide(slot)

    def extend(self, run: bytes, size: i64) -> None:
        slot = self.width() - 1
        self.sizes[slot] += size
        if self.lowest:
            self.runs[slot] = self.runs[slot] + run
        else:
            self.children[slot].extend(run, size)
        self.divide(slot)

    def remove(self, score: float, member: bytes) -> None:
        slot = self.slot_for(score, member)
        self.sizes[slot] -= 1
        if self.sizes[slot] == 0:
            self._close(slot)
        elif self.lowest:
            self.runs[slot] = without_record(self.runs[slot], score, member)
        else:
            self.children[slot].remove(score, member)
        self._join_neighbours(slot)

    def read(self, start: i64, count: i64, runs: list[bytes]) -> None:
        slot, start = self.slot_of_rank(start)
        while count:
            part = min(count, self.sizes[slot] - start)
            if self.lowest:
                runs.append(slice_records(self.runs[slot], self.sizes[slot], start, part))
            else:
                self.children[slot].read(start, part, runs)
            count -= part
            start = 0
            slot += 1

    def cut(self, start: i64, count: i64) -> None:
        first, start = self.slot_of_rank(start)
        slot = first
        while count:
            part = min(count, self.sizes[slot] - start)
            if part == self.sizes[slot]:
                self._close(slot)
            else:
                self.sizes[slot] -= part
                if self.lowest:
                    self.runs[slot] = without_records(self.runs[slot], start, part)
                else:
                    self.children[slot].cut(start, part)
                slot += 1
            count -= part
            start = 0
        self._join_neighbours(first)

    def divide(self, slot: i64) -> None:
        """Split a slot's run or child into several, if it has grown too large."""
        if self.lowest:
            if self.sizes[slot] > _RUN_RECORDS or len(self.runs[slot]) > _RUN_BYTES:
                self._divide_run(slot)
        elif self.children[slot].width() > _WIDTH:
            self._divide_child(slot)

    def open(self, slot: i64, size: i64, score: float, member: bytes) -> None:
        """Add a slot. The caller adds its run or child."""
        sizes = self.sizes = append(self.sizes, size)
        scores = self.fence_scores = append(self.fence_scores, score)
        for at in range(self.width() - 1, slot, -1):
            sizes[at] = sizes[at - 1]
            scores[at] = scores[at - 1]
        sizes[slot] = size
        scores[slot] = score
        self.fence_members.insert(slot, member)

    def clone(self) -> "_Node":
        twin = _Node(self.lowest)
        twin._adopt(self, 0, self.width())
        twin.children = [child.clone() for child in self.children]
        return twin

    def free_part(self) -> bool:
        if self.lowest or not self.children or self.children[-1].lowest:
            return True
        if self.children[-1].free_part():
            self.children.pop()
        return False

    def _close(self, slot: i64) -> None:
        self.sizes = pop(self.sizes, slot)[0]
        self.fence_scores = pop(self.fence_scores, slot)[0]
        self.fence_members.pop(slot)
        if self.lowest:
            self.runs.pop(slot)
        else:
            self.children.pop(slot)

    def _adopt(self, source: "_Node", start: i64, stop: i64) -> None:
        for slot in range(start, stop):
            score = source.fence_scores[slot]
            self.open(self.width(), source.sizes[slot], score, source.fence_members[slot])
            if self.lowest:
                self.runs.append(source.runs[slot])
            else:
                self.children.append(source.children[slot])

    def _divide_run(self, slot: i64) -> None:
        run = self.runs[slot]
        start: i64 = 0
        while True:
            last = start
            end = record_end(run, start)
            size: i64 = 1
            while end < len(run) and size <= _RUN_RECORDS // 2:
                following = record_end(run, end)
                if following - start > _RUN_BYTES * 2 // 3:
                    break
                last = end
                end = following
                size += 1
            self.runs[slot] = run[start:end]
            self.sizes[slot] = size
            if end == len(run):
                return
            slot += 1
            self.open(slot, 0, read_f64_le(run, end), _fence_member(run, last, end))
            self.runs.insert(slot, b"")
            start = end

    def _divide_child(self, slot: i64) -> None:
        child = self.children[slot]
        width = child.width()
        pieces = width // _WIDTH + 1
        for number in range(pieces):
            piece = _Node(child.lowest)
            piece._adopt(child, width * number // pieces, width * (number + 1) // pieces)
            size = piece.size_before(piece.width())
            if number == 0:
                self.sizes[slot] = size
                self.children[slot] = piece
            else:
                self.open(slot + number, size, piece.fence_scores[0], piece.fence_members[0])
                self.children.insert(slot + number, piece)

    def _join_neighbours(self, slot: i64) -> None:
        if slot < self.width():
            if self.lowest and self.sizes[slot] > _RUN_RECORDS // 2:
                return
            if not self.lowest and self.children[slot].width() > _WIDTH // 2:
                return
        self._join_if_thin(slot)
        self._join_if_thin(slot - 1)

    def _join_if_thin(self, slot: i64) -> None:
        """Merge a slot with the next if together they would be at most half full."""
        after = slot + 1
        if slot < 0 or after >= self.width():
            return
        size = self.sizes[slot] + self.sizes[after]
        if self.lowest:
            if size > _RUN_RECORDS // 2:
                return
            if len(self.runs[slot]) + len(self.runs[after]) > _RUN_BYTES // 2:
                return
            self.runs[slot] = self.runs[slot] + self.runs[after]
        else:
            left = self.children[slot]
            right = self.children[after]
            if left.width() + right.width() > _WIDTH // 2:
                return
            right.fence_scores[0] = self.fence_scores[after]
            right.fence_members[0] = self.fence_members[after]
            left._adopt(right, 0, right.width())
        self.sizes[slot] = size
        self._close(after)


def _lowest_node(run: bytes, size: i64) -> _Node:
    node = _Node(True)
    node.open(0, size, 0.0, b"")
    node.runs.append(run)
    node.divide(0)
    return node


def _fence_member(run: bytes, before: i64, at: i64) -> bytes:
    """The shortest member that, with the score at `at`, separates two adjacent records."""
    if read_f64_le(run, before) != read_f64_le(run, at):
        return b""
    start, end = bounds(run, at + SCORE_SIZE)
    member = run[start:end]
    start, end = bounds(run, before + SCORE_SIZE)
    return member[: shared_prefix(run, start, end, member) + 1]


@final
class RankTree:
    """Ranks count from 0, and ranges of them are half-open and within the tree."""

    def __init__(self, run: bytes = b"", size: i64 = 0) -> None:
        self._root = _lowest_node(run, size)
        self._grow()

    def rank(self, score: float, member: bytes) -> i64:
        """How many records sort before this score and member."""
        node = self._root
        rank: i64 = 0
        while True:
            slot = node.slot_for(score, member)
            rank += node.size_before(slot)
            if node.lowest:
                return rank + seek(node.runs[slot], score, member)[1]
            node = node.children[slot]

    def run_of_rank(self, rank: i64) -> tuple[bytes, i64]:
        """The run that holds a rank, and the rank within that run."""
        node = self._root
        while True:
            slot, rank = node.slot_of_rank(rank)
            if node.lowest:
                return node.runs[slot], rank
            node = node.children[slot]

    def records(self, start: i64, stop: i64) -> bytes:
        runs: list[bytes] = []
        self._root.read(start, stop - start, runs)
        return runs[0] if len(runs) == 1 else b"".join(runs)

    def insert(self, score: float, member: bytes) -> None:
        self._root.insert(score, member)
        self._grow()

    def extend(self, run: bytes, size: i64) -> None:
        """Append records that sort after all those in the tree."""
        self._root.extend(run, size)
        self._grow()

    def remove(self, score: float, member: bytes) -> None:
        """The record must be there."""
        self._root.remove(score, member)
        self._shrink()

    def cut(self, start: i64, stop: i64) -> None:
        self._root.cut(start, stop - start)
        self._shrink()

    def clone(self) -> "RankTree":
        twin = RankTree()
        twin._root = self._root.clone()
        return twin

    def free_part(self) -> bool:
        """Free a part of a discarded tree. True once little is left."""
        return self._root.free_part()

    def _grow(self) -> None:
        while self._root.width() > _WIDTH:
            root = _Node(False)
            root.open(0, 0, 0.0, b"")
            root.children.append(self._root)
            root.divide(0)
            self._root = root

    def _shrink(self) -> None:
        while len(self._root.children) == 1:
            self._root = self._root.children[0]
        if self._root.width() == 0:
            self._root = _lowest_node(b"", 0)

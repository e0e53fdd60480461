"""Some members with their scores, as commands get them from a sorted set and give them to one.

They stay packed as in scored_run.py, so a range of any size takes no object for each member.
"""

from typing import Final, final

from librt.strings import BytesWriter, read_f64_le
from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr

from shardkv.protocol.reply import Reply
from shardkv.store.types.packed import bounds, write_span, write_span_as_bulk
from shardkv.store.types.zset.scored_run import (
    SCORE_SIZE,
    in_order,
    members_of,
    record_offsets,
    write_record,
)

_LONG_MEMBER: Final = 256


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class ScoredRange:
    """It is also a cursor: `advance` and `move_to` choose the current member."""

    def __init__(self, run: bytes = b"", size: i64 = 0) -> None:
        self.run = run  # Only modules in `store` may read it.
        self.size = size
        self._record: i64 = 0  # Where the current record starts.
        self._start: i64 = 0  # Where its member starts and ends.
        self._end: i64 = 0

    def members(self) -> list[bytes]:
        return members_of(self.run)

    def in_order(self) -> "ScoredRange":
        """The same members, sorted as a sorted set has them."""
        return ScoredRange(in_order(self.run), self.size)

    def positions(self) -> vec[i64]:
        """A handle on each member in turn, for `move_to`."""
        return record_offsets(self.run)

    def move_to(self, position: i64) -> None:
        self._record = position
        self._start, self._end = bounds(self.run, position + SCORE_SIZE)

    def advance(self) -> bool:
        """Move to the next member, or at first to the first one. False at the end."""
        if self._end == len(self.run):
            return False
        self.move_to(self._end)
        return True

    def score(self) -> float:
        return read_f64_le(self.run, self._record)

    def score_at(self, position: i64) -> float:
        return read_f64_le(self.run, position)

    def member(self) -> bytes:
        return self.run[self._start : self._end]

    def reply_member(self, reply: Reply) -> None:
        if self._end - self._start < _LONG_MEMBER:
            write_span_as_bulk(reply.buffer, self.run, self._start, self._end)
        else:
            reply.bulk(self.member())  # This avoids copying a large one into the buffer.


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class RangeBuilder:
    """Collects members in any order."""

    def __init__(self) -> None:
        self.size: i64 = 0
        self._out = BytesWriter()

    def add(self, score: float, member: bytes) -> None:
        write_record(self._out, score, member)
        self.size += 1

    def add_current(self, source: ScoredRange) -> None:
        """Add the current member of a range, with its score."""
        write_span(self._out, source.run, source._record, source._end)
        self.size += 1

    def build(self) -> ScoredRange:
        return ScoredRange(self._out.getvalue(), self.size)

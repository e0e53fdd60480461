"""Some members with their scores, as commands get them from a sorted set and give them to one.

They stay packed as in scored_run.py, so a range of any size takes no object for each member.
"""

from typing import Final, final

from librt.strings import BytesWriter, read_f64_le
from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr

from shardkv.protocol.reply import Reply
from shardkv.store.types.packed import bounds, write_span_as_bulk
from shardkv.store.types.zset.scored_run import (
    SCORE_SIZE,
    in_order,
    members_of,
    record_at,
    record_offsets,
    write_record,
)

FIRST: Final = 0
_LONG_MEMBER: Final = 256


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class ScoredRange:
    """A member is named by its position, an opaque number. The first member's is FIRST."""

    def __init__(self, run: bytes = b"", size: i64 = 0) -> None:
        self.run = run  # Only modules in `store` may read it.
        self.size = size

    def members(self) -> list[bytes]:
        return members_of(self.run)

    def in_order(self) -> "ScoredRange":
        """The same members, sorted as a sorted set has them."""
        return ScoredRange(in_order(self.run), self.size)

    def positions(self) -> vec[i64]:
        return record_offsets(self.run)

    def score(self, position: i64) -> float:
        return read_f64_le(self.run, position)

    def read(self, position: i64) -> tuple[float, bytes, i64]:
        """A score, its member, and the next member's position."""
        return record_at(self.run, position)

    def reply_member(self, reply: Reply, position: i64) -> i64:
        """Send a member as a bulk string, and return the next member's position."""
        run = self.run
        start, end = bounds(run, position + SCORE_SIZE)
        if end - start < _LONG_MEMBER:
            write_span_as_bulk(reply.buffer, run, start, end)
        else:
            reply.bulk(run[start:end])  # This avoids copying a large one into the buffer.
        return end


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

    def build(self) -> ScoredRange:
        return ScoredRange(self._out.getvalue(), self.size)

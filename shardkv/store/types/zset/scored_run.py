"""Records of a score and a member, laid end to end in order of score, then member.

Such a sequence is called a run. A small sorted set is one run, and a large one is a tree of runs.
"""

import math
from typing import Final

from librt.strings import BytesWriter, read_f64_le, read_i64_le, write_f64_le
from librt.vecs import append, vec
from mypy_extensions import i64

from shardkv.protocol.compare import equal_at
from shardkv.protocol.spans import write_span
from shardkv.store.types.packed import bounds, item_at, write_item
from shardkv.store.types.zset.sort import ascending

SCORE_SIZE: Final = 8

_USUAL_RECORDS: Final = 48
_SCRATCH_LIMIT: Final = 65536
_scratch: Final = BytesWriter()


def write_record(out: BytesWriter, score: float, member: bytes) -> None:
    write_f64_le(out, score)
    write_item(out, member)


def record_at(run: bytes, at: i64) -> tuple[float, bytes, i64]:
    """The score and member of the record at `at`, and the offset of the next record."""
    start, end = bounds(run, at + SCORE_SIZE)
    return read_f64_le(run, at), run[start:end], end


def record_end(run: bytes, at: i64) -> i64:
    return bounds(run, at + SCORE_SIZE)[1]


def skip_records(run: bytes, at: i64, count: i64) -> i64:
    for _record in range(count):  # A loop variable named `_` would be boxed when compiled.
        at = record_end(run, at)
    return at


def count_records(run: bytes) -> i64:
    limit: i64 = len(run)
    at: i64 = 0
    count: i64 = 0
    while at < limit:
        at = record_end(run, at)
        count += 1
    return count


def record_offsets(run: bytes) -> vec[i64]:
    offsets = vec[i64](capacity=min(i64(len(run)) >> 3, i64(_USUAL_RECORDS)))
    at: i64 = 0
    while at < len(run):
        offsets = append(offsets, at)
        at = record_end(run, at)
    return offsets


def members_of(run: bytes) -> list[bytes]:
    members: list[bytes] = []
    at: i64 = 0
    while at < len(run):
        start, at = bounds(run, at + SCORE_SIZE)
        members.append(run[start:at])
    return members


def unpack_records(run: bytes, members: list[bytes], scores: list[float]) -> None:
    at: i64 = 0
    while at < len(run):
        score, member, at = record_at(run, at)
        members.append(member)
        scores.append(score)


def find_member(run: bytes, member: bytes) -> tuple[i64, i64]:
    """The offset and the rank of a member's record, or -1 for both."""
    size: i64 = len(member)
    limit: i64 = len(run)
    at: i64 = 0
    rank: i64 = 0
    while at < limit:
        start, end = bounds(run, at + SCORE_SIZE)
        if end - start == size and equal_at(run, start, member):
            return at, rank
        at = end
        rank += 1
    return -1, -1


def shared_prefix(data: bytes, start: i64, end: i64, member: bytes) -> i64:
    """How many leading bytes `data[start:end]` has in common with `member`."""
    limit = min(end - start, i64(len(member)))
    shared: i64 = 0
    while shared < limit and data[start + shared] == member[shared]:
        shared += 1
    return shared


def sorts_before(data: bytes, start: i64, end: i64, member: bytes) -> bool:
    """`data[start:end] < member`, without making a slice."""
    shared = shared_prefix(data, start, end, member)
    if shared == len(member):
        return False
    return start + shared == end or data[start + shared] < member[shared]


def seek(run: bytes, score: float, member: bytes) -> tuple[i64, i64]:
    """The offset and the rank of the first record that is not below this one."""
    limit: i64 = len(run)
    at: i64 = 0
    rank: i64 = 0
    while at < limit:
        own = read_f64_le(run, at)
        start, end = bounds(run, at + SCORE_SIZE)
        if own > score or (own == score and not sorts_before(run, start, end, member)):
            break
        at = end
        rank += 1
    return at, rank


def with_record(run: bytes, score: float, member: bytes) -> bytes:
    out = _copy_of(run, len(member))
    at = seek(run, score, member)[0]
    out.truncate(at)
    write_record(out, score, member)
    write_span(out, run, at, len(run))
    return out.getvalue()


def without_record(run: bytes, score: float, member: bytes) -> bytes:
    """The record must be there."""
    out = _copy_of(run, 0)
    at = seek(run, score, member)[0]
    out.truncate(at)
    write_span(out, run, record_end(run, at), len(run))
    return out.getvalue()


def without_records(run: bytes, start: i64, count: i64) -> bytes:
    """Leave out `count` records from rank `start` on."""
    at = skip_records(run, 0, start)
    rest = run[skip_records(run, at, count) :]
    return run[:at] + rest if at else rest


def slice_records(run: bytes, size: i64, start: i64, count: i64) -> bytes:
    """`count` records from rank `start` on, of the `size` that the run has."""
    if count == size:
        return run
    at = skip_records(run, 0, start)
    return run[at:] if start + count == size else run[at : skip_records(run, at, count)]


def in_order(records: bytes) -> bytes:
    """Sort records into a run."""
    offsets = record_offsets(records)
    scores = vec[float]([read_f64_le(records, at) for at in offsets])
    if _are_rising(scores):
        return records
    order = ascending(scores)
    size: i64 = len(order)
    out = BytesWriter()
    start: i64 = 0
    for end in range(i64(1), size + 1):
        if end < size and scores[order[end]] == scores[order[start]]:
            continue
        if end - start == 1:
            at = offsets[order[start]]
            write_span(out, records, at, record_end(records, at))
        else:
            _write_tied(out, records, [offsets[order[rank]] for rank in range(start, end)])
        start = end
    return out.getvalue()


def is_small_run(records: bytes) -> bool:
    """Whether records are in order, and have no score that a small set cannot: NaN or -0.0."""
    last = -math.inf
    last_start: i64 = 0
    at: i64 = 0
    while at < len(records):
        score = read_f64_le(records, at)
        start, end = bounds(records, at + SCORE_SIZE)
        if not score >= last or (score == 0.0 and read_i64_le(records, at) != 0):
            return False
        if at and score == last and not sorts_before(records, last_start, at, records[start:end]):
            return False
        last = score
        last_start = start
        at = end
    return True


def _are_rising(scores: vec[float]) -> bool:
    at: i64 = 1
    while at < len(scores) and scores[at - 1] < scores[at]:
        at += 1
    return at >= len(scores)


def _write_tied(out: BytesWriter, records: bytes, offsets: list[int]) -> None:
    """Write records of equal score in order of member.

    Each keeps its own score, because 0.0 and -0.0 are equal but not the same.
    """
    members = [item_at(records, at + SCORE_SIZE) for at in offsets]
    places = list(range(len(members)))
    places.sort(key=members.__getitem__)
    for place in places:
        write_record(out, read_f64_le(records, offsets[place]), members[place])


def _copy_of(run: bytes, growth: i64) -> BytesWriter:
    """Copy a run to a buffer.

    Call it before searching the run: the copy brings it into the CPU's cache faster than a search.
    """
    out = _scratch if len(run) + growth < _SCRATCH_LIMIT else BytesWriter()
    out.truncate(0)
    out.write(run)
    return out

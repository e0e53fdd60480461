"""How members and their scores are sent."""

from typing import Final

from librt.strings import read_f64_le
from mypy_extensions import i64

from shardkv.protocol.reply import Reply
from shardkv.store.types.packed import bounds, write_as_bulk
from shardkv.store.types.zset.scored_run import SCORE_SIZE, record_offsets

# What goes with each member.
BARE: Final = 0
SCORED: Final = 1  # its score follows it
PAIRED: Final = 2  # it is in an array with its score

_LONG_MEMBER: Final = 256


def range_form(reply: Reply, with_scores: bool) -> i64:
    if not with_scores:
        return BARE
    return PAIRED if reply.resp3 else SCORED


def reply_records(reply: Reply, run: bytes, form: i64, reverse: bool = False) -> None:
    offsets = record_offsets(run)
    count: i64 = len(offsets)
    reply.array(count * 2 if form == SCORED else count)
    for number in range(count):
        at = offsets[count - 1 - number if reverse else number]
        if form == PAIRED:
            reply.array(2)
        reply_member(reply, run, at)
        if form != BARE:
            reply.double(read_f64_le(run, at))


def reply_member(reply: Reply, run: bytes, at: i64) -> None:
    start, end = bounds(run, at + SCORE_SIZE)
    if end - start < _LONG_MEMBER:
        write_as_bulk(reply.buffer, run, at + SCORE_SIZE)
    else:
        reply.bulk(run[start:end])  # which keeps a large one out of the buffer


def reply_score(reply: Reply, score: float | None) -> None:
    if score is None:
        reply.null()
    else:
        reply.double(score)

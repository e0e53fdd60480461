"""How members and their scores are sent."""

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.protocol.reply import Reply
from shardkv.store.types.zset.scored_range import FIRST, ScoredRange

# What goes with each member.
BARE: Final = 0
SCORED: Final = 1  # Its score follows it.
PAIRED: Final = 2  # It is in an array with its score.

_NO_POSITIONS: Final = vec[i64]()


def range_form(reply: Reply, with_scores: bool) -> i64:
    if not with_scores:
        return BARE
    return PAIRED if reply.resp3 else SCORED


def reply_records(reply: Reply, records: ScoredRange, form: i64, reverse: bool = False) -> None:
    count = records.size
    reply.array(count * 2 if form == SCORED else count)
    reverse = reverse and count > 1
    positions = records.positions() if reverse else _NO_POSITIONS
    following: i64 = FIRST
    for number in range(count):
        at = positions[count - 1 - number] if reverse else following
        if form == PAIRED:
            reply.array(2)
        following = records.reply_member(reply, at)
        if form != BARE:
            reply.double(records.score(at))


def reply_score(reply: Reply, score: float | None) -> None:
    if score is None:
        reply.null()
    else:
        reply.double(score)

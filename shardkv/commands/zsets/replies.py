"""How members and their scores are sent."""

from typing import Final

from mypy_extensions import i64

from shardkv.protocol.reply import Reply
from shardkv.store.types.zset.scored_range import ScoredRange

# What goes with each member.
BARE: Final = 0
SCORED: Final = 1  # Its score follows it.
PAIRED: Final = 2  # It is in an array with its score.


def range_form(reply: Reply, with_scores: bool) -> i64:
    if not with_scores:
        return BARE
    return PAIRED if reply.resp3 else SCORED


def reply_records(reply: Reply, records: ScoredRange, form: i64, reverse: bool = False) -> None:
    count = records.size
    reply.array(count * 2 if form == SCORED else count)
    if reverse and count > 1:
        positions = records.positions()
        for number in range(count):
            records.move_to(positions[count - 1 - number])
            _reply_current(reply, records, form)
    else:
        while records.advance():
            _reply_current(reply, records, form)


def _reply_current(reply: Reply, records: ScoredRange, form: i64) -> None:
    if form == PAIRED:
        reply.array(2)
    records.reply_member(reply)
    if form != BARE:
        reply.double(records.score())


def reply_score(reply: Reply, score: float | None) -> None:
    if score is None:
        reply.null()
    else:
        reply.double(score)

"""How members and their scores are sent."""

from mypy_extensions import i64

from shardkv.protocol.reply import Reply


def reply_members(reply: Reply, members: list[bytes], scores: list[float] | None) -> None:
    """An array of members. Their scores, if given, are paired with them in RESP3 only."""
    if scores is None:
        reply.bulk_array(members)
    else:
        reply_scored(reply, members, scores, reply.resp3)


def reply_scored(reply: Reply, members: list[bytes], scores: list[float], paired: bool) -> None:
    count: i64 = len(members)
    reply.array(count if paired else count * 2)
    for at in range(count):
        if paired:
            reply.array(2)
        reply.bulk(members[at])
        reply.double(scores[at])


def reply_score(reply: Reply, score: float | None) -> None:
    if score is None:
        reply.null()
    else:
        reply.double(score)

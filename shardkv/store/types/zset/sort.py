"""Sorting by score, without an object for each score."""

from librt.vecs import vec
from mypy_extensions import i64


def ascending(scores: vec[float]) -> vec[i64]:
    """The indexes of the scores, lowest score first. The sort is stable."""
    size: i64 = len(scores)
    order = vec[i64]([0] * size)
    for place in range(size):
        order[place] = place
    spare = order[:]
    width: i64 = 1
    while width < size:
        start: i64 = 0
        while start + width < size:
            middle = start + width
            end = min(middle + width, size)
            if scores[order[middle]] < scores[order[middle - 1]]:
                _merge(scores, order, spare, start, middle, end)
            start = end
        width *= 2
    return order


def _merge(
    scores: vec[float], order: vec[i64], spare: vec[i64], start: i64, middle: i64, end: i64
) -> None:
    for at in range(start, middle):
        spare[at] = order[at]
    left = start
    right = middle
    while left < middle:
        if right < end and scores[order[right]] < scores[spare[left]]:
            order[start] = order[right]
            right += 1
        else:
            order[start] = spare[left]
            left += 1
        start += 1

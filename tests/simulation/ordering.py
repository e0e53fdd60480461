"""The search for one order of operations that explains what every client saw.

This is linearizability, with one more rule for pipelines: each connection's operations keep the
order in which they were sent.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Event:
    """An operation that took effect at one instant from `start` to `end`, or perhaps never."""

    start: float
    end: float
    attempts: list[Callable]  # each changes a model, and says whether that explains the reply
    is_certain: bool = True
    label: object = None


def unexplained(chains, model):
    """Nothing if an order exists. Otherwise the events at which the longest order got stuck.

    Each chain is a connection's events. The search is depth first over how far each chain has
    got, and never visits the same positions with the same model twice.
    """
    stack = [((0,) * len(chains), model)]
    visited = set()
    most_placed, stuck = -1, []
    while stack:
        positions, model = stack.pop()
        key = positions, frozenset(model.items())
        if key in visited:
            continue
        visited.add(key)
        rests = [chain[position:] for chain, position in zip(chains, positions, strict=True)]
        certain = [event for rest in rests for event in rest if event.is_certain]
        if not certain:
            return []
        horizon = min(event.end for event in certain)
        moves = [
            (event, number, positions[number] + offset + 1)
            for number, rest in enumerate(rests)
            for offset, event in enumerate(_front(rest))
            if event.start <= horizon
        ]
        if sum(positions) > most_placed:
            most_placed = sum(positions)
            stuck = [event for event, _, _ in moves if event.is_certain]
        # The last to be pushed is tried first: the certain event that ended soonest.
        moves.sort(key=lambda move: (move[0].is_certain, -move[0].end))
        for event, number, position in moves:
            after = list(positions)
            after[number] = position
            _drop_expired(chains, after, event.start)
            for attempt in event.attempts:
                changed = dict(model)
                if attempt(changed):
                    stack.append((tuple(after), changed))
    return stuck


def _front(events):
    """Those that may come next, since all before them may never have happened."""
    for event in events:
        yield event
        if event.is_certain:
            return


def _drop_expired(chains, positions, time):
    """An uncertain event that has not happened by its end never will."""
    for number, chain in enumerate(chains):
        while positions[number] < len(chain) and chain[positions[number]].end < time:
            positions[number] += 1

"""The search for one order of operations that explains what every client saw.

This is linearizability, with one more rule for pipelines: each connection's operations keep the
order in which they were sent.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

_MOST_STATES = 100_000  # a history that has an order needs far fewer
_COST_OF_A_GUESS = 4  # in events placed


@dataclass
class Event:
    """An operation that took effect at one instant from `start` to `end`, or perhaps never."""

    start: float
    end: float
    attempts: list[Callable]  # each changes a model, and says whether that explains the reply
    is_certain: bool = True
    writes: bool = True
    label: object = None


def unexplained(chains, model):
    """Nothing if there is an order. Otherwise the events at which the longest order got stuck.

    Each chain is a connection's events. A state of the search is a position in each chain, and a
    model. The next to be tried has placed the most certain events with the fewest uncertain ones.
    """
    horizons = [_earliest_ends(chain) for chain in chains]
    serials = itertools.count(step=-1)
    states = [(0, 0, 0, (0,) * len(chains), model)]
    visited = set()
    most_placed, stuck = -1, []
    while states:
        if len(visited) == _MOST_STATES:
            return [*stuck, Event(0, 0, [], label="(the search gave up, so an order may exist)")]
        cost, _, placed, positions, model = heapq.heappop(states)
        key = positions, frozenset(model.items())
        if key in visited:
            continue
        visited.add(key)
        horizon = min(ends[position] for ends, position in zip(horizons, positions, strict=True))
        if horizon == math.inf:
            return []
        moves = list(_moves(chains, positions, horizon))
        if placed > most_placed:
            most_placed, stuck = placed, [event for event, _ in moves if event.is_certain]
        for event, after, changed in _successors(moves, positions, model):
            price = -1 if event.is_certain else _COST_OF_A_GUESS
            state = cost + price, next(serials), placed + event.is_certain, after, changed
            heapq.heappush(states, state)
    return stuck


def _earliest_ends(chain):
    """For each position, the time by which some certain event from there on has happened."""
    ends = [event.end if event.is_certain else math.inf for event in reversed(chain)]
    return list(itertools.accumulate(ends, min, initial=math.inf))[::-1]


def _moves(chains, positions, horizon):
    """Each event that may come next, with the positions after it."""
    for number, chain in enumerate(chains):
        for position in range(positions[number], len(chain)):
            event = chain[position]
            if event.start <= horizon:
                after = list(positions)
                after[number] = position + 1
                yield event, tuple(_past_expired(chains, after, event.start))
            if event.is_certain:
                break


def _past_expired(chains, positions, time):
    """An uncertain event that has not happened by its end never will."""
    for chain, position in zip(chains, positions, strict=True):
        while position < len(chain) and chain[position].end < time:
            position += 1
        yield position


def _successors(moves, positions, model):
    successors = []
    for event, after in sorted(moves, key=lambda move: -move[0].end):
        for attempt in event.attempts:
            changed = dict(model)
            if attempt(changed) and (event.is_certain or changed != model):
                if not event.writes and sum(after) == sum(positions) + 1:
                    return [(event, after, changed)]  # a read that fits now rules out nothing
                successors.append((event, after, changed))
    return successors

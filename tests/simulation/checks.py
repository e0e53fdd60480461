"""The promises, checked at the end of each round. Mark a function `@check` to add one.

Others are checked as things happen: `Server` fails at any death or traceback that no fault asked
for, `Connection` at a hang, `faults.stick_a_worker` when a bystander is delayed, and
`tenants.Operator` when a tenant is lost or has the wrong keys.
"""

import itertools
from dataclasses import dataclass

from simulation.clients import History
from simulation.faults import Fault
from simulation.operations import show
from simulation.ordering import Event, unexplained

CHECKS = []
_IN_DOUBT = "may or may not have taken effect"
_FROM_A_SCRIPT = "on @user_script"
_REFUSALS_AFTER_A_DEATH = ("LOADING", "EXECABORT", "ERR A worker died", "ERR Aborted")
_REFUSALS_OF_A_NEW_WORKER = ("ERR The new worker did not start", "ERR The server is shutting down")


@dataclass
class Round:
    fault: Fault
    history: History
    model_before: dict
    model_after: dict  # as read from the server, once it had settled
    settled: float
    deaths: list  # the times at which the whole server was gone
    tenants_errors: list
    move_errors: list


def check(function):
    CHECKS.append(function)
    return function


@check
def only_faults_cause_errors(round):
    is_deadly = round.fault.is_deadly
    assert is_deadly or not round.history.lost_connections, "a connection was closed for no reason"
    for request in round.history.requests():
        allowed = request.operation.refusals + round.fault.refusals
        allowed += _REFUSALS_AFTER_A_DEATH if is_deadly else ()
        assert not request.error or request.error.startswith(allowed), f"wrong error: {request}"


@check
def only_faults_cause_errors_for_tenants(round):
    """TENANT DELETE counts the keys first, so it is refused while their worker is stuck."""
    allowed = ("BUSY That db's worker is not answering", *round.fault.refusals)
    if round.fault.is_deadly:
        allowed += (*_REFUSALS_AFTER_A_DEATH, *_REFUSALS_OF_A_NEW_WORKER, "closed")
    for error in round.tenants_errors:
        assert error.startswith(allowed), f"wrong error for a tenant: {error}"


@check
def only_faults_stop_moves(round):
    assert round.fault.is_deadly or not round.move_errors, f"a move failed: {round.move_errors}"


@check
def one_order_explains_all_replies(round):
    """This covers the order of replies, atomicity, durability and shared state.

    A refused request is left out, so the check also fails if it has changed anything.
    """
    chains = [
        [event for request in connection if (event := _event_of(request, round))]
        for connection in round.history.connections
    ]
    label = f"the data at the end, {show(round.model_after)}"
    audit = Event(round.settled, round.settled, [round.model_after.__eq__], label=label)
    stuck = unexplained([*filter(None, chains), [audit]], round.model_before)
    assert not stuck, "\n".join(
        [
            "no order of the operations explains the replies and the data",
            f"the data at the start: {show(round.model_before)}",
            str(round.history),
            "the longest order ends before:",
            *(f"  {event.label}" for event in stuck),
        ]
    )


def _event_of(request, round):
    operation = request.operation
    if request.is_answered and not request.error:
        if _may_have_read_an_undone_write(request, round):
            return None
        attempts = [lambda model: operation.effect(model) == request.reply]
        return Event(
            request.sent, request.answered, attempts, writes=operation.writes, label=request
        )
    has_begun = not request.is_answered or _FROM_A_SCRIPT in request.error
    effects = list(operation.half_way) if has_begun else []
    if operation.writes and (_IN_DOUBT in request.error or not request.is_answered):
        effects.append(operation.effect)
    if not effects:
        return None
    ends = [request.answered, round.settled, *(at for at in round.deaths if at >= request.sent)]
    attempts = [lambda model, effect=effect: [effect(model)] for effect in effects]
    return Event(request.sent, min(ends), attempts, is_certain=False)


def _may_have_read_an_undone_write(request, round):
    """A write that cannot be logged is taken back, but a read in the same turn may have seen it."""
    operation = request.operation
    if "MISCONF" not in round.fault.refusals or operation.has_written(request.reply):
        return False
    return any(
        other.sent <= request.answered and request.sent <= other.answered
        for other in round.history.requests()
        if other.error.startswith("MISCONF") or not other.is_answered
    )


@check
def messages_arrive_once_and_in_order(round):
    sent = [
        (number, request, message)
        for number, connection in enumerate(round.history.connections)
        for request in connection
        for message in request.operation.messages
    ]
    for subscriber in round.history.subscribers:
        places = {message: place for place, message in enumerate(subscriber.messages)}
        assert len(places) == len(subscriber.messages), f"repeats in {show(subscriber.messages)}"
        assert places.keys() <= {message for _, _, message in sent}, "a message was never sent"
        assert round.fault.is_deadly or not subscriber.was_cut_off, "a subscriber was cut off"
        acknowledged = [each for each in sent if each[1].is_answered and not each[1].error]
        for _, request, message in acknowledged:
            assert message in places or subscriber.was_cut_off, f"a message is lost: {request}"
        for first, second in itertools.product(acknowledged, sent):
            in_one_pipeline = first[0] == second[0] and sent.index(first) < sent.index(second)
            if second[2] in places and (in_one_pipeline or first[1].answered < second[1].sent):
                assert places.get(first[2], len(places)) < places[second[2]], (
                    f"{show(second[2])} overtook {show(first[2])}:\n{first[1]}\n{second[1]}"
                )

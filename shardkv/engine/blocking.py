"""Clients that wait for a key. A woken command is simply run again."""

import math
from collections.abc import Callable
from time import monotonic_ns
from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.call import Call
from shardkv.engine.client import RESUMES_WAIT
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import INT64_MAX, fits_int64, parse_float
from shardkv.store.observers import Waiter

FOREVER: Final = 0
_MOST_MILLISECONDS: Final = float(INT64_MAX)


@final
class Wait(Waiter):
    def __init__(self, call: Call, keys: list[bytes], kind: i64, wakes_on_delete: bool) -> None:
        self.call = call
        self.db = call.db
        self.keys = keys
        self.kind = kind
        self.wakes_on_delete = wakes_on_delete
        self.began = monotonic_ns()
        self.deadline = FOREVER
        self.timer = 0
        self.on_end: Callable[[], None] | None = None
        self.timeout_reply = b""  # The encoded reply on a timeout, if that is not a null array.

    def time_out(self) -> None:
        unblock(self.call, None)


def parse_timeout(call: Call, seconds: bytes) -> int:
    """The deadline that a timeout in seconds sets, or FOREVER."""
    milliseconds = parse_float(seconds, b"ERR timeout is not a float or out of range") * 1000.0
    if milliseconds > _MOST_MILLISECONDS:
        raise ReplyError(b"ERR timeout is out of range")
    return deadline_after(call, math.ceil(max(milliseconds, -1.0)))


def deadline_after(call: Call, milliseconds: int) -> int:
    now: int = call.db.execution.now
    if milliseconds < 0:
        raise ReplyError(b"ERR timeout is negative")
    if not fits_int64(now + milliseconds):
        raise ReplyError(b"ERR timeout is out of range")
    return now + milliseconds if milliseconds else FOREVER


def block(
    call: Call, keys: list[bytes], kind: i64, deadline: int, wakes_on_delete: bool = False
) -> bool:
    """Block until one of the keys holds a value of that kind. False inside MULTI or a script.

    A command that is run again and still finds nothing keeps its place and its deadline.
    """
    if not call.may_block:
        return False
    call.unserved = True
    if call.waiter is not None:
        return True
    wait = Wait(call, keys, kind, wakes_on_delete)
    if call.client.mode & RESUMES_WAIT:
        deadline = call.client.wait_deadline
    wait.deadline = deadline
    for key in keys:
        call.db.waiters.setdefault(key, {})[wait] = None
    if deadline != FOREVER:
        # Add a millisecond, because the clock is rounded down and no timeout may come early.
        wait.timer = call.context.timers.after(
            max(deadline + 1 - int(call.db.execution.now), 0), wait.time_out
        )
    call.waiter = wait
    return True


def stop_waiting(call: Call) -> None:
    wait = call.waiter
    if not isinstance(wait, Wait):
        return
    call.waiter = None
    call.context.timers.cancel(wait.timer)
    if wait.on_end is not None:
        wait.on_end()
        wait.on_end = None
    for key in wait.keys:
        queue = wait.db.waiters.get(key)
        if queue is not None:
            queue.pop(wait, None)
            if not queue:
                del wait.db.waiters[key]


def unblock(call: Call, error: bytes | None) -> None:
    """End a wait with an error or, if there is none, as a timeout."""
    wait = call.waiter
    stop_waiting(call)
    call.reply_start = call.reply.size()
    stats = call.namespace.stats
    stats.of(call.command.number).add(0.0)
    if error is None and isinstance(wait, Wait) and wait.timeout_reply:
        call.reply.raw(wait.timeout_reply)
    elif error is None:
        call.reply.null_array()
    else:
        stats.of(call.command.number).failed += 1
        stats.count_error(error)
        call.reply.error(error)
    call.resume()

"""LATENCY: the spikes of every process, and each command's histogram."""

import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from shardkv.commands.admin.per_namespace import PerNamespace, processes_of
from shardkv.commands.admin.server import ServerCall
from shardkv.commands.admin.stats_collector import PATIENCE, report_for
from shardkv.engine.command import ADMIN, ANY_TIME, NO_SCRIPT, OWN, SERVER
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import LATENCY_SPIKES
from shardkv.engine.registry import Family
from shardkv.engine.shared_state import LATENCY_RESET
from shardkv.engine.stats.histogram import count_within
from shardkv.engine.stats.slowlog import SPIKES_KEPT
from shardkv.protocol.errors import ReplyError

command = Family("server", scope=SERVER)

_FLAGS = ADMIN | NO_SCRIPT | ANY_TIME
_BAR_WIDTH = 50
_ADVICE = {
    b"command": "SLOWLOG GET names the commands. Each stalls only the dbs of its own worker.",
    b"fast-command": "These do little work, so the host is probably short of CPU, or swapping.",
    b"expire-cycle": "One step of expiry ran long, as when a very large value falls due.",
    b"eviction-cycle": "One step of eviction ran long, as when a very large value is evicted.",
    b"lazyfree-cycle": "Freeing deleted values ran long.",
    b"aof-write": "Appending to the log was slow. Check the disk, and appendfsync.",
}


@dataclass
class _Event:
    # Milliseconds of latency by Unix time, oldest first.
    spikes: dict[int, int] = field(default_factory=dict)
    worst: int = 0

    def merge(self, spikes: dict[int, int], worst: int) -> None:
        seconds = sorted(self.spikes.keys() | spikes.keys())[-SPIKES_KEPT:]
        self.spikes = {at: max(self.spikes.get(at, 0), spikes.get(at, 0)) for at in seconds}
        self.worst = max(self.worst, worst)


_events_of = PerNamespace[dict[bytes, _Event]](lambda server: {})


@LATENCY_SPIKES.implement
def _spikes(context: ServerContext, tenant: int) -> list[Any]:
    record = context.slowlog.of(tenant)
    return [[event, dict(at), record.worst[event]] for event, at in record.spikes.items()]


async def _gather(call: ServerCall) -> dict[bytes, _Event]:
    """A tenant has only the spikes of its own commands."""
    events = _events_of(call.server, call.tenant)
    answers = await call.server.broadcast(
        LATENCY_SPIKES, call.client.tenant, patience=PATIENCE, among=processes_of(call.tenant)
    )
    for answer in answers.values():
        for name, spikes, worst in answer:
            events.setdefault(name, _Event()).merge(spikes, worst)
    return events


@command(
    "LATENCY|LATEST",
    "Returns each event's last and worst spike.",
    arity=2,
    flags=_FLAGS,
    in_tenant=OWN,
)
async def latest(call: ServerCall) -> None:
    events = await _gather(call)
    call.reply.tree([[name, *max(e.spikes.items()), e.worst] for name, e in events.items()])


@command(
    "LATENCY|HISTORY event", "Returns an event's spikes.", arity=3, flags=_FLAGS, in_tenant=OWN
)
async def history(call: ServerCall) -> None:
    event = (await _gather(call)).get(call.args[1], _Event())
    call.reply.tree(list(event.spikes.items()))


@command(
    "LATENCY|RESET [event [event ...]]",
    "Forgets the spikes of some events, or of all.",
    arity=-2,
    flags=_FLAGS,
    in_tenant=OWN,
)
async def reset(call: ServerCall) -> None:
    events = await _gather(call)
    forgotten = [events.pop(name) for name in call.args[1:] or list(events) if name in events]
    call.server.share(LATENCY_RESET, b"", [call.client.tenant, call.args[1:]])
    call.reply.integer(len(forgotten))


@command(
    "LATENCY|GRAPH event", "Draws an event's spikes as text.", arity=3, flags=_FLAGS, in_tenant=OWN
)
async def graph(call: ServerCall) -> None:
    name = call.args[1]
    event = (await _gather(call)).get(name)
    if event is None:
        raise ReplyError(b"ERR No samples available for event '%b'" % name)
    high, low = max(event.spikes.values()), min(event.spikes.values())
    lines = [f"{name.decode()} - high {high} ms, low {low} ms (all time high {event.worst} ms)"]
    now = int(time.time())
    for second, spike in event.spikes.items():
        bar = "#" * max(spike * _BAR_WIDTH // max(high, 1), 1)
        lines.append(f"{now - second:>7}s ago {spike:>6} ms {bar}")
    call.reply.verbatim("\n".join([*lines, ""]).encode())


@command("LATENCY|DOCTOR", "Explains the spikes.", arity=2, flags=_FLAGS, in_tenant=OWN)
async def doctor(call: ServerCall) -> None:
    lines = [
        f"{name.decode()}: {len(event.spikes)} spikes, {statistics.mean(event.spikes.values()):.0f}"
        f" ms on average and {event.worst} ms at worst. {_ADVICE[name]}"
        for name, event in (await _gather(call)).items()
    ]
    threshold = call.server.shared.settings.latency_monitor_threshold
    if not threshold:
        who = "" if call.tenant is None else "the host's "
        lines.append(
            f"Spikes are recorded only after {who}CONFIG SET latency-monitor-threshold MS."
        )
    elif not lines:
        lines.append(f"Nothing has taken {threshold} ms or longer.")
    call.reply.verbatim("\n".join([*lines, ""]).encode())


@command(
    "LATENCY|HISTOGRAM [command [command ...]]",
    "Returns how many calls of each command took at most each power of two microseconds.",
    arity=-2,
    flags=_FLAGS,
    in_tenant=OWN,
)
async def histogram(call: ServerCall) -> None:
    asked = {name.lower() for name in call.args[1:]}
    histograms = (await report_for(call.server, call.tenant)).total.histograms
    call.reply.tree(
        {
            name: {"calls": counts.total(), "histogram_usec": _cumulative(counts)}
            for name, counts in histograms.items()
            if not asked or name in asked or name.partition(b"|")[0] in asked
        }
    )


def _cumulative(counts: dict[int, int]) -> dict[int, int]:
    steps: dict[int, int] = {}
    bound, reached, calls = 1, 0, sum(counts.values())
    while reached < calls:
        within = count_within(counts, bound)
        if within > reached:
            steps[bound] = reached = within
        bound *= 2
    return steps

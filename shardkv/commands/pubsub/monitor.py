"""MONITOR. engine/events/monitor_feed.py makes its lines."""

from typing import Final

from shardkv.engine.call import Call
from shardkv.engine.client import MONITORING
from shardkv.engine.command import ADMIN, ANY_TIME, NO_SCRIPT, OWN, PROXY
from shardkv.engine.registry import Family
from shardkv.protocol.errors import ReplyError

command: Final = Family("server", scope=PROXY)


@command(
    "MONITOR",
    "Streams the commands that the server runs.",
    arity=1,
    flags=ADMIN | NO_SCRIPT | ANY_TIME,
    in_tenant=OWN,
)
def monitor(call: Call) -> None:
    if not call.may_block:
        raise ReplyError(b"ERR MONITOR isn't allowed for DENY BLOCKING client")
    if not call.client.mode & MONITORING:
        call.client.mode |= MONITORING
        call.namespace.listeners.add_monitor(call.client.id)
        call.reply.ok()

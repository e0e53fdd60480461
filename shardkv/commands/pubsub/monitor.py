"""MONITOR: every process reports its commands, and the proxy puts them in order."""

from typing import Final

from librt.time import time

from shardkv.engine.access.authentication import may_hear_of_db, redacted
from shardkv.engine.call import Call
from shardkv.engine.client import MONITORING
from shardkv.engine.command import ADMIN, ANY_TIME, NO_SCRIPT, PROXY, SKIP_MONITOR
from shardkv.engine.context import MONITORED, ServerContext
from shardkv.engine.procedures import procedure
from shardkv.engine.registry import Family
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.words import quote

command: Final = Family("server", scope=PROXY)


@command(
    "MONITOR",
    "Streams the commands that the server runs.",
    arity=1,
    flags=ADMIN | NO_SCRIPT | ANY_TIME,
)
def monitor(call: Call) -> None:
    if not call.may_block:
        raise ReplyError(b"ERR MONITOR isn't allowed for DENY BLOCKING client")
    if not call.client.mode & MONITORING:
        call.client.mode |= MONITORING
        call.context.listeners.add_monitor(call.client.id)
        call.reply.ok()


def show_command(call: Call) -> None:
    """Tell the monitors of a command that has run, or has begun to wait."""
    if call.context.mode & MONITORED and not call.command.flags & (ADMIN | SKIP_MONITOR):
        _show(call)


def show_script(call: Call) -> None:
    """A script comes before its commands."""
    if call.context.mode & MONITORED:
        _show(call)


def _show(call: Call) -> None:
    client = call.client
    source = client.address
    if client.is_on_unix_socket():
        source = b"unix:" + source.removesuffix(b":0")
    words = b" ".join([quote(word) for word in [call.name] + redacted(call.command, call.args)])
    line = b"+%.6f [%d %b] %b\r\n" % (time(), client.db, source, words)
    call.context.emit("monitor", [call.dbs_told_of(), line])


@procedure("monitor")
def _deliver(context: ServerContext, dbs: list[int], line: bytes) -> None:
    for client_id in context.listeners.monitors:
        if all(may_hear_of_db(context, client_id, db) for db in dbs):
            context.push(client_id, line, line)

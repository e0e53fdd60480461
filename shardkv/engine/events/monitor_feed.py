"""The lines that MONITOR shows. Every process reports its commands, and the proxy orders them."""

from librt.time import time

from shardkv.engine.access.confinement import may_hear_of_db
from shardkv.engine.call import Call
from shardkv.engine.command import ADMIN, SKIP_MONITOR
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import MONITOR_LINE
from shardkv.protocol.words import quote


def show_command(call: Call) -> None:
    """Tell the monitors of a command that has run, or has begun to wait."""
    if call.namespace.is_monitored and not call.command.flags & (ADMIN | SKIP_MONITOR):
        _show(call)


def show_script(call: Call) -> None:
    """Tell the monitors of a script before it runs, so that it precedes its commands."""
    if call.namespace.is_monitored:
        _show(call)


def _show(call: Call) -> None:
    client = call.client
    source = client.address
    if client.is_on_unix_socket():
        source = b"unix:" + source.removesuffix(b":0")
    words = b" ".join([quote(word) for word in [call.name] + call.command.redacted(call.args)])
    line = b"+%.6f [%d %b] %b\r\n" % (
        time(),
        call.namespace.dbs.number_of(client.db),
        source,
        words,
    )
    call.context.events.emit(MONITOR_LINE, call.namespace.id, call.dbs_told_of(), line)


@MONITOR_LINE.implement
def _deliver(context: ServerContext, tenant: int, dbs: list[int], line: bytes) -> None:
    for client_id in context.namespaces.of(tenant).listeners.monitors:
        if all(may_hear_of_db(context, client_id, db) for db in dbs):
            context.clients.push(client_id, line, line)

"""Running a client's command of server scope."""

import logging

from shardkv.commands.admin.server import Server, ServerCall
from shardkv.commands.client import client_from
from shardkv.commands.command import Command
from shardkv.commands.table import resolve
from shardkv.net.messages import Answer, ServerCommand
from shardkv.protocol.errors import INTERNAL, ReplyError
from shardkv.protocol.reply import Reply
from shardkv_supervisor.child import Child

_log = logging.getLogger("shardkv")


async def run_server_command(
    server: Server, commands: dict[bytes, Command], asker: Child, request: ServerCommand
) -> None:
    client = client_from(request.client)
    reply = Reply(client.resp3)
    try:
        command = resolve(commands, request.name, request.args)
        assert command.handler is not None
        await command.handler(ServerCall(server, client, request.args, reply, request.nested))
    except Exception as error:
        if not isinstance(error, ReplyError):
            _log.exception("%s failed unexpectedly", client.last_command.decode())
        reply.take()
        reply.error(error.text if isinstance(error, ReplyError) else INTERNAL)
    asker.send(Answer(request.ticket, reply.take()))

"""Running a client's command of server scope."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from shardkv.commands.admin.server import Server, ServerCall, Transfer
from shardkv.config.tenant import HOST
from shardkv.engine.client import Client, client_from
from shardkv.engine.command import Command
from shardkv.engine.registry import resolve
from shardkv.engine.stats.origin import origin
from shardkv.ipc.messages import Answer, ServerCommand, SocketCommand
from shardkv.protocol.errors import (
    BUSY_FUNCTION,
    BUSY_SCRIPT,
    INTERNAL,
    WORKER_NOT_ANSWERING,
    ReplyError,
)
from shardkv.protocol.reply import Reply
from shardkv_supervisor.children.admission import Admission
from shardkv_supervisor.children.broadcasts import WAITING_WORKER
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.persistence.backup_socket import Transfers

_log = logging.getLogger("shardkv")


@contextmanager
def answering_failure(asker: Child, request: Any) -> Iterator[None]:
    """A request that fails, fails alone."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ReplyError):
            _log.exception("%s's %s failed unexpectedly", asker.name, type(request).__name__)
        if hasattr(request, "ticket"):
            text = error.text if isinstance(error, ReplyError) else INTERNAL
            asker.send(Answer(request.ticket, error=text))


async def run_server_command(
    server: Server,
    commands: dict[bytes, Command],
    admission: Admission,
    asker: Child,
    request: ServerCommand,
) -> None:
    if not request.nested:
        await admission.wait()
    WAITING_WORKER.set(asker if request.nested else None)
    asker.send(Answer(request.ticket, await _reply_to(server, commands, request, None)))


async def run_socket_command(
    server: Server,
    commands: dict[bytes, Command],
    transfers: Transfers,
    asker: Child,
    request: SocketCommand,
    fd: int,
) -> None:
    run = partial(_reply_to, server, commands, ServerCommand(*request, nested=False))
    client = client_from(request.client)
    asker.send(Answer(request.ticket, await transfers.serve(client, fd, run)))


async def _reply_to(
    server: Server,
    commands: dict[bytes, Command],
    request: ServerCommand,
    transfer: Transfer | None,
) -> bytes:
    client = client_from(request.client)
    reply = Reply(client.resp3)
    try:
        command = resolve(commands, request.name, request.args)
        assert command.handler is not None
        await command.handler(
            ServerCall(server, client, request.args, reply, request.nested, transfer)
        )
    except Exception as error:
        if not isinstance(error, ReplyError):
            name = client.last_command.decode()
            _log.exception("%s failed unexpectedly for %s", name, _label_of(server, client))
        reply.take()
        text = error.text if isinstance(error, ReplyError) else INTERNAL
        if client.tenant != HOST:
            text = _without_paths(text, Path(server.shared.settings.dir))
            if text in (BUSY_SCRIPT, BUSY_FUNCTION):
                text = WORKER_NOT_ANSWERING  # The script may be a neighbour's.
        reply.error(text)
    return reply.take()


def _without_paths(text: bytes, directory: Path) -> bytes:
    """A disk's failure reads "PATH: cause", and a tenant is not told where the host keeps files."""
    own, *parents = (re.escape(os.fsencode(path)) for path in (directory, *directory.parents))
    return re.sub(
        rb"(?<= )(%b)(?=: )" % b"|".join([own + b"[^:]*", *parents]), b"a data file", text
    )


def _label_of(server: Server, client: Client) -> str:
    name, db = "", int(client.db)
    for tenant in server.tenants.all():
        if tenant.id == client.tenant:
            name, db = tenant.name, tenant.dbs.index(db)
    return f"client {client.id} ({origin(name.encode(), db, client.user)})"

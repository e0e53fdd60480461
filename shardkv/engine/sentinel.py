"""Sentinel's connections, which ask about the whole server and so must depend on no one worker.

Sentinel never selects a db. Left to the usual rules, it would be lent to db 0's worker, take that
worker's slowness for the server's death, and be unable to demote a server that has lost it.
"""

import re
from typing import Final

from shardkv.engine.call import Call
from shardkv.engine.client import IN_MULTI, ON_TRIAL, SENTINEL, Client
from shardkv.engine.command import RUNS_QUEUE, SERVER
from shardkv.engine.registry import look_up
from shardkv.engine.watches import end_transaction
from shardkv.protocol.reply import encode_command

# The condition whose value is the error for Sentinel's PING.
UNFIT: Final = b"unfit"

_NAME: Final = re.compile(rb"sentinel-.{8}-cmd")


def set_name(client: Client, name: bytes) -> None:
    client.name = name
    client.mode &= ~SENTINEL
    if _NAME.fullmatch(name):
        client.mode |= SENTINEL


def is_reconfiguration(call: Call) -> bool:
    """Whether this is the EXEC of Sentinel's REPLICAOF, CONFIG REWRITE and CLIENT KILL."""
    client = call.client
    if client.mode & ~ON_TRIAL != SENTINEL | IN_MULTI or client.watched_dbs:
        return False
    return call.command.flags & RUNS_QUEUE != 0 and all(
        look_up(call.context.commands, words[0], words[1:]).scope == SERVER
        for words in client.queue
    )


def unroll_transaction(call: Call) -> bytes:
    """Begin EXEC's reply, and return the requests that must run next to complete it."""
    queue = call.client.queue
    end_transaction(call.context, call.client)
    call.namespace.stats.of(call.command.number).add(0.0)
    call.reply.array(len(queue))
    return b"".join([encode_command(words[0], *words[1:]) for words in queue])

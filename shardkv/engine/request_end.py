"""What follows a request besides its reply: CLIENT REPLY, CLIENT CACHING, and refusing HTTP."""

import logging
from typing import Final

from shardkv.engine.call import Call
from shardkv.engine.client import (
    CACHING_GIVEN,
    CLOSING,
    IN_MULTI,
    REPLY_OFF,
    REPLY_SKIP,
    REPLY_SKIP_NEXT,
    RESUMES_WAIT,
)
from shardkv.engine.command import PROXY, PUBSUB
from shardkv.engine.stats.origin import client_label

_log: Final = logging.getLogger("shardkv")
_PER_REQUEST: Final = REPLY_OFF | REPLY_SKIP | REPLY_SKIP_NEXT | CACHING_GIVEN | RESUMES_WAIT


def end_request(call: Call) -> None:
    """A request has its reply. Drop that if it is unwanted, and end what held for one request."""
    client = call.client
    if not client.mode & _PER_REQUEST:
        return
    command = call.command
    is_push = command.scope == PROXY and command.flags & PUBSUB != 0 and call.failure is None
    if client.mode & (REPLY_OFF | REPLY_SKIP) and not is_push:
        call.drop_reply()
    client.mode &= ~(REPLY_SKIP | RESUMES_WAIT)
    if client.mode & REPLY_SKIP_NEXT:
        client.mode ^= REPLY_SKIP_NEXT | REPLY_SKIP
    if not client.mode & IN_MULTI and command.word != b"CLIENT":
        client.mode &= ~CACHING_GIVEN


def hang_up_on_http(call: Call, name: bytes) -> bool:
    """Close a connection whose unknown command is a line of HTTP, before the body can run."""
    if len(name) > 5 or name.lower() not in (b"post", b"host:"):
        return False
    _log.warning(
        "Possible SECURITY ATTACK: %s sent a line of HTTP (POST or Host:), as a web page that"
        " aims a browser at this port would. Closing %s.",
        call.client.address.decode(errors="replace"),
        client_label(call),
    )
    call.client.mode |= CLOSING
    return True

"""The last tenth of `maxclients`, which users who are confined to some dbs cannot take.

The proxy cannot know a client's user when it accepts it. So it marks those that arrive in the
last tenth as ON_TRIAL, until a login or a command shows who they are.
"""

import logging
from typing import Final

from shardkv.acl.user import User
from shardkv.engine.call import Call
from shardkv.engine.client import CLOSING, ON_TRIAL
from shardkv.engine.context import ServerContext
from shardkv.protocol.errors import ReplyError

FULL: Final = b"ERR max number of clients reached"
_RESERVED: Final = FULL + b": the last tenth of maxclients is kept for users with all dbs"
_LOG_PERIOD: Final = 10_000  # milliseconds
_log: Final = logging.getLogger("shardkv")


def is_in_reserve(context: ServerContext, clients: int) -> bool:
    """Whether, with so many clients connected, the next one would be in the reserve."""
    limit = context.shared.settings.maxclients
    return clients >= limit - limit // 10 and any(
        map(_is_confined, context.user_table.users.values())
    )


def end_trial(call: Call) -> None:
    """Admit a client that is ON_TRIAL, now that its user is known, or raise and close it."""
    client = call.client
    user = call.context.user_table.users.get(client.user)
    if user is not None and _is_confined(user):
        client.mode |= CLOSING
        count_refusal(
            call.context, f"user {client.user!r} may not take the last tenth of maxclients"
        )
        raise ReplyError(_RESERVED)
    client.mode &= ~ON_TRIAL


def count_refusal(context: ServerContext, reason: str) -> None:
    """Count a refused connection, and log it unless one was logged recently."""
    context.stats.rejected_connections += 1
    now = context.timers.clock()
    if now >= context.stats.next_refusal_logged:
        context.stats.next_refusal_logged = now + _LOG_PERIOD
        _log.warning("refusing connections: %s (%d)", reason, context.shared.settings.maxclients)


def _is_confined(user: User) -> bool:
    return not any(selector.all_dbs for selector in user.selectors)

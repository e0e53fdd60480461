"""Who may have another connection: a tenant's `maxclients`, and the last tenth of the server's.

Tenants, and users who are confined to some dbs, cannot take that tenth. The proxy cannot know a
client's user when it accepts it. So it marks those that arrive in the last tenth as ON_TRIAL, until
a login or a command shows who they are.
"""

import logging
from typing import Final, NoReturn

from shardkv.acl.user import User
from shardkv.engine.call import Call
from shardkv.engine.client import CLOSING, ON_TRIAL
from shardkv.engine.context import ServerContext
from shardkv.engine.namespace import Namespace
from shardkv.protocol.errors import ReplyError

FULL: Final = b"ERR max number of clients reached"
_RESERVED: Final = FULL + b": the last tenth of maxclients is kept for users with all dbs"
_LOG_PERIOD: Final = 10_000  # milliseconds
_log: Final = logging.getLogger("shardkv")


def is_in_reserve(context: ServerContext, clients: int) -> bool:
    """Whether, with so many clients connected, the next one would be in the reserve."""
    if clients < _nine_tenths(context.shared.settings.maxclients):
        return False
    return bool(context.namespaces.by_name) or any(
        map(_is_confined, context.user_table.users.values())
    )


def most_connections(maxclients: int, own_limit: int, tenants: int) -> int:
    """A tenant's. By default it also leaves a tenth of what tenants may have to the others."""
    for_tenants = _nine_tenths(maxclients)
    return own_limit or (_nine_tenths(for_tenants) if tenants > 1 else for_tenants)


def refusal_by_tenant(context: ServerContext, namespace: Namespace, in_reserve: bool) -> bytes:
    """The error, counted and logged, if a tenant may not have one more connection."""
    tenant = namespace.definition
    if tenant is None:
        return b""
    maxclients = context.shared.settings.maxclients
    own_limit = tenant.number("maxclients")
    most = most_connections(maxclients, own_limit, len(context.namespaces.by_name))
    if namespace.connections >= most:
        error = FULL + b": the tenant's maxclients is %d" % most
    elif in_reserve and not own_limit:
        error = FULL + b": the last tenth of the server's maxclients is kept for the host"
    else:
        return b""
    namespace.stats.rejected_connections += 1
    namespace.note_refusal(
        b"maxclients", f"refusing connections, with {namespace.connections} open"
    )
    return error


def check_room(call: Call, namespace: Namespace, name: bytes, user: User) -> None:
    """Admit a client that is ON_TRIAL or is entering a tenant, or else raise and close it."""
    in_reserve = call.client.mode & ON_TRIAL != 0
    if namespace.definition is not None:
        error = refusal_by_tenant(call.context, namespace, in_reserve)
        if len(error):
            _refuse(call, error)
    elif in_reserve and _is_confined(user):
        count_refusal(call.context, f"user {name!r} may not take the last tenth of maxclients")
        _refuse(call, _RESERVED)
    call.client.mode &= ~ON_TRIAL


def count_refusal(context: ServerContext, reason: str) -> None:
    """Count a refused connection, and log it unless one was logged recently."""
    context.namespaces.host.stats.rejected_connections += 1
    now = context.timers.clock()
    if now >= context.next_refusal_logged:
        context.next_refusal_logged = now + _LOG_PERIOD
        _log.warning("refusing connections: %s (%d)", reason, context.shared.settings.maxclients)


def _refuse(call: Call, error: bytes) -> NoReturn:
    call.client.mode |= CLOSING
    raise ReplyError(error)


def _nine_tenths(count: int) -> int:
    return count - count // 10


def _is_confined(user: User) -> bool:
    return not any(selector.all_dbs for selector in user.selectors)

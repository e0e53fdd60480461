"""Which user a client is logged in as, and so which namespace it is in.

On the server's ports a login decides the namespace. On a tenant's own port the client is in that
tenant from the start, and `default` is another name for the tenant's login.
"""

from typing import Final

from shardkv.acl.user import DEFAULT_USER, User
from shardkv.config.tenant import HOST
from shardkv.engine.access.audit import record_denial, request_context
from shardkv.engine.access.reserve import check_room
from shardkv.engine.call import Call
from shardkv.engine.client import GETS_PUSHES, ON_TRIAL, UNAUTHENTICATED, Client
from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.namespace import Namespace
from shardkv.engine.watches import drop_watches
from shardkv.protocol.errors import ReplyError

_WRONG_PASSWORD: Final = b"WRONGPASS invalid username-password pair or user is disabled."
_CANNOT_SWITCH: Final = (
    b"ERR That user is in another tenant. A connection cannot change tenants in a transaction, or"
    b" while it subscribes, tracks keys or monitors"
)


def default_name(call: Call) -> bytes:
    """The user that a password alone logs in."""
    return call.namespace.tenant if call.client.on_tenants_port else DEFAULT_USER


def is_open(call: Call) -> bool:
    """Whether that user has no password."""
    return _default_user(call).no_password


def greet(call: Call) -> None:
    """Make a client that is new, or has been reset, the default user."""
    client = call.client
    client.user = default_name(call)
    client.db = call.namespace.dbs.first()
    client.mode |= UNAUTHENTICATED
    if not needs_auth(call):
        client.mode &= ~UNAUTHENTICATED


def needs_auth(call: Call) -> bool:
    client = call.client
    if not client.mode & UNAUTHENTICATED:
        return False
    if client.tenant != HOST and not client.on_tenants_port:
        return True  # After RESET, a tenant's commands must not reach a host that has no password.
    user = _default_user(call)
    return not (user.no_password and user.enabled)


def authenticate(call: Call, name: bytes, password: bytes) -> None:
    context, client = call.context, call.client
    user_name = default_name(call) if name == DEFAULT_USER else name
    user = context.user_table.find(user_name)
    # Hash the password for an unknown name too, so that timing does not reveal which names exist.
    accepted = (user or context.user_table.nobody).accepts(password)
    namespace = _namespace_for(call, user_name, user) if accepted and user is not None else None
    if namespace is None or user is None:
        record_denial(call, client, [b"auth", request_context(client), call.command.word, name])
        raise ReplyError(_WRONG_PASSWORD)
    moves = namespace is not call.namespace
    if moves and (
        client.mode & GETS_PUSHES or not call.may_block or context.number != PROXY_NUMBER
    ):
        raise ReplyError(_CANNOT_SWITCH)
    if moves or client.mode & ON_TRIAL:
        check_room(call, namespace, user_name, user)
    if moves:
        _move(call, namespace)
    client.user = user_name
    client.mode &= ~UNAUTHENTICATED


def _default_user(call: Call) -> User:
    user_table = call.context.user_table
    return user_table.find(default_name(call)) or user_table.nobody


def _namespace_for(call: Call, name: bytes, user: User) -> Namespace | None:
    """None if the user cannot log in on this port."""
    namespaces = call.context.namespaces
    if call.client.on_tenants_port:
        return call.namespace if user.tenant == call.namespace.tenant else None
    if not user.tenant:
        return namespaces.host
    tenant = namespaces.by_name.get(user.tenant)
    if tenant is None or (name == user.tenant and user.no_password):
        return None
    return namespaces.of(tenant.id)


def _move(call: Call, namespace: Namespace) -> None:
    client: Client = call.client
    drop_watches(call.context, client)
    call.namespace.listeners.redirect_targets.discard(client.id)
    call.namespace.connections -= 1
    namespace.connections += 1
    namespace.stats.logins += 1
    call.namespace = namespace
    client.tenant = namespace.id
    client.db = namespace.dbs.first()
    client.chose_db = False

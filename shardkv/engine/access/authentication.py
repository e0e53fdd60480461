"""Which user a client is logged in as."""

from shardkv.acl.user import DEFAULT_USER
from shardkv.engine.access.audit import record_denial, request_context
from shardkv.engine.call import Call
from shardkv.engine.client import UNAUTHENTICATED, Client
from shardkv.engine.context import ServerContext
from shardkv.protocol.errors import ReplyError


def is_open(context: ServerContext) -> bool:
    """Whether the default user has no password."""
    return context.user_table.users[DEFAULT_USER].no_password


def greet(context: ServerContext, client: Client) -> None:
    """Make a client that is new, or has been reset, the default user."""
    client.user = DEFAULT_USER
    client.mode |= UNAUTHENTICATED
    if not needs_auth(context, client):
        client.mode &= ~UNAUTHENTICATED


def needs_auth(context: ServerContext, client: Client) -> bool:
    if not client.mode & UNAUTHENTICATED:
        return False
    return not (is_open(context) and context.user_table.users[DEFAULT_USER].enabled)


def authenticate(call: Call, name: bytes, password: bytes) -> None:
    users = call.context.user_table.users
    client = call.client
    # Hash the password for an unknown name too, so that timing does not reveal which names exist.
    if not users.get(name, users[DEFAULT_USER]).accepts(password) or name not in users:
        record_denial(
            call.context, client, [b"auth", request_context(client), call.command.word, name]
        )
        raise ReplyError(b"WRONGPASS invalid username-password pair or user is disabled.")
    client.user = name
    client.mode &= ~UNAUTHENTICATED

"""Applies the ACL rules of a client's user to its commands and subscriptions."""

from typing import Final

from mypy_extensions import i64

from shardkv.acl.selector import READ
from shardkv.engine.access.audit import record_denial, request_context
from shardkv.engine.access.permissions import REASONS, refusal_of, selector_refusal
from shardkv.engine.call import Call
from shardkv.engine.client import CLOSING, SUBSCRIBED, Client
from shardkv.engine.command import Command
from shardkv.engine.conditions import RESTRICTED
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import CLIENTS_BEYOND_RIGHTS

# When a command is checked. Redis words the error differently in each case.
ON_ARRIVAL: Final = 0
AT_EXEC: Final = 1  # It was allowed when it was queued, but the rules may have changed since.
IN_SCRIPT: Final = 2

_RULES_CHANGED: Final = (
    b"NOPERM ACLs rules changed between the moment the transaction was accumulated and the EXEC"
    b" call. This command is no longer allowed for the following reason: no permission"
)
_RULES_CHANGED_ENDINGS: Final = {
    b"database": b"",
    b"command": b" to execute the command or subcommand",
    b"key": b" to touch the specified keys",
    b"channel": b" to access one of the channels used as arguments",
}


def denial(call: Call, db: i64, when: i64, sender: Client | None = None) -> bytes:
    """The error if the user may not run this command with `db` selected, or else nothing.

    A denial is recorded in ACL LOG. For a script's command, `sender` is the script's caller.
    """
    context = call.context
    if not context.mode & RESTRICTED:
        return b""
    client = call.client
    user = context.user_table.users.get(client.user)
    if user is None:
        client.mode |= CLOSING  # The user was deleted, and the order to close is on its way.
        user = context.user_table.nobody
    refusal = refusal_of(user, call.command, call.args, db, len(context.keyspace.by_index))
    if refusal is None:
        return b""
    if sender is None:
        sender = client
    reason = REASONS[refusal.cause]
    if when == AT_EXEC:
        where, error = b"multi", _RULES_CHANGED + _RULES_CHANGED_ENDINGS[reason]
    elif when == IN_SCRIPT:
        where, error = b"lua", b"ERR ACL failure in script: " + refusal.message(sender.user)
    else:
        where, error = request_context(sender), b"NOPERM " + refusal.message(sender.user)
    record_denial(context, sender, [reason, where, refusal.target, sender.user])
    return error


def may_run(context: ServerContext, client: Client, command: Command, args: list[bytes]) -> bool:
    """Only asks, as `redis.acl_check_cmd` does: nothing is recorded."""
    user = context.user_table.users.get(client.user)
    databases = len(context.keyspace.by_index)
    return user is not None and refusal_of(user, command, args, client.db, databases) is None


def may_read_any_key(call: Call) -> bool:
    """Whether the user may read every key. SORT needs that to follow BY and GET patterns."""
    context = call.context
    if not context.mode & RESTRICTED or context.keyspace.execution.loading:
        return True
    user = context.user_table.users.get(call.client.user)
    databases = len(context.keyspace.by_index)
    return user is not None and any(
        selector.grants_all(READ)
        and selector_refusal(selector, call.command, call.args, call.client.db, databases) is None
        for selector in user.selectors
    )


@CLIENTS_BEYOND_RIGHTS.implement
def _clients_beyond_their_rights(context: ServerContext) -> list[int]:
    clients: list[Client] = [call.client for call in context.clients.calls()]
    return [client.id for client in clients if not _is_within_rights(context, client)]


def _is_within_rights(context: ServerContext, client: Client) -> bool:
    user = context.user_table.users.get(client.user)
    if user is None or not client.mode & SUBSCRIBED:
        return user is not None
    for registry in context.subscriptions.kinds:
        for channel in registry.names_of(client.id):
            if not user.allows_channel(channel, registry is context.subscriptions.patterns):
                return False
    return True

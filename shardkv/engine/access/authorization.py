"""Applies the ACL rules of a client's user to its commands and subscriptions."""

from typing import Final

from mypy_extensions import i64

from shardkv.acl.selector import READ
from shardkv.engine.access.audit import record_denial, request_context
from shardkv.engine.access.confinement import user_of
from shardkv.engine.access.permissions import REASONS, refusal_of, selector_refusal
from shardkv.engine.call import Call
from shardkv.engine.client import CLOSING, SUBSCRIBED, UNAUTHENTICATED, Client
from shardkv.engine.command import HOST_ONLY, NO_AUTH, Command
from shardkv.engine.conditions import RESTRICTED
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import CLIENTS_BEYOND_RIGHTS
from shardkv.protocol.errors import TENANT_DELETED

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
    if call.namespace.is_deleted:
        return TENANT_DELETED  # A script or a transaction may be running, and its dbs be reused.
    if not context.mode & RESTRICTED and not call.command.flags & call.namespace.gated & HOST_ONLY:
        return b""
    client = call.client
    user = user_of(call)
    if user is None:
        if call.command.flags & NO_AUTH and client.mode & UNAUTHENTICATED:
            return b""
        client.mode |= CLOSING  # The user was deleted, and the order to close is on its way.
        user = context.user_table.nobody
    numbers = call.namespace.dbs
    refusal = refusal_of(user, call.command, call.args, numbers.number_of(db), numbers.count)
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
    record_denial(call, sender, [reason, where, refusal.target, sender.user])
    return error


def may_run(call: Call, command: Command, args: list[bytes]) -> bool:
    """Only asks, as `redis.acl_check_cmd` does: nothing is recorded."""
    user, numbers = user_of(call), call.namespace.dbs
    db = numbers.number_of(call.client.db)
    return user is not None and refusal_of(user, command, args, db, numbers.count) is None


def may_read_any_key(call: Call) -> bool:
    """Whether the user may read every key. SORT needs that to follow BY and GET patterns."""
    context = call.context
    if not context.mode & RESTRICTED or context.keyspace.execution.replaying:
        return True
    user, numbers = user_of(call), call.namespace.dbs
    db = numbers.number_of(call.client.db)
    return user is not None and any(
        selector.grants_all(READ)
        and selector_refusal(selector, call.command, call.args, db, numbers.count) is None
        for selector in user.selectors
    )


@CLIENTS_BEYOND_RIGHTS.implement
def _clients_beyond_their_rights(context: ServerContext) -> list[int]:
    calls: list[Call] = context.clients.calls()
    return [call.client.id for call in calls if not _is_within_rights(call)]


def _is_within_rights(call: Call) -> bool:
    client, subscriptions = call.client, call.namespace.subscriptions
    user = user_of(call)
    if user is None or not client.mode & SUBSCRIBED:
        return user is not None or client.mode & UNAUTHENTICATED != 0
    for registry in subscriptions.kinds:
        for channel in registry.names_of(client.id):
            if not user.allows_channel(channel, registry is subscriptions.patterns):
                return False
    return True

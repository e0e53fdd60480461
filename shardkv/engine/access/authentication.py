"""Who a client is, and what it may do."""

from typing import Final

from librt.time import time
from mypy_extensions import i64

from shardkv.acl.denials import Denial
from shardkv.acl.ownership import Library, owners_of
from shardkv.acl.selector import READ
from shardkv.acl.user import DEFAULT_USER
from shardkv.engine.access.permissions import REASONS, Refusal, refusal_of, selector_refusal
from shardkv.engine.call import Call
from shardkv.engine.client import CLOSING, IN_MULTI, SUBSCRIBED, UNAUTHENTICATED, Client
from shardkv.engine.command import Command
from shardkv.engine.conditions import RESTRICTED
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import CLIENTS_BEYOND_RIGHTS
from shardkv.protocol.errors import ReplyError

_REDACTED: Final = b"(redacted)"
_SECRET_DIRECTIVES: Final = (
    b"requirepass",
    b"masterauth",
    b"masteruser",
    b"primaryauth",
    b"primaryuser",
    b"tls-key-file-pass",
    b"tls-client-key-file-pass",
    b"user",
)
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


# Logging in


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
    # An unknown name costs the same hashing as a known one.
    if not users.get(name, users[DEFAULT_USER]).accepts(password) or name not in users:
        _record(call.context, client, [b"auth", _context(client), call.command.word, name])
        raise ReplyError(b"WRONGPASS invalid username-password pair or user is disabled.")
    client.user = name
    client.mode &= ~UNAUTHENTICATED


# Permissions


def authorize(call: Call, db: i64) -> None:
    """Raise unless the client may send this command, which will find `db` selected."""
    refusal = _refusal(call, db)
    if refusal is not None:
        _record_refusal(call.context, call.client, refusal, _context(call.client))
        raise ReplyError(b"NOPERM " + refusal.message(call.client.user))


def refusal_at_exec(step: Call) -> bytes:
    """The error for a queued command that the user may no longer run, or nothing."""
    refusal = _refusal(step, step.client.db)
    if refusal is None:
        return b""
    _record_refusal(step.context, step.client, refusal, b"multi")
    return _RULES_CHANGED + _RULES_CHANGED_ENDINGS[REASONS[refusal.cause]]


def refusal_in_script(step: Call, caller: Client) -> bytes:
    """The error for a script's command that its caller may not run, or nothing."""
    refusal = _refusal(step, step.client.db)
    if refusal is None:
        return b""
    _record_refusal(step.context, caller, refusal, b"lua")
    return b"ERR ACL failure in script: " + refusal.message(caller.user)


def may_run(context: ServerContext, client: Client, command: Command, args: list[bytes]) -> bool:
    user = context.user_table.users.get(client.user)
    databases = len(context.keyspace.by_index)
    return user is not None and refusal_of(user, command, args, client.db, databases) is None


def may_read_any_key(call: Call) -> bool:
    """For a command that works out the names of the keys that it reads, as SORT does."""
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


def may_see_db(context: ServerContext, user: bytes, db: int) -> bool:
    known = context.user_table.users.get(user)
    return known is not None and known.allows_db(db)


def may_call_library(call: Call, stored: bytes) -> bool:
    """Whether the client may call the functions of the library that is stored so."""
    dbs = dbs_of_caller(call)
    return dbs is None or Library(b"", owners_of(stored)).is_callable_by(dbs)


def dbs_of_caller(call: Call) -> frozenset[int] | None:
    """The dbs on which the client may run this command. None stands for `alldbs`."""
    return _dbs_for(call) if call.context.mode & RESTRICTED else None


def is_confined_to(call: Call, dbs: list[int] | None) -> bool:
    """Whether the client's command can reach only these dbs. None stands for all of them."""
    own = _dbs_for(call)
    return dbs is None or (own is not None and own.issubset(dbs))


def _dbs_for(call: Call) -> frozenset[int] | None:
    user_table = call.context.user_table
    return user_table.users.get(call.client.user, user_table.nobody).dbs_for(
        call.command.number, call.args
    )


def may_hear_of_db(context: ServerContext, client_id: int, db: int) -> bool:
    """In the proxy: whether a client may be sent a push that tells of a db."""
    if not context.mode & RESTRICTED:
        return True
    call: Call | None = context.clients.find(client_id)
    return call is not None and may_see_db(context, call.client.user, db)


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


def _refusal(call: Call, db: i64) -> Refusal | None:
    context = call.context
    if not context.mode & RESTRICTED:
        return None
    user = context.user_table.users.get(call.client.user)
    if user is None:
        call.client.mode |= CLOSING  # deleted, and the order to close it is still on its way
        user = context.user_table.nobody
    return refusal_of(user, call.command, call.args, db, len(context.keyspace.by_index))


# What is recorded


def redacted(command: Command, args: list[bytes]) -> list[bytes]:
    """The arguments as SLOWLOG and MONITOR may show them."""
    name = command.name
    if name == b"auth":
        return [_REDACTED] * len(args)
    if name in (b"acl|setuser", b"acl|getuser", b"acl|deluser"):
        return args[:1] + [_REDACTED] * (len(args) - 1)
    if name == b"acl|dryrun":
        return args[:3] + [_REDACTED] * (len(args) - 3)  # what it tries may be AUTH
    if name == b"hello":
        return _redact_after(args, 0, {b"auth": 2})
    if name == b"migrate":
        return _redact_after(args, 5, {b"auth": 1, b"auth2": 2})
    if name == b"config|set":
        return _redact_after(args, 1, dict.fromkeys(_SECRET_DIRECTIVES, 1))
    return args


def _redact_after(args: list[bytes], start: int, secrets: dict[bytes, int]) -> list[bytes]:
    """`secrets` says how many arguments to hide after each keyword."""
    shown = args.copy()
    for at in range(start, len(args)):
        for hidden in range(at + 1, min(at + 1 + secrets.get(args[at].lower(), 0), len(args))):
            shown[hidden] = _REDACTED
    return shown


def _context(client: Client) -> bytes:
    return b"multi" if client.mode & IN_MULTI else b"toplevel"


def _record_refusal(context: ServerContext, client: Client, refusal: Refusal, where: bytes) -> None:
    _record(context, client, [REASONS[refusal.cause], where, refusal.target, client.user])


def _record(context: ServerContext, client: Client, subject: list[bytes]) -> None:
    counts = context.stats.access_denied
    counts[subject[0]] = counts.get(subject[0], 0) + 1
    who = b"id=%d addr=%b laddr=%b " % (client.id, client.address, client.local_address)
    what = b"name=%b db=%d cmd=%b " % (client.name, client.db, client.last_command)
    now = time() * 1000
    denial = Denial(subject, who + what + b"user=" + client.user, now, now)
    context.denials.add(denial, context.shared.settings.acllog_max_len)

"""The ACL command. The supervisor changes users; any process can read its own copy."""

import dataclasses
import logging
import secrets
import time
from collections.abc import Container
from pathlib import Path
from typing import Any, Final

from shardkv.acl.catalog import CATEGORIES
from shardkv.acl.denials import Denial, DenialLog
from shardkv.acl.errors import RuleError
from shardkv.acl.selector import Selector
from shardkv.acl.user import DEFAULT_USER, User, default_user, password_rules
from shardkv.acl.user_file import check_name, declare_user, parse_users, user_line
from shardkv.commands.admin.server import Server, ServerCall
from shardkv.config.errors import ConfigError
from shardkv.config.rewrite import replace_file
from shardkv.config.settings import Settings
from shardkv.config.text import to_bytes, to_text
from shardkv.engine.access.permissions import refusal_of
from shardkv.engine.access.users import command_catalog
from shardkv.engine.argspec import secrets_from
from shardkv.engine.call import Call
from shardkv.engine.command import ADMIN, ANY_TIME, CONNECTION, NO_SCRIPT, OWN, REFUSED, SERVER
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import CLIENTS_BEYOND_RIGHTS, FORGET_DENIALS, TAKE_DENIALS
from shardkv.engine.registry import Family, look_up
from shardkv.engine.shared_state import KILLED, TENANTS, USERS, SharedState
from shardkv.protocol.errors import ReplyError, misused_subcommand, wrong_arity
from shardkv.protocol.numbers import parse_int
from shardkv.protocol.reply import Reply

command: Final = Family("server", scope=SERVER)
query: Final = Family("server", scope=CONNECTION)

_log: Final = logging.getLogger("shardkv")
# The supervisor's ACL LOG, into which those of other processes are merged.
_denials: Final = DenialLog()

_ANYONE: Final = NO_SCRIPT | ANY_TIME
_ADMINS: Final = ADMIN | _ANYONE
_PATIENCE: Final = 0.2  # seconds
_MOST_PASSWORD_BITS: Final = 4096
_NO_FILE: Final = (
    b"ERR This Redis instance is not configured to use an ACL file. You may want to specify users"
    b" via the ACL SETUSER command and then issue a CONFIG REWRITE (assuming you have a Redis"
    b" configuration file set) in order to store users in the Redis configuration."
)
_NOTHING_CHANGED: Final = (
    b" WARNING: ACL errors detected, no change to the previously active ACL rules was performed"
)


# Users and settings


def initial_users(settings: Settings, tenants: Container[str] = ()) -> dict[bytes, Any]:
    """The USERS topic at start-up. Raises ConfigError."""
    try:
        return _configured_users(settings, tenants)
    except RuleError as error:
        raise ConfigError(to_text(error.reason)) from None


def settings_changed(server: Server, old: Settings, new: Settings) -> None:
    """Make a new `requirepass` the default user's password."""
    if new.requirepass != old.requirepass:
        _change_user(server, DEFAULT_USER, password_rules(to_bytes(new.requirepass)))


def settings_with_users(shared: SharedState) -> Settings:
    """What CONFIG REWRITE should write: the settings, with the users as they are now."""
    settings = shared.settings
    if settings.aclfile:
        return settings
    users = dict(shared.topic(USERS))
    if users[DEFAULT_USER] == _plain_default_rules(settings):
        del users[DEFAULT_USER]  # A `user default` line would override later edits of requirepass.
    lines = [[to_text(word) for word in (name, *rules)] for name, rules in users.items()]
    return dataclasses.replace(settings, user=lines)


def _configured_users(settings: Settings, tenants: Container[str]) -> dict[bytes, Any]:
    catalog = command_catalog()
    all_channels = _starts_with_all_channels(settings)
    users: dict[bytes, User] = {}
    if settings.aclfile:
        try:
            text = Path(settings.aclfile).read_bytes()
        except OSError as error:
            reason = f"Error loading ACLs, opening file '{settings.aclfile}': {error.strerror}"
            raise RuleError(to_bytes(reason)) from None
        users = parse_users(text, to_bytes(settings.aclfile), catalog, all_channels)
    for line in settings.user:
        name, *rules = map(to_bytes, line)
        try:
            users[name] = declare_user(name, rules, catalog, all_channels)
        except RuleError as error:
            raise RuleError(b"Error in user declaration '%b': %b" % (name, error.reason)) from None
    for name, user in users.items():
        _check_against_tenants(name, user, tenants)
        if user.tenant and to_text(user.tenant) not in tenants:
            _log.warning("user %r cannot log in: there is no tenant %r", name, user.tenant)
    declared = {name: user.rules() for name, user in users.items()}
    return {DEFAULT_USER: _plain_default_rules(settings)} | declared


def _plain_default_rules(settings: Settings) -> list[bytes]:
    return default_user(command_catalog(), to_bytes(settings.requirepass)).rules()


def _starts_with_all_channels(settings: Settings) -> bool:
    return settings.acl_pubsub_default == "allchannels"


def _change_user(server: Server, name: bytes, rules: list[bytes]) -> None:
    all_channels = _starts_with_all_channels(server.shared.settings)
    known = server.shared.topic(USERS).get(name, [])
    user = User(command_catalog(), known, all_channels)
    tenant = user.tenant
    user.apply(rules, all_channels)
    _check_against_tenants(name, user, _tenant_names(server))
    if user.tenant not in (b"", tenant) and user.tenant not in server.shared.topic(TENANTS):
        raise RuleError(b"There is no such tenant", b"tenant=" + user.tenant)
    server.share(USERS, name, user.rules())


def delete_users_of(server: Server, tenant: str) -> None:
    """Or else they would come back with the next tenant of that name."""
    for name, rules in list(server.shared.topic(USERS).items()):
        if b"tenant=" + tenant.encode() in rules:
            server.share(USERS, name, None)


def _tenant_names(server: Server) -> set[str]:
    return {tenant.name for tenant in server.tenants.all()}


def _check_against_tenants(name: bytes, user: User, tenants: Container[str]) -> None:
    if to_text(name) in tenants:
        raise RuleError(
            b"'%b' is a tenant's login, so no ACL user can have that name. Give the user another,"
            b" with the rule tenant=%b" % (name, name)
        )
    if name == DEFAULT_USER and user.tenant:
        raise RuleError(b"The default user belongs to the host, and cannot join a tenant")


async def _enforce(server: Server) -> None:
    """Disconnect the clients whose user was deleted, or may no longer use their channels."""
    found = await server.broadcast(CLIENTS_BEYOND_RIGHTS, patience=_PATIENCE)
    if client_ids := sorted(set().union(*found.values())):
        server.share(KILLED, b"", client_ids)


# Changing users


@command(
    "ACL|SETUSER username [rule [rule ...]]",
    "Creates or changes a user.",
    arity=-3,
    flags=_ADMINS,
    secrets=secrets_from(2),
    in_tenant=REFUSED,
)
async def setuser(call: ServerCall) -> None:
    _, name, *rules = call.args
    existed = name in call.server.shared.topic(USERS)
    try:
        check_name(name)
        _change_user(call.server, name, rules)
    except RuleError as error:
        place = b"Error in ACL SETUSER modifier '%b': " % error.rule if error.rule else b""
        raise ReplyError(b"ERR " + place + error.reason) from None
    if existed:
        await _enforce(call.server)
    call.reply.ok()


@command(
    "ACL|DELUSER username [username ...]",
    "Deletes users, and closes their connections.",
    arity=-3,
    flags=_ADMINS,
    secrets=secrets_from(2),
    in_tenant=REFUSED,
)
async def deluser(call: ServerCall) -> None:
    if DEFAULT_USER in call.args[1:]:
        raise ReplyError(b"ERR The 'default' user cannot be removed")
    names = call.server.shared.topic(USERS).keys() & call.args[1:]
    for name in names:
        call.server.share(USERS, name, None)
    await _enforce(call.server)
    call.reply.integer(len(names))


@command(
    "ACL|LOAD",
    "Replaces all users with those in the aclfile.",
    arity=2,
    flags=_ADMINS,
    in_tenant=REFUSED,
)
async def load(call: ServerCall) -> None:
    server = call.server
    if not server.shared.settings.aclfile:
        raise ReplyError(_NO_FILE)
    try:
        users = _configured_users(server.shared.settings, _tenant_names(server))
    except RuleError as error:
        raise ReplyError(b"ERR " + error.reason + _NOTHING_CHANGED) from None
    current = server.shared.topic(USERS)
    for name in current.keys() | users.keys():
        if users.get(name) != current.get(name):
            server.share(USERS, name, users.get(name))
    await _enforce(server)
    call.reply.ok()


@command("ACL|SAVE", "Writes all users to the aclfile.", arity=2, flags=_ADMINS, in_tenant=REFUSED)
async def save(call: ServerCall) -> None:
    shared = call.server.shared
    if not shared.settings.aclfile:
        raise ReplyError(_NO_FILE)
    text = b"".join(line + b"\n" for line in _user_lines(shared))
    try:
        replace_file(Path(shared.settings.aclfile).resolve(), text)
    except OSError as error:
        _log.warning("cannot save the users to %s: %s", shared.settings.aclfile, error.strerror)
        raise ReplyError(
            b"ERR There was an error trying to save the ACLs. Please check the server logs for"
            b" more information"
        ) from None
    call.reply.ok()


# Reading users


@query("ACL|WHOAMI", "Returns the connection's user name.", arity=2, flags=_ANYONE, in_tenant=OWN)
def whoami(call: Call) -> None:
    call.reply.bulk(call.client.user)


@query("ACL|USERS", "Lists the users' names.", arity=2, flags=_ADMINS, in_tenant=REFUSED)
def users_(call: Call) -> None:
    call.reply.bulk_array(sorted(call.context.user_table.users))


@command(
    "ACL|LIST",
    "Lists the users, as an aclfile has them.",
    arity=2,
    flags=_ADMINS,
    in_tenant=REFUSED,
)
async def list_(call: ServerCall) -> None:
    call.reply.bulk_array(_user_lines(call.server.shared))


@query(
    "ACL|GETUSER username",
    "Describes a user.",
    arity=3,
    flags=_ADMINS,
    secrets=secrets_from(2),
    in_tenant=REFUSED,
)
def getuser(call: Call) -> None:
    user = call.context.user_table.users.get(call.args[1])
    reply = call.reply
    if user is None:
        reply.null()
        return
    root, *selectors = map(_selector_fields, user.selectors)
    fields = {"passwords": list(user.digests), **root, "selectors": selectors}
    if user.tenant:
        fields["tenant"] = user.tenant
    reply.map(1 + len(fields))
    reply.bulk(b"flags")
    reply.set(len(user.flags()))
    reply.bulks(user.flags())
    for name, value in fields.items():
        reply.text(name)
        reply.tree(value)


@query(
    "ACL|DRYRUN username command [arg [arg ...]]",
    "Tells whether a user could run a command in the selected db.",
    arity=-4,
    flags=_ADMINS,
    secrets=secrets_from(4),
    in_tenant=REFUSED,  # The command that is tried may be AUTH.
)
def dryrun(call: Call) -> None:
    context = call.context
    _, name, word, *args = call.args
    user = context.user_table.find(name)
    if user is None:
        raise ReplyError(b"ERR User '%b' not found" % name)
    try:
        tried = look_up(context.commands, word, args)
    except ReplyError:
        raise ReplyError(b"ERR Command '%b' not found" % word) from None
    if not tried.accepts(args):
        raise wrong_arity(tried.name)
    tenant = context.namespaces.by_name.get(user.tenant)
    databases = context.shared.settings.databases if tenant is None else len(tenant.dbs)
    refusal = refusal_of(user, tried, args, call.client.db, databases)
    if refusal is None:
        call.reply.ok()
    else:
        call.reply.bulk(refusal.message(name, name_target=True))


def _user_lines(shared: SharedState) -> list[bytes]:
    return [user_line(name, rules) for name, rules in sorted(shared.topic(USERS).items())]


def _selector_fields(selector: Selector) -> dict[str, bytes]:
    fields = {
        "commands": b" ".join(selector.command_rules()),
        "keys": b" ".join(selector.key_rules()),
        "channels": b" ".join(selector.channel_rules()),
    }
    # A user that Redis could have gets exactly Redis's fields, for clients that expect no others.
    return fields if selector.all_dbs else fields | {"databases": selector.db_rule()}


# The rest


@query(
    "ACL|CAT [category]",
    "Lists the categories, or the commands in one.",
    arity=-2,
    flags=_ANYONE,
    in_tenant=OWN,
)
def cat(call: Call) -> None:
    category = _optional_argument(call.args)
    if category is None:
        call.reply.bulk_array(CATEGORIES)
        return
    catalog = command_catalog()
    numbers = catalog.by_category.get(category.lower())
    if numbers is None:
        raise ReplyError(b"ERR Unknown category '%b'" % category[:128])
    call.reply.bulk_array([catalog.names[number] for number in numbers])


@query(
    "ACL|GENPASS [bits]",
    "Makes up a password, in hexadecimal.",
    arity=-2,
    flags=_ANYONE,
    in_tenant=OWN,
)
def genpass(call: Call) -> None:
    given = _optional_argument(call.args)
    bits = 256 if given is None else parse_int(given)
    if not 0 < bits <= _MOST_PASSWORD_BITS:
        raise ReplyError(
            b"ERR ACL GENPASS argument must be the number of bits for the output password, a"
            b" positive number up to %d" % _MOST_PASSWORD_BITS
        )
    digits = (bits + 3) // 4
    call.reply.text(secrets.token_hex(digits)[:digits])


@command(
    "ACL|LOG [count | RESET]",
    "Lists recent refusals, or forgets them.",
    arity=-2,
    flags=_ADMINS,
    in_tenant=REFUSED,
)
async def log(call: ServerCall) -> None:
    server = call.server
    given = _optional_argument(call.args)
    if given is not None and given.lower() == b"reset":
        await server.broadcast(FORGET_DENIALS, patience=_PATIENCE)
        _denials.entries.clear()
        call.reply.ok()
        return
    count = 10 if given is None else max(parse_int(given), 0)
    found = await server.broadcast(
        TAKE_DENIALS, time.monotonic() + _PATIENCE / 2, patience=_PATIENCE
    )
    arrived = [Denial(*fields) for exported in found.values() for fields in exported]
    for denial in sorted(arrived, key=lambda denial: denial.updated):
        _denials.add(denial, server.shared.settings.acllog_max_len)
    _reply_denials(call.reply, list(_denials.entries)[:count])


@TAKE_DENIALS.implement
def _hand_over_denials(context: ServerContext, until: float) -> list[list[Any]]:
    # A late answer is discarded, so a process that was busy keeps its entries for next time.
    return context.denials.drain() if time.monotonic() < until else []


@FORGET_DENIALS.implement
def _forget_denials(context: ServerContext) -> None:
    context.denials.entries.clear()


def _reply_denials(reply: Reply, denials: list[Denial]) -> None:
    reply.array(len(denials))
    for denial in denials:
        subject = zip(("reason", "context", "object", "username"), denial.subject, strict=True)
        reply.tree(
            {
                "count": denial.count,
                **dict(subject),
                "age-seconds": round(time.time() - denial.updated / 1000, 3),
                "client-info": denial.client,
                "entry-id": denial.id,
                "timestamp-created": int(denial.created),
                "timestamp-last-updated": int(denial.updated),
            }
        )


def _optional_argument(args: list[bytes]) -> bytes | None:
    if len(args) > 2:
        raise misused_subcommand(b"ACL", args[0])
    return args[1] if len(args) == 2 else None

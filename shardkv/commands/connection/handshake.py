"""The handshake, and other commands about the connection itself."""

import re
from typing import Final

from librt.time import time

from shardkv.acl.user import DEFAULT_USER
from shardkv.config.tenant import HOST
from shardkv.engine.access.authentication import authenticate, greet, is_open
from shardkv.engine.argspec import secrets_after, secrets_from, selects_db
from shardkv.engine.call import Call
from shardkv.engine.client import (
    CLOSING,
    NO_EVICT,
    NO_TOUCH,
    REPLY_OFF,
    REPLY_SKIP,
    REPLY_SKIP_NEXT,
    SENTINEL,
    SUBSCRIBED,
    UNAUTHENTICATED,
)
from shardkv.engine.command import (
    ANY_TIME,
    BUSY_OK,
    CONNECTION,
    FAST,
    HEALTH_CHECK,
    LOGS_IN,
    NO_AUTH,
    NO_SCRIPT,
    OWN,
    PROXY,
    SUBSCRIBED_OK,
    UNQUEUED,
)
from shardkv.engine.departure import stop_listening
from shardkv.engine.registry import Family
from shardkv.engine.sentinel import UNFIT, set_name
from shardkv.engine.shared_state import CONDITIONS
from shardkv.engine.watches import end_transaction
from shardkv.protocol.errors import SYNTAX, ReplyError, wrong_arity
from shardkv.protocol.numbers import format_int, parse_int, parse_int_between
from shardkv.version import REDIS_VERSION

command: Final = Family("connection", "connection", CONNECTION)
server_command: Final = Family("server", scope=CONNECTION)

_HANDSHAKE: Final = NO_SCRIPT | ANY_TIME | FAST | NO_AUTH | BUSY_OK
_PRINTABLE: Final = re.compile(rb"[!-~]*")
_NO_PASSWORD: Final = (
    b"ERR AUTH <password> called without any password configured for the default user. Are you"
    b" sure your configuration is correct?"
)
_HELLO_NEEDS_AUTH: Final = (
    b"NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO"
    b" <proto> AUTH <user> <pass> option can be used to authenticate the client and select the"
    b" RESP protocol version at the same time"
)


def checked_label(label: bytes, what: bytes = b"Client names") -> bytes:
    if not _PRINTABLE.fullmatch(label):
        raise ReplyError(b"ERR %b cannot contain spaces, newlines or special characters." % what)
    return label


@command(
    "AUTH [username] password",
    "Logs in as a user.",
    arity=-2,
    flags=_HANDSHAKE | LOGS_IN,
    secrets=secrets_from(1),
    in_tenant=OWN,
)
def auth(call: Call) -> None:
    args = call.args
    if len(args) > 2:
        raise ReplyError(SYNTAX)
    if len(args) == 1 and is_open(call):
        raise ReplyError(_NO_PASSWORD)
    authenticate(call, args[0] if len(args) == 2 else DEFAULT_USER, args[-1])
    call.reply.ok()


@command(
    "HELLO [protover [AUTH username password] [SETNAME clientname]]",
    "Chooses the protocol version, and describes the server.",
    arity=-1,
    flags=_HANDSHAKE | LOGS_IN,
    secrets=secrets_after({b"auth": 2}),
    in_tenant=OWN,
)
def hello(call: Call) -> None:
    client = call.client
    args = call.args
    version = 3 if client.resp3 else 2
    if args:
        version = parse_int(args[0], b"ERR Protocol version is not an integer or out of range")
        if version not in (2, 3):
            raise ReplyError(b"NOPROTO unsupported protocol version")
    credentials: list[bytes] = []
    name = client.name
    at = 1
    while at < len(args):
        option = args[at].upper()
        if option == b"AUTH" and at + 2 < len(args):
            credentials = args[at + 1 : at + 3]
            at += 3
        elif option == b"SETNAME" and at + 1 < len(args):
            name = checked_label(args[at + 1])
            at += 2
        else:
            raise ReplyError(b"ERR Syntax error in HELLO option '%b'" % args[at][:128])
    if credentials:
        authenticate(call, credentials[0], credentials[1])
    if client.mode & UNAUTHENTICATED:
        raise ReplyError(_HELLO_NEEDS_AUTH)
    set_name(client, name)
    client.resp3 = call.reply.resp3 = version == 3
    description: dict[str, object] = {
        "server": "redis",
        "version": REDIS_VERSION,
        "proto": version,
        "id": client.id,
        "mode": "standalone",
        "role": "replica" if call.namespace.is_replica else "master",
        "modules": [],
    }
    call.reply.tree(description)


@command(
    "PING [message]",
    "Checks that the server answers.",
    arity=-1,
    flags=FAST | SUBSCRIBED_OK | HEALTH_CHECK,
    in_tenant=OWN,
)
def ping(call: Call) -> None:
    client = call.client
    if len(call.args) > 1:
        raise wrong_arity(b"ping")
    refusal = b""
    if client.mode & SENTINEL and client.tenant == HOST:
        refusal = call.context.shared.topic(CONDITIONS).get(UNFIT, b"")
    elif client.chose_db:
        refusal = call.context.peers.refusal_for(client.db, client.tenant)
    if refusal:
        raise ReplyError(refusal)
    if client.mode & SUBSCRIBED and not client.resp3:
        call.reply.bulk_array([b"pong", call.args[0] if call.args else b""])
    elif call.args:
        call.reply.bulk(call.args[0])
    else:
        call.reply.simple(b"PONG")


@command("ECHO message", "Returns the message.", arity=2, flags=ANY_TIME | FAST, in_tenant=OWN)
def echo(call: Call) -> None:
    call.reply.bulk(call.args[0])


@command(
    "QUIT",
    "Closes the connection.",
    arity=-1,
    flags=_HANDSHAKE | UNQUEUED | SUBSCRIBED_OK,
    in_tenant=OWN,
)
def quit_(call: Call) -> None:
    call.client.mode |= CLOSING
    call.reply.ok()


@command(
    "RESET",
    "Returns the connection to the state of a new one.",
    arity=1,
    flags=_HANDSHAKE | UNQUEUED | SUBSCRIBED_OK,
    scope=PROXY,
    in_tenant=OWN,
)
def reset(call: Call) -> None:
    client = call.client
    stop_listening(call)
    end_transaction(call.context, client)
    client.mode &= ~(NO_TOUCH | NO_EVICT | REPLY_OFF | REPLY_SKIP | REPLY_SKIP_NEXT)
    client.chose_db = client.resp3 = call.reply.resp3 = False
    set_name(client, b"")
    greet(call)
    call.reply.simple(b"RESET")


@command(
    "SELECT index",
    "Changes the connection's db.",
    arity=2,
    flags=ANY_TIME | FAST,
    dbs=selects_db(1),
    in_tenant=OWN,
)
def select(call: Call) -> None:
    index = parse_int_between(call.args[0], -(2**31), 2**31 - 1)
    call.client.db = call.namespace.dbs.db_at(index)
    call.client.chose_db = True
    call.reply.ok()


@server_command(
    "TIME", "Returns the server's clock.", arity=1, flags=ANY_TIME | FAST, in_tenant=OWN
)
def time_(call: Call) -> None:
    seconds, microseconds = divmod(int(time() * 1e6), 1_000_000)
    call.reply.bulk_array([format_int(seconds), format_int(microseconds)])

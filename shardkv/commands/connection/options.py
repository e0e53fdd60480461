"""The CLIENT subcommands by which a client describes or sets up its own connection."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.connection.handshake import checked_label
from shardkv.engine.call import Call
from shardkv.engine.client import (
    NO_EVICT,
    NO_TOUCH,
    REPLY_OFF,
    REPLY_SKIP,
    REPLY_SKIP_NEXT,
)
from shardkv.engine.command import ADMIN, ANY_TIME, CONNECTION, NO_SCRIPT, OWN
from shardkv.engine.registry import Family
from shardkv.engine.sentinel import set_name
from shardkv.protocol.errors import SYNTAX, ReplyError

command: Final = Family("connection", "connection", CONNECTION)

_FLAGS: Final = NO_SCRIPT | ANY_TIME


@command("CLIENT|ID", "Returns the connection's id.", arity=2, flags=_FLAGS, in_tenant=OWN)
def client_id(call: Call) -> None:
    call.reply.integer(call.client.id)


@command(
    "CLIENT|SETNAME connection-name", "Names the connection.", arity=3, flags=_FLAGS, in_tenant=OWN
)
def setname(call: Call) -> None:
    set_name(call.client, checked_label(call.args[1]))
    call.reply.ok()


@command("CLIENT|GETNAME", "Returns the connection's name.", arity=2, flags=_FLAGS, in_tenant=OWN)
def getname(call: Call) -> None:
    call.reply.bulk_or_null(call.client.name or None)


@command(
    "CLIENT|SETINFO <LIB-NAME libname | LIB-VER libver>",
    "Records which library the client uses.",
    arity=4,
    flags=_FLAGS,
    in_tenant=OWN,
)
def setinfo(call: Call) -> None:
    _, attribute, value = call.args
    if attribute.lower() == b"lib-name":
        call.client.library = checked_label(value, attribute)
    elif attribute.lower() == b"lib-ver":
        call.client.library_version = checked_label(value, attribute)
    else:
        raise ReplyError(b"ERR Unrecognized option '%b'" % attribute[:128])
    call.reply.ok()


@command(
    "CLIENT|NO-EVICT <ON | OFF>",
    "Keeps maxmemory-clients from closing the connection.",
    arity=3,
    flags=ADMIN | _FLAGS,
    in_tenant=OWN,
)
def no_evict(call: Call) -> None:
    _switch(call, NO_EVICT)


@command(
    "CLIENT|NO-TOUCH <ON | OFF>",
    "Keeps the client's commands from counting as uses of keys.",
    arity=3,
    flags=_FLAGS,
    in_tenant=OWN,
)
def no_touch(call: Call) -> None:
    _switch(call, NO_TOUCH)


def _switch(call: Call, mode: i64) -> None:
    word = call.args[1].lower()
    if word == b"on":
        call.client.mode |= mode
    elif word == b"off":
        call.client.mode &= ~mode
    else:
        raise ReplyError(SYNTAX)
    call.reply.ok()


@command(
    "CLIENT|REPLY <ON | OFF | SKIP>",
    "Turns replies on or off, or drops the next one.",
    arity=3,
    flags=_FLAGS,
    in_tenant=OWN,
)
def reply(call: Call) -> None:
    client = call.client
    word = call.args[1].lower()
    if word == b"on":
        client.mode &= ~(REPLY_OFF | REPLY_SKIP)
        call.reply.ok()
    elif word == b"off":
        client.mode |= REPLY_OFF
    elif word != b"skip":
        raise ReplyError(SYNTAX)
    elif not client.mode & REPLY_OFF:
        client.mode |= REPLY_SKIP_NEXT

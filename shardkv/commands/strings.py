"""Strings."""

from typing import Final

from shardkv.commands.call import Call
from shardkv.commands.command import FAST, GROWS, READONLY, WRITE
from shardkv.commands.keyspec import key
from shardkv.commands.table import Family

command: Final = Family("string", "string")


@command("GET key", "Returns a string.", arity=2, flags=READONLY | FAST, keys=key("RO access"))
def get(call: Call) -> None:
    call.reply.bulk_or_null(call.db.string(call.args[0]))


@command(
    "SET key value",
    "Stores a string, whatever the key held.",
    arity=3,
    flags=WRITE | GROWS,
    keys=key("RW access update variable_flags"),
)
def set_(call: Call) -> None:
    call.db.set_string(call.args[0], call.args[1])
    call.reply.ok()

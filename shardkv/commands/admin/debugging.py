"""DEBUG, as far as it can do what Redis's does."""

import time

from shardkv.commands.call import Call
from shardkv.commands.client import is_local
from shardkv.commands.command import ADMIN, ANY_TIME, NO_SCRIPT
from shardkv.commands.shared import CONDITIONS
from shardkv.commands.table import Family
from shardkv.protocol.errors import ReplyError, misused_subcommand
from shardkv.protocol.numbers import parse_float, parse_int

command = Family("server")

_LONGEST_SLEEP = 86400  # seconds
_NOT_ALLOWED = (
    b'ERR DEBUG command not allowed. If the enable-debug-command option is set to "local", you can'
    b" run it from a local connection, otherwise you need to set this option in the configuration"
    b" file, and then restart the server."
)
_HELP = [
    b"DEBUG <subcommand> [<arg> [value] [opt] ...]. Subcommands are:",
    b"SLEEP seconds",
    b"    Stalls the worker of the selected db.",
    b"SET-ACTIVE-EXPIRE <0 | 1>",
    b"    With 0, a key that is due stays until a command looks at it.",
    b"HELP",
    b"    Lists the subcommands.",
]


@command(
    "DEBUG <SLEEP seconds | SET-ACTIVE-EXPIRE on | HELP>",
    "Stalls a worker or stops the expiry cycle, for tests.",
    arity=-2,
    flags=ADMIN | NO_SCRIPT | ANY_TIME,
)
def debug(call: Call) -> None:
    allowed = call.host.shared.settings.enable_debug_command
    if allowed == "no" or (allowed == "local" and not is_local(call.client.address)):
        raise ReplyError(_NOT_ALLOWED)
    match [call.args[0].lower(), *call.args[1:]]:
        case [b"sleep", text]:
            seconds = parse_float(text)
            if not 0 <= seconds <= _LONGEST_SLEEP:
                raise ReplyError(b"ERR The sleep must last from 0 to %d seconds" % _LONGEST_SLEEP)
            time.sleep(seconds)
            call.reply.ok()
        case [b"set-active-expire", on]:
            call.host.share(CONDITIONS, b"lazy expiry only", None if parse_int(on) else True)
            call.reply.ok()
        case [b"help"]:
            call.reply.array(len(_HELP))
            for line in _HELP:
                call.reply.simple(line)
        case _:
            raise misused_subcommand(b"DEBUG", call.args[0])

"""The HELP subcommand of every command that has subcommands."""

from shardkv.engine.call import Call
from shardkv.engine.command import ANY_TIME, CONNECTION, OWN
from shardkv.engine.registry import COMMANDS, Family

# The ACL categories that HELP shares with the other subcommands.
_SUBJECTS = {"connection", "keyspace", "scripting", "stream"}


def declare_help() -> None:
    for parent in COMMANDS.values():
        if parent.subcommands and b"help" not in parent.subcommands:
            word = parent.word.decode()
            parent.summary = parent.summary or f"Groups the {word} subcommands."
            shared = _SUBJECTS.intersection(*(c.categories for c in parent.subcommands.values()))
            declare = Family(parent.family, " ".join(sorted(shared)), CONNECTION)
            declare(
                f"{word}|HELP", "Lists the subcommands.", arity=2, flags=ANY_TIME, in_tenant=OWN
            )(_help)


def _help(call: Call) -> None:
    word = call.command.word
    lines = [word + b" <subcommand> [<arg> [value] [opt] ...]. Subcommands are:"]
    for name, subcommand in COMMANDS[word.lower()].subcommands.items():
        lines.append(f"{name.upper().decode()} {subcommand.syntax}".strip().encode())
        lines.append(b"    " + subcommand.summary.encode())
    call.reply.array(len(lines))
    for line in lines:
        call.reply.simple(line)

"""Writes the table of commands in docs/compatibility.md from the declarations."""

import sys
from pathlib import Path

from shardkv.commands.admin.unsupported import UNSUPPORTED
from shardkv.engine.command import CONNECTION, DB, PROXY, SERVER, Command
from shardkv.engine.registry import ALL_COMMANDS, load_commands

MARKER = "<!-- The rest is written by `python -m shardkv.commands.admin.reference FILE`. -->"

_PLACES = {DB: "worker", CONNECTION: "anywhere", PROXY: "proxy", SERVER: "supervisor"}


def with_commands(page: str) -> str:
    """`page` with everything after the marker written afresh. The commands must be loaded."""
    runnable = [each for each in ALL_COMMANDS if each.handler and not each.name.endswith(b"|help")]
    runnable.sort(key=lambda each: each.name)
    supported = [each for each in runnable if each.summary != UNSUPPORTED]
    refused = [f"`{_name(each)}`" for each in runnable if each.summary == UNSUPPORTED]
    sections = [MARKER, "### Not supported", ", ".join(refused) + "."]
    for family in sorted({each.family for each in supported}):
        rows = [_row(each) for each in supported if each.family == family]
        table = ["| command | runs | what it does |", "|---|---|---|", *rows]
        sections += [f"### {family.replace('-', ' ').capitalize()}", "\n".join(table)]
    return page.partition(MARKER)[0] + "\n\n".join(sections) + "\n"


def _name(command: Command) -> str:
    return command.name.decode().upper().replace("|", " ")


def _row(command: Command) -> str:
    usage = f"{_name(command)} {command.syntax}".strip()
    cells = [f"`{usage}`", _PLACES[command.scope], command.summary]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    load_commands()
    page_path = Path(sys.argv[1])
    page_path.write_text(with_commands(page_path.read_text()))

"""`shardkv restore`: loads a db or a tenant into a running server, from a file or its history."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from shardkv.config.times import parse_time
from shardkv_supervisor.tools.selection import db_number_or_name, map_of, tenant_name
from shardkv_supervisor.tools.server_client import add_connection_options
from shardkv_supervisor.tools.transferring import Conversation, add_selection_options, conversation

_PIECE_SIZE = 1 << 20


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "shardkv restore", description="Replaces a db or a tenant, all at once.", add_help=False
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="an RDB file, ours or Redis's"
    )
    source.add_argument(
        "--until",
        type=_time,
        metavar="TIME",
        help="in place of a file, the data as it was just before TIME: Unix seconds, ISO 8601,"
        " or like '10m ago' (see `shardkv history`)",
    )
    add_selection_options(parser, "the server's db (default: the URL's, or all of a tenant's)")
    parser.add_argument(
        "--from-db",
        type=db_number_or_name,
        help="the db in the file or the past (default: the same)",
    )
    parser.add_argument(
        "--from-tenant",
        type=tenant_name,
        metavar="NAME",
        help="the tenant in a whole server's file or the past (default: the same)",
    )
    parser.add_argument("--replace", action="store_true", help="even if it is not empty")
    add_connection_options(parser)
    options = parser.parse_args(arguments)
    if options.from_db is not None and options.db is None and "db" not in (options.url or {}):
        parser.error("--from-db needs --db")
    with conversation(options) as talk, contextlib.ExitStack() as files:
        server, bars = talk.server, talk.bars
        file = options.file and files.enter_context(options.file.open("rb"))
        size = os.fstat(file.fileno()).st_size if file else 0
        origin = [size] if file else ["UNTIL", options.until]
        if talk.tenant is None:
            words = ["RESTOREALL" if talk.db is None else "RESTOREDB", *origin]
        else:
            words = ["TENANT", "RESTORE", talk.tenant, *origin, *talk.tenant_db()]
        if talk.from_db is not None:
            words += ["FROM", talk.from_db]
        if options.from_tenant is not None:
            words += ["FROMTENANT", options.from_tenant]
        server.send_command(*words, *(["REPLACE"] if options.replace else []))
        if file:
            _upload(talk, file, size)
        bar = bars.add_task("Loading", total=100)
        while isinstance(reply := server.read_response(), int):
            bars.update(bar, completed=reply)
    counts = map_of(reply)
    whats = (b"libraries", b"expired", b"evicted")
    more = [f"{counts[what]} {what.decode()}" for what in whats if counts.get(what)]
    print(f"Restored {talk.subject(options)}: {counts[b'keys']} keys", *more, sep=", ")
    if counts.get(b"libraries-unknown"):
        print("Its function libraries stay as they are, since they have changed too much since.")


def _time(text: str) -> int:
    try:
        return parse_time(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _upload(talk: Conversation, file: BinaryIO, size: int) -> None:
    talk.server.read_response()
    bar = talk.bars.add_task("Uploading", total=size)
    while piece := file.read(min(_PIECE_SIZE, size - file.tell())):
        talk.server.send_packed_command([piece])
        talk.bars.advance(bar, len(piece))
    talk.bars.remove_task(bar)

"""`shardkv restore`: loads a db or a tenant from an RDB file into a running server."""

import argparse
import os
from pathlib import Path

from shardkv_supervisor.tools.selection import db_number_or_name, map_of, tenant_name
from shardkv_supervisor.tools.server_client import add_connection_options
from shardkv_supervisor.tools.transferring import add_selection_options, conversation

_PIECE_SIZE = 1 << 20


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "shardkv restore", description="Replaces a db or a tenant, all at once.", add_help=False
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="an RDB file, ours or Redis's")
    add_selection_options(parser, "the server's db (default: the URL's, or all of a tenant's)")
    parser.add_argument(
        "--from-db", type=db_number_or_name, help="the file's db (default: the same)"
    )
    parser.add_argument(
        "--from-tenant",
        type=tenant_name,
        metavar="NAME",
        help="the tenant in a whole server's file (default: the same)",
    )
    parser.add_argument("--replace", action="store_true", help="even if it is not empty")
    add_connection_options(parser)
    options = parser.parse_args(arguments)
    if options.from_db is not None and options.db is None and "db" not in (options.url or {}):
        parser.error("--from-db needs --db")
    with conversation(options) as talk, options.file.open("rb") as file:
        server, bars = talk.server, talk.bars
        size = os.fstat(file.fileno()).st_size
        if talk.tenant is None:
            words = ["RESTOREALL" if talk.db is None else "RESTOREDB", size]
        else:
            words = ["TENANT", "RESTORE", talk.tenant, size, *talk.tenant_db()]
        if talk.from_db is not None:
            words += ["FROM", talk.from_db]
        if options.from_tenant is not None:
            words += ["FROMTENANT", options.from_tenant]
        server.send_command(*words, *(["REPLACE"] if options.replace else []))
        server.read_response()
        bar = bars.add_task("Uploading", total=size)
        while piece := file.read(min(_PIECE_SIZE, size - file.tell())):
            server.send_packed_command([piece])
            bars.advance(bar, len(piece))
        bars.reset(bar, description="Loading", total=100)
        while isinstance(reply := server.read_response(), int):
            bars.update(bar, completed=reply)
    counts = map_of(reply)
    whats = (b"libraries", b"expired", b"evicted")
    more = [f"{counts[what]} {what.decode()}" for what in whats if counts.get(what)]
    print(f"Restored {talk.subject(options)}: {counts[b'keys']} keys", *more, sep=", ")

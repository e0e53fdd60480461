"""`shardkv restore`: loads one db of an RDB file into a running server."""

import argparse
import os
from pathlib import Path

from shardkv_supervisor.tools.server_client import add_connection_options
from shardkv_supervisor.tools.transferring import chosen_db, conversation, db_index

_PIECE_SIZE = 1 << 20


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "shardkv restore", description="Replaces one db, all at once.", add_help=False
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="an RDB file, ours or Redis's")
    parser.add_argument("--db", type=db_index, help="the server's db (default: the URL's)")
    parser.add_argument("--from-db", type=db_index, help="the file's db (default: the same)")
    parser.add_argument("--replace", action="store_true", help="even if the db is not empty")
    add_connection_options(parser)
    options = parser.parse_args(arguments)
    db = chosen_db(options)
    if db is None:
        parser.error("say which db to restore, with --db")
    words = [] if options.from_db is None else ["FROM", options.from_db]
    if options.replace:
        words.append("REPLACE")
    with conversation(options, db) as (server, bars), options.file.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        server.send_command("RESTOREDB", size, *words)
        server.read_response()
        bar = bars.add_task("Uploading", total=size)
        while piece := file.read(min(_PIECE_SIZE, size - file.tell())):
            server.send_packed_command([piece])
            bars.advance(bar, len(piece))
        bars.reset(bar, description="Loading", total=100)
        while isinstance(reply := server.read_response(), int):
            bars.update(bar, completed=reply)
    counts = reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))
    left_out = [f"{counts[why]} {why.decode()}" for why in (b"expired", b"evicted") if counts[why]]
    print(f"Restored db {db}: {counts[b'keys']} keys", *left_out, sep=", ")

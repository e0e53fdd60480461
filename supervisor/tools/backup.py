"""`shardkv backup`: takes an RDB file of a db, a tenant or a whole running server."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from shardkv.persistence.files import sync_path
from shardkv_supervisor.tools.server_client import add_connection_options
from shardkv_supervisor.tools.transferring import add_selection_options, conversation


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "shardkv backup", description="Writes an RDB file of one instant.", add_help=False
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    add_selection_options(parser, "this db alone, by number or name (default: the URL's, or all)")
    add_connection_options(parser)
    options = parser.parse_args(arguments)
    with conversation(options) as talk, _replacing(options.file) as file:
        server, bars = talk.server, talk.bars
        bar = bars.add_task("Taking a snapshot", total=None)
        if talk.tenant is None:
            server.send_command("DUMPALL" if talk.db is None else "DUMPDB")
        else:
            server.send_command("TENANT", "DUMP", talk.tenant, *talk.tenant_db())
        while not isinstance(size := server.read_response(), int):
            pass
        bars.update(bar, description="Downloading", total=size)
        left = size
        while left:
            left -= file.write(server.read_response())
            bars.update(bar, completed=size - left)
    print(f"Backed up {talk.subject(options)}: {size} bytes in {options.file}")


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """An older backup stands until the new one is whole and on disk."""
    if path.exists() and not path.is_file():
        raise OSError(0, "it is not a regular file")
    path = path.resolve()
    fd, draft = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        with open(fd, "wb") as file:
            yield file
        sync_path(draft)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    sync_path(path.parent)

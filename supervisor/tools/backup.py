"""`shardkv backup`: takes an RDB file of a db, a tenant or a whole running server."""

import argparse
import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from shardkv.persistence.files import describe, sync_path
from shardkv_supervisor.tools.server_client import add_connection_options
from shardkv_supervisor.tools.transferring import add_selection_options, conversation

_STDOUT = 1


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "shardkv backup", description="Writes an RDB file of one instant.", add_help=False
    )
    parser.add_argument("file", metavar="FILE", help="where to write it; - is standard output")
    parser.add_argument(
        "--keep",
        type=_count,
        metavar="N",
        help="put the time into FILE's name, and delete all but the last N such files",
    )
    add_selection_options(parser, "this db alone, by number or name (default: the URL's, or all)")
    add_connection_options(parser)
    options = parser.parse_args(arguments)
    series = Path(options.file)
    is_streamed = options.file == "-"
    if is_streamed and options.keep:
        parser.error("--keep needs a file's name, not -")
    # Were it closed, the connection to the server would take its descriptor.
    if is_streamed and sys.stdout is None:
        parser.error("standard output is closed")
    if is_streamed and sys.stdout.isatty():
        parser.error("standard output is a terminal; redirect it, or give a file's name")
    if options.keep and (options.file.endswith("/") or os.path.isdir(series)):
        parser.error(f"--keep needs a file's name, such as {series / 'all.rdb'}")
    if is_streamed:
        options.file = "standard output"
    elif options.keep:
        options.file = _dated(series)
    # As with Ctrl-C, the unfinished file is then removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    output = _standard_output() if is_streamed else _replacing(Path(options.file))
    with conversation(options) as talk, output as file:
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
    summary = f"Backed up {talk.subject(options)}: {size} bytes in {options.file}"
    print(summary, file=sys.stderr if is_streamed else sys.stdout)
    if options.keep:
        try:
            _prune(series, options.file, options.keep)
        except OSError as error:
            sys.exit(f"shardkv: cannot delete older backups: {describe(error)}")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("it takes a number from 1 up")
    return int(text)


def _dated(series: Path) -> Path:
    return series.with_stem(f"{series.stem}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}")


def _prune(series: Path, newest: Path, keep: int) -> None:
    """Delete the series' oldest files, and the drafts that killed runs left before those kept.

    `newest` stays whatever its name, since the clock may have been set back.
    """
    dated = re.escape(series.stem) + r"-\d{8}T\d{6}Z" + re.escape(series.suffix)
    names = sorted(os.listdir(series.parent), reverse=True)
    others = [name for name in names if re.fullmatch(dated, name) and name != newest.name]
    oldest_kept = min([newest.name, *others[: keep - 1]])
    drafts = [name for name in names if re.fullmatch(rf"{dated}\.\w+\.partial", name)]
    for name in others[keep - 1 :] + [draft for draft in drafts if draft < oldest_kept]:
        series.with_name(name).unlink(missing_ok=True)
        print(f"Deleted {series.with_name(name)}")


@contextlib.contextmanager
def _standard_output() -> Iterator[IO[bytes]]:
    """Not `sys.stdout`, which the progress bars replace while they show."""
    with open(_STDOUT, "wb", closefd=False) as file:
        yield file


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

"""What `shardkv backup` and `shardkv restore` share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import redis
from rich.console import Console
from rich.progress import Progress

from shardkv_supervisor.tools.server_client import connect

_PATIENCE = 120  # Seconds. During a transfer the server sends something several times a second.
_ADVICE = {
    "BUSYKEY": "Pass --replace to overwrite it.",
    "NODB": "Choose one with --from-db.",
}


def db_index(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("a db is a number from 0 up")
    return int(text)


def chosen_db(options: argparse.Namespace) -> int | None:
    """The db given by --db, or else the one in the URL."""
    db: int | None = (options.url or {}).get("db") if options.db is None else options.db
    return db


@contextlib.contextmanager
def conversation(options: argparse.Namespace, db: int) -> Iterator[tuple[Any, Progress]]:
    """Yield a connection, and progress bars that show only on a terminal.

    A failure ends the program with a one-line message.
    """
    console = Console(stderr=True)
    bars = Progress(console=console, transient=True, disable=not console.is_terminal)
    try:
        with connect(options, db=db, socket_timeout=_PATIENCE) as client, bars:
            yield client.connection_pool.get_connection(), bars
    except redis.RedisError as error:
        advice = _ADVICE.get(str(error).partition(" ")[0], "")
        sys.exit(f"shardkv: {error} {advice}".rstrip())
    except OSError as error:
        sys.exit(f"shardkv: {options.file}: {error.strerror}")
    except KeyboardInterrupt:
        sys.exit(130)

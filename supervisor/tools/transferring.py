"""What `shardkv backup`, `restore` and `history` share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import redis
from rich.console import Console
from rich.progress import Progress

from shardkv_supervisor.tools.selection import db_number, db_number_or_name, tenant_name
from shardkv_supervisor.tools.server_client import connect

_PATIENCE = 120  # Seconds. During a transfer the server sends something several times a second.
_ADVICE = {
    "BUSYKEY": "Pass --replace to overwrite it.",
    "NODB": "Choose one with --from-db.",
    "NOTENANT": "Choose one with --from-tenant.",
    "NOTARGET": "Say which, with --db or --tenant.",
}


def add_selection_options(parser: argparse.ArgumentParser, db_help: str) -> None:
    parser.add_argument(
        "--tenant", type=tenant_name, metavar="NAME", help="as the host: this tenant"
    )
    parser.add_argument("--db", type=db_number_or_name, help=db_help)


@dataclass(frozen=True)
class Conversation:
    server: Any  # A connection. Unless `tenant` is given, it has `db` selected.
    bars: Progress
    tenant: str | None  # The one that the host names. A tenant's own client needs to name none.
    db: int | None
    from_db: int | None

    def subject(self, options: argparse.Namespace) -> str:
        dbs = "every db" if self.db is None else f"db {self.db}"
        return f"{dbs} of tenant {options.tenant}" if options.tenant else dbs

    def tenant_db(self) -> list[Any]:
        """The words that name the db to a subcommand of TENANT."""
        return [] if self.db is None else ["DB", self.db]


@contextlib.contextmanager
def conversation(options: argparse.Namespace) -> Iterator[Conversation]:
    """Connect, and look up the dbs' names. The progress bars show only on a terminal.

    A failure ends the program with a one-line message.
    """
    console = Console(stderr=True)
    bars = Progress(console=console, transient=True, disable=not console.is_terminal)
    url = options.url or {}
    tenant = None if options.tenant == url.get("username", options.user) else options.tenant
    given = (url.get("db") if options.db is None else options.db, vars(options).get("from_db"))
    try:
        with connect(options, db=0, socket_timeout=_PATIENCE) as client, bars:
            if options.tenant and tenant is None:
                # The login is the tenant's only if there is one. Otherwise it is the host's user.
                client.execute_command("INFO", "server", f"tenant={options.tenant}")
            db, from_db = (None if d is None else db_number(client, d, tenant) for d in given)
            server = client.connection_pool.get_connection()
            if tenant is None and db:
                server.send_command("SELECT", db)
                server.read_response()
            yield Conversation(server, bars, tenant, db, from_db)
    except redis.RedisError as error:
        advice = _ADVICE.get(str(error).partition(" ")[0], "")
        if isinstance(error, redis.exceptions.NoPermissionError) and "'tenant|" in str(error):
            advice = "(a tenant's own users leave out --tenant)"
        sys.exit(f"shardkv: {error} {advice}".rstrip())
    except OSError as error:
        file = vars(options).get("file")
        sys.exit(f"shardkv: {file}: {error.strerror}" if file else f"shardkv: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

"""The options of `shardkv migrate`, the order of its steps, and what it tells the operator."""

import argparse
import contextlib
import os
import signal
import sys

import redis
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from shardkv.commands.admin.memory_report import human_size
from shardkv.config.master_address import MasterAddress, MasterUrl, address_of_url
from shardkv.config.text import to_bytes
from shardkv_supervisor.tools.migrate import checks
from shardkv_supervisor.tools.migrate.cut_over import CutOver, TooSlowError
from shardkv_supervisor.tools.migrate.following import Following
from shardkv_supervisor.tools.migrate.sides import (
    MigrationError,
    Source,
    Target,
    TenantTarget,
    keys_by_db,
)
from shardkv_supervisor.tools.selection import tenant_name
from shardkv_supervisor.tools.server_client import (
    DiscreetParser,
    add_connection_options,
    connect,
    readable_file,
)
from shardkv_supervisor.tools.tenant import add_tenant, warn_of_open_host

_PASSWORD_VARIABLE = "SHARDKV_SOURCE_AUTH"
_REPLY_PATIENCE = 30  # seconds
_CUT_OVER_TRIES = 3


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    client = connect(options, db=0, socket_timeout=_REPLY_PATIENCE)
    target = TenantTarget(client, options.tenant) if options.tenant else Target(client)
    migration = _Migration(_source(options), target, options)
    try:
        migration.run()
    except MigrationError as error:
        migration.take_back()
        sys.exit(f"shardkv: {str(error).rstrip('.')}.\n{migration.state()}")
    except KeyboardInterrupt:
        print(f"shardkv: interrupted.\n{migration.state()}", file=sys.stderr)
        sys.exit(130)
    print(migration.state())


def _parser() -> argparse.ArgumentParser:
    parser = DiscreetParser(
        "shardkv migrate",
        description="Copies a running Redis, Valkey or shardkv, and follows its writes. The"
        " connection options name the shardkv that takes it in. Run it again to go on.",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "source",
        type=_address,
        metavar="URL",
        help=f"{MasterUrl.syntax}; {_PASSWORD_VARIABLE} keeps the password out of ps",
    )
    add(
        "--tenant", type=tenant_name, metavar="NAME", help="into this tenant, made if it is missing"
    )
    add("--cut-over", action="store_true", help="then stop the source's writes, and take over")
    add("--replace", action="store_true", help="even if the target has data, which is lost")
    add(
        "--timeout",
        type=_seconds,
        default=30,
        metavar="SECONDS",
        help="give up on a link that fails for so long (default: %(default)s)",
    )
    for name in ("cacert", "cert", "key"):
        add(
            f"--source-{name}", type=readable_file, metavar="FILE", help=f"--{name}, for the source"
        )
    add_connection_options(parser)
    return parser


def _address(url: str) -> MasterAddress:
    try:
        address = address_of_url(url)
    except ValueError as error:
        # argparse would otherwise print the URL, and with it the password.
        raise argparse.ArgumentTypeError(str(error)) from None
    return address._replace(password=address.password or os.environ.get(_PASSWORD_VARIABLE, ""))


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError("a timeout is a number of seconds, from 0 up")


def _source(options: argparse.Namespace) -> Source:
    host, port, user, password, tls = options.source
    files = {name: getattr(options, f"source_{name}") for name in ("cacert", "cert", "key")}
    place = argparse.Namespace(
        host=host, port=port, tls=tls, url=None, socket=None, user=None, password=None, **files
    )
    # These override REDISCLI_AUTH, which is the target's password.
    login = {"username": to_bytes(user) or None, "password": to_bytes(password) or None}
    client: redis.Redis = connect(place, socket_timeout=_REPLY_PATIENCE, **login)
    return Source(client, options.source)


class _Migration:
    def __init__(self, source: Source, target: Target, options: argparse.Namespace) -> None:
        self._source = source
        self._target = target
        self._options = options
        self._cut_over: CutOver | None = None
        self._following: Following | None = None
        self._is_following = False
        self._has_begun = False  # The target was a master until this run.
        self._has_created = False

    def run(self) -> None:
        source, target, options = self._source, self._target, self._options
        checks.check_roles(source, target)
        master = target.master() if target.exists() else None
        self._is_following = master == source.address[:2]
        if not (self._is_following and checks.is_copy_of(source, target)):
            self._is_following = False
            checks.check_not_left_behind(source)
            if not options.replace:
                checks.check_vacancy(target)
            for note in checks.check_fit(source, target):
                print(f"Note: {note}", flush=True)
        if options.cut_over:
            self._cut_over = CutOver(source, target)
        if target.tenant and not target.exists():
            self._create(target.tenant)
        self._is_following, self._has_begun = True, master is None
        target.follow(source)
        print(f"Following {source.address}.", flush=True)
        self._catch_up()
        if self._cut_over is not None:
            self._take_over(self._cut_over)

    def take_back(self) -> None:
        """If the link has never worked, the target still has its own data and can serve it."""
        target = self._target
        if not self._has_begun or (self._following and self._following.has_copied):
            return
        with contextlib.suppress(MigrationError):
            link = target.own_info("replication")
            has_been_up = link.get("master_link_down_since_seconds") != "-1"
            if link["role"] == "slave" and has_been_up:
                return
            target.promote()
            target.forget_source()
            if self._has_created:
                target.run("TENANT", "DELETE", target.tenant or "")
            self._is_following = self._has_created = False

    def state(self) -> str:
        """How the two sides are left."""
        name, cut_over = self._target.name, self._cut_over
        if cut_over is not None and cut_over.is_promoted:
            return (
                f"Cut over: {name} takes writes, and has all {cut_over.keys:,} keys. Writes stopped"
                f" for {cut_over.seconds * 1000:.0f} ms. Point the clients at it now.\n"
                + cut_over.state_of_source()
            )
        if cut_over is not None and cut_over.is_fenced:
            return (
                f"WARNING: the cut-over stopped half way, and it may be that NEITHER side takes"
                f" writes. Ask {name} for its ROLE. If it is a master, it has every write. If not,"
                f" run this again, or undo what follows.\n{cut_over.state_of_source()}"
            )
        if self._is_following:
            return (
                f"The source serves as before, and {name} is set to follow it, read-only. Run this"
                f" again with --cut-over to finish. `{self._target.promotion_command()}` ends the"
                " following."
            )
        return "The source serves as before." if self._has_created else "Nothing was changed."

    def _create(self, tenant: str) -> None:
        databases = checks.databases_for(self._source)
        with self._target.talking():
            url = add_tenant(self._target.client, tenant, {"databases": str(databases)})
        self._has_created = True
        print(f"Created tenant {tenant}. Its URL is shown only this once: {url}", flush=True)
        warn_of_open_host(self._options)

    def _catch_up(self) -> None:
        console = Console(stderr=True)
        text = TextColumn("{task.description}", markup=False)
        columns = (text, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        with bars:
            self._following = Following(self._source, self._target, bars, self._options.timeout)
            lag = self._following.wait_until_close()
        keys = sum(keys_by_db(self._target.own_info("keyspace")).values())
        print(f"In sync: {keys:,} keys, {human_size(lag)} behind.", flush=True)

    def _take_over(self, cut_over: CutOver) -> None:
        checks.check_room_to_write(self._target)
        for tries_left in reversed(range(_CUT_OVER_TRIES)):
            try:
                cut_over.run()
                break
            except TooSlowError as error:
                if not tries_left or cut_over.is_fenced:
                    raise
                print(f"The source takes writes again, since {error}.", flush=True)
                self._catch_up()

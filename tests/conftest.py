import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import incidents
from support.local import LocalServer
from support.processes import REDIS, SHARDKV, ServerProcess, real_redis

# Many tests stall or kill a worker on purpose, and know which dbs it has.
_STAY_PUT = ("--auto-isolate", 0)
# The reason for a skip names Redis, Valkey or one of their programs as missing or too old.
_LACK_OF_REDIS = re.compile(
    r"(?<![\w-])(redis|valkey)(-server(-7\.2)?|-cli|-benchmark|-check-\w+)? ", re.IGNORECASE
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a comparison with Redis must run, or a broken install would go unnoticed."""
    report = yield
    if os.environ.get("CI") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if _LACK_OF_REDIS.search(reason):
            report.outcome = "failed"
            report.longrepr = f"In CI a test that needs Redis may not be skipped. {reason}"
    return report


@pytest.fixture(autouse=True)
def no_unexpected_incidents(monkeypatch):
    """A test asks for a restart by killing the process, or else through `server.incidents`."""

    def kill(pid, number, send=os.kill):
        if number not in (0, signal.SIGSTOP, signal.SIGCONT):
            incidents.killed.add(pid)
        send(pid, number)

    monkeypatch.setattr(os, "kill", kill)
    yield
    unexpected = [line for each in list(incidents.watched) for line in each.take_unexpected()]
    assert not unexpected, "\n".join(unexpected)


@pytest.fixture
def local():
    return LocalServer()


@pytest.fixture
def r(local):
    return local.client()


@pytest.fixture
def make_server(tmp_path):
    """Makes servers that are not yet started, and kills them afterwards.

    `real` is True for Redis 8.8, or the program of another server: REDIS_7_2 or VALKEY.
    """
    servers = []
    numbers = itertools.count()

    def make(*flags, real=False):
        directory = tmp_path / f"data-{next(numbers)}"
        if real:
            servers.append(real_redis(directory, *flags, name=REDIS if real is True else real))
        else:
            servers.append(ServerProcess(SHARDKV, directory, *_STAY_PUT, "--workers", 2, *flags))
        return servers[-1]

    yield make
    for server in servers:
        server.kill()


@pytest.fixture
def server(make_server):
    """A running server with two workers: even dbs on one, odd dbs on the other."""
    return make_server().start()


@pytest.fixture
def reference(make_server):
    """A running Redis; the test is skipped where there is none, and in CI it fails."""
    return make_server(real=True).start()


@pytest.fixture
def run_worker(tmp_path):
    """Runs a module, such as Celery, that can import `support.jobs`."""
    workers = []

    def run(module, *arguments):
        with (tmp_path / f"{module}.log").open("ab") as log:
            worker = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                cwd=Path(__file__).parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        workers.append(worker)
        return worker

    yield run
    for worker in workers:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


def _serve_module(tmp_path_factory, *flags):
    running = ServerProcess(SHARDKV, tmp_path_factory.mktemp("shared") / "data", *_STAY_PUT, *flags)
    try:
        yield running.start()
    finally:
        running.kill()


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """Like `server`, with DEBUG allowed, but one for all the tests of a module."""
    yield from _serve_module(tmp_path_factory, "--workers", 2, "--enable-debug-command", "local")


@pytest.fixture
def reused_server(shared_server):
    """`shared_server`, whose clients, keys, users and settings are put back after each test."""
    admin = shared_server.wire()
    admin("HELLO 3")
    settings = admin("CONFIG GET *")
    admin.close()
    yield shared_server
    admin = shared_server.wire()
    admin("HELLO 3")
    for command in ("CLIENT UNPAUSE", "CLIENT KILL SKIPME yes", "FLUSHALL", "CONFIG RESETSTAT"):
        admin(command)
    admin("ACL", "DELUSER", "none", *(set(admin("ACL USERS")) - {b"default"}))
    for name, _ in admin("CONFIG GET *").items() - settings.items():
        assert admin("CONFIG", "SET", name, settings[name]) == "OK"
    admin.close()


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{}-workers".format)
def any_shared_server(request, tmp_path_factory):
    yield from _serve_module(tmp_path_factory, "--workers", request.param)


@pytest.fixture
def any_reused_server(any_shared_server):
    """One a module for each count of workers. It loses its clients and keys after each test."""
    yield any_shared_server
    admin = any_shared_server.wire()
    admin("CLIENT KILL SKIPME yes")
    assert admin("FLUSHALL") == "OK"
    admin.close()

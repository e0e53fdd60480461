"""The server under systemd, as a daemon, and as process 1."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from support.disks import kill_worker, shard_info, wait_for_worker
from support.processes import HOST, SHARDKV, Wire, free_port, wait_until

# As systemd does: the sockets become descriptors 3 and up of the process that LISTEN_PID names.
ACTIVATE = """
import fcntl, os, sys
fds = [fcntl.fcntl(int(fd), fcntl.F_DUPFD_CLOEXEC, 100) for fd in sys.argv[1].split(",")]
for at, fd in enumerate(fds):
    os.dup2(fd, 3 + at)
os.environ.update(LISTEN_FDS=str(len(fds)), LISTEN_PID=str(os.getpid()))
os.execv(sys.argv[2], sys.argv[2:])
"""
NEW_PIDS = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


class Systemd:
    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.socket.settimeout(30)
        self.environment = {**os.environ, "NOTIFY_SOCKET": address}

    def hear(self, start):
        """Every line up to the message that has one with this start."""
        lines = []
        while not any(line.startswith(start) for line in lines):
            lines += self.socket.recv(4096).decode().splitlines()
        return lines


@pytest.fixture
def systemd():
    listener = Systemd(f"@shardkv-test-{os.getpid()}")
    with listener.socket:
        yield listener


def activate(server, sockets, environment):
    fds = [each.fileno() for each in sockets]
    server.program = [sys.executable, "-c", ACTIVATE, ",".join(map(str, fds)), *SHARDKV]
    return server.launch(pass_fds=fds, env=environment)


def children_of(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def test_systemd_hears_of_the_load_a_death_and_the_final_save(make_server, systemd):
    server = make_server("--appendonly", "no", "--daemonize", "yes", "--supervised", "auto")
    server.launch(env=systemd.environment)
    start = systemd.hear("READY=1")
    assert start[0].startswith("STATUS=Loading") and start[1].startswith("EXTEND_TIMEOUT_USEC=")
    assert "STATUS=Ready to accept connections" in start and "WATCHDOG=1" not in start
    assert [server.wire(db)("SET key 1") for db in (0, 1)] == ["OK", "OK"]

    admin = server.client()
    assert admin.info("server")["process_supervised"] == "systemd"
    os.kill(admin.info("shards")["shard0"]["pid"], signal.SIGKILL)
    assert "worker-0 is" in systemd.hear("STATUS=Degraded")[-1]
    systemd.hear("STATUS=Ready")

    admin.config_set("rdb-key-save-delay", 2_000_000)
    os.killpg(server.process.pid, signal.SIGTERM)
    systemd.hear("STOPPING=1")
    systemd.hear("STATUS=Saving")
    for _ in range(2):
        systemd.hear("EXTEND_TIMEOUT_USEC=")
        assert server.process.poll() is None
    assert server.process.wait(30) == 0
    assert server.start("--daemonize", "no").wire(1)("GET key") == b"1"


def test_the_watchdog_is_fed_through_a_socket_file(make_server, tmp_path_factory):
    systemd = Systemd(str(tmp_path_factory.mktemp("run") / "notify"))
    server = make_server().launch(env={**systemd.environment, "WATCHDOG_USEC": "300000"})
    with systemd.socket:
        systemd.hear("READY=1")
        for _ in range(3):
            assert systemd.hear("WATCHDOG=1") == ["WATCHDOG=1"]
        server.wire().send("SHUTDOWN")
        systemd.hear("STOPPING=1")


def test_a_start_that_is_refused_is_never_ready(make_server, systemd):
    server = make_server()
    (server.directory / "dump.rdb").write_bytes(b"REDIS0011 torn")
    server.launch(env=systemd.environment)
    assert "READY=1" not in systemd.hear("STATUS=Loading")
    assert server.process.wait(30) == 1
    systemd.socket.setblocking(False)
    with pytest.raises(BlockingIOError):
        systemd.hear("READY=1")


def test_passed_sockets_stand_in_for_the_ports(make_server, systemd):
    server = make_server()
    with socket.create_server((HOST, 0)) as plain, socket.create_server((HOST, 0)) as metrics:
        port, metrics_port = plain.getsockname()[1], metrics.getsockname()[1]
        early = Wire(port)
        names = {"LISTEN_FDNAMES": "shardkv.socket:metrics"}
        activate(server, [plain, metrics], systemd.environment | names)
    systemd.hear("READY=1")
    assert early("CONFIG GET port") == [b"port", b"%d" % port]
    assert urllib.request.urlopen(f"http://{HOST}:{metrics_port}/healthz").status == 200
    with pytest.raises(ConnectionRefusedError):
        server.wire()
    wait_for_worker(early, 1, kill_worker(early, 1))


def test_a_forked_worker_has_no_more_descriptors_than_its_replacement(make_server, tmp_path):
    server = make_server("--logfile", tmp_path / "log", "--metrics-port", free_port())
    wire = server.start("--unixsocket", tmp_path / "socket").wire()

    def descriptors():
        paths = Path(f"/proc/{shard_info(wire, 1)['pid']}/fd").iterdir()
        return sorted(os.readlink(path).partition(":[")[0] for path in paths)

    forked = descriptors()
    wait_for_worker(wire, 1, kill_worker(wire, 1))
    assert forked == descriptors()


def test_sockets_for_another_process_are_left_alone(make_server):
    server = make_server().start(env={**os.environ, "LISTEN_FDS": "1", "LISTEN_PID": "1"})
    assert server.wire()("PING") == "PONG"


def test_a_passed_socket_that_does_not_listen_refuses_the_start(make_server):
    with socket.socket() as idle:
        server = activate(make_server(), [idle], os.environ)
    assert server.process.wait(30) == 1
    assert "must be a ListenStream" in server.log()


def test_a_daemon_is_ready_when_the_command_ends(tmp_path):
    port, pidfile, config = free_port(), tmp_path / "run.pid", tmp_path / "redis.conf"
    config.write_text(
        f"daemonize yes\nsupervised auto\npidfile {pidfile}\nlogfile {tmp_path}/log\n"
        f"dir {tmp_path}/data\nport {port}\nworkers 1\n"
    )
    subprocess.run([*SHARDKV, config], check=True, capture_output=True)
    pid = int(pidfile.read_text())
    try:
        assert Wire(port)("SET key 1") == "OK"
        assert os.getsid(pid) == pid
        second = subprocess.run([*SHARDKV, config], capture_output=True, text=True)
        assert second.returncode == 1 and "already in use" in second.stderr
        assert int(pidfile.read_text()) == pid
    finally:
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not pidfile.exists())
    assert "shardkv has stopped" in (tmp_path / "log").read_text()


def test_a_pidfile_that_cannot_be_written_is_only_a_warning(make_server, tmp_path):
    server = make_server("--pidfile", tmp_path / "missing" / "run.pid").start()
    assert "cannot write pidfile" in server.log()


def test_process_one_reaps_orphans_and_saves_on_sigterm(make_server):
    if not shutil.which("unshare") or subprocess.call([*NEW_PIDS, "true"]):
        pytest.skip("there is no way to make a pid namespace")
    server = make_server("--appendonly", "no", "--daemonize", "yes")
    server.program = [*NEW_PIDS, "sh", "-c", '(sleep 600 &); exec "$@"', "sh", *SHARDKV]
    assert server.start().wire()("SET key 1") == "OK"
    (init,) = children_of(server.process.pid)
    orphan, supervisor = children_of(init)
    os.kill(orphan, signal.SIGKILL)
    wait_until(lambda: children_of(init) == [supervisor])
    os.kill(init, signal.SIGTERM)
    assert server.process.wait(30) == 0
    server.program = SHARDKV
    assert server.start("--daemonize", "no").wire()("GET key") == b"1"

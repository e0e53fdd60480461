"""The files in deploy/, as the tools that read them judge them."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import redis

from support.processes import SHARDKV, free_port, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


@needs("systemd-analyze")
def test_the_units_are_valid_and_hardened(tmp_path):
    names = ["shardkv.service", "ha/shardkv-sentinel.service", "shardkv-backup.service"]
    names += ["shardkv.socket", "shardkv-backup.timer"]
    units = [tmp_path / Path(name).name for name in names]
    for name, unit in zip(names, units, strict=True):
        text = (DEPLOY / name).read_text()
        unit.write_text(re.sub(r"(?<=ExecStart=)\S+", sys.executable, text))  # it must exist
    (tmp_path / "shardkv.service.d").mkdir()
    shutil.copy(DEPLOY / "ha/network.conf", tmp_path / "shardkv.service.d")
    verdict = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert verdict.returncode == 0 and "shardkv" not in verdict.stderr
    for service in units[:3]:
        score = ["systemd-analyze", "security", "--offline=true", "--threshold=24", service]
        subprocess.run(score, check=True, capture_output=True)


@needs("docker-compose")
def test_the_stack_needs_a_password_publishes_on_loopback_and_mounts_files_that_exist():
    command = ["docker-compose", "--profile", "monitoring", "config", "--format", "json"]
    environment = {**os.environ, "SHARDKV_PASSWORD": ""}
    refused = subprocess.run(command, cwd=DEPLOY, env=environment, capture_output=True, text=True)
    assert refused.returncode and "SHARDKV_PASSWORD" in refused.stderr
    environment["SHARDKV_PASSWORD"] = "secret"
    services = json.loads(subprocess.check_output(command, cwd=DEPLOY, env=environment))["services"]
    assert services["shardkv"]["command"] == ["--requirepass", "secret"]
    assert services.keys() == {"shardkv", "prometheus", "grafana"}
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        mounts = [volume for volume in service["volumes"] if volume["type"] == "bind"]
        assert all(Path(mount["source"]).exists() for mount in mounts)


@pytest.mark.parametrize(
    ("kind", "change", "error"),
    [
        ("server", {"SHARDKV_PASSWORD": ""}, "set SHARDKV_PASSWORD"),
        ("sentinel", {"SHARDKV_PASSWORD": "two words"}, "SHARDKV_PASSWORD may have only"),
        ("sentinel", {"SHARDKV_MASTER": ""}, "set SHARDKV_MASTER"),
        ("replica", {}, "neither server nor sentinel"),
    ],
)
def test_no_failover_configuration_is_written_from_bad_input(tmp_path, kind, change, error):
    values = dict.fromkeys(["SHARDKV_PASSWORD", "SHARDKV_ADDRESS", "SHARDKV_MASTER"], "127.0.0.1")
    command = [DEPLOY / "ha/configure.sh", kind, tmp_path / "conf"]
    result = subprocess.run(command, env=os.environ | values | change, capture_output=True)
    assert result.returncode and error in result.stderr.decode()
    assert not list(tmp_path.iterdir())


@pytest.fixture
def run_service(tmp_path):
    """Runs a service's command without a container, on its own loopback address."""
    processes = []
    names = ["SHARDKV_PORT", "SHARDKV_SENTINEL_PORT", "SHARDKV_METRICS_PORT"]
    ports = {name: str(free_port()) for name in names}

    def run(name, service):
        paths = {each["target"]: each["source"] for each in service["volumes"]}
        paths["/data"] = data = tmp_path / paths["/data"]
        data.mkdir(exist_ok=True)
        argv = []
        for word in service["entrypoint"] + service["command"]:
            word = re.sub("^/[^/]+", lambda found: str(paths[found[0]]), word)
            argv += [*SHARDKV] if word == "shardkv" else [word]
        environment = os.environ | service["environment"] | ports | {"SHARDKV_BIND": ""}
        with (tmp_path / f"{name}.log").open("ab") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            processes.append(subprocess.Popen(argv, cwd=data, env=environment, **options))
        return processes[-1]

    run.server_port, run.sentinel_port = (int(ports[name]) for name in names[:2])
    yield run
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@needs("docker-compose")
@needs("redis-server")
def test_the_ha_profile_has_passwords_and_fails_over(run_service):
    command = ["docker-compose", "--profile", "ha", "config", "--format", "json"]
    values = {"PASSWORD": "secret", "LOOKUP_PASSWORD": "find", "SUBNET": "127.0.79"}
    environment = os.environ | {f"SHARDKV_{name}": value for name, value in values.items()}
    services = json.loads(subprocess.check_output(command, cwd=DEPLOY, env=environment))["services"]
    del services["shardkv"]
    hosts = {name: each["networks"]["ha"]["ipv4_address"] for name, each in services.items()}
    assert not any("ports" in service for service in services.values())

    def ask(name, *words, **login):
        port = run_service.server_port if "server" in name else run_service.sentinel_port
        login = login or {"password": "secret"}
        with redis.Redis(hosts[name], port, retry=None, protocol=2, **login) as client:
            return client.execute_command(*words)

    def eventually(condition):
        def attempt():
            with contextlib.suppress(redis.ConnectionError, redis.ResponseError):
                return condition()

        wait_until(attempt, 150)

    processes = {name: run_service(name, services[name]) for name in services if "server" in name}
    eventually(lambda: len(ask("server-1", "ROLE")[2]) == 2)
    sentinels = sorted(services.keys() - processes.keys())
    for name in sentinels:
        run_service(name, services[name])
    for name in sentinels:
        eventually(lambda name=name: len(ask(name, "SENTINEL", "SENTINELS", "shardkv")) == 2)
    for name in services:
        with pytest.raises(redis.AuthenticationError):
            ask(name, "PING", password=None)
    lookup = {"username": "lookup", "password": "find"}
    with pytest.raises(redis.exceptions.NoPermissionError):
        ask("sentinel-1", "SENTINEL", "FAILOVER", "shardkv", **lookup)
    addresses = [(hosts[name], run_service.sentinel_port) for name in sentinels]
    finder = redis.Sentinel(addresses, sentinel_kwargs=lookup, password="secret")
    client = finder.master_for("shardkv")
    eventually(lambda: client.set("k", "v") and client.wait(2, 1000) == 2)

    processes["server-1"].terminate()
    assert processes["server-1"].wait(60) == 0
    eventually(lambda: client.append("k", "") == 1)
    heir = next(name for name in hosts if hosts[name] == finder.discover_master("shardkv")[0])
    assert heir != "server-1"
    # It was first a replica, and a restart must not make it one again.
    for name in sentinels:
        ask(name, "SENTINEL", "SET", "shardkv", "down-after-milliseconds", 600_000)
    processes[heir].terminate()
    assert processes[heir].wait(60) == 0
    run_service(heir, services[heir])
    eventually(lambda: ask(heir, "GET", "k") == b"v")
    assert ask(heir, "ROLE")[0] == b"master"

"""The files in deploy/, as the tools that read them judge them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DEPLOY = Path(__file__).parents[2] / "deploy"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


@needs("systemd-analyze")
def test_the_units_are_valid_and_hardened(tmp_path):
    units = [tmp_path / "shardkv.service", tmp_path / "shardkv.socket"]
    for unit in units:
        text = (DEPLOY / unit.name).read_text()
        unit.write_text(text.replace("/usr/local/bin/shardkv", sys.executable))  # it must exist
    verdict = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert verdict.returncode == 0 and "shardkv" not in verdict.stderr
    score = ["systemd-analyze", "security", "--offline=true", "--threshold=24", units[0]]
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

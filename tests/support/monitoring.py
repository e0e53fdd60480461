"""Reading a metrics port, and running the programs that watch a server."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.processes import HOST, SHARDKV

EXPORTER = ["redis_exporter", "prometheus-redis-exporter"]


def get(port, path):
    connection = HTTPConnection(HOST, port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def scrape(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return [sample for family in families for sample in family.samples]


def value(samples, series, **labels):
    (found,) = [s for s in samples if s.name == series and labels.items() <= s.labels.items()]
    return found.value


def top(*arguments, **environment):
    argv = [*SHARDKV, "top", "-i", "0.05", *map(str, arguments)]
    environment = {**os.environ, "COLUMNS": "100", **environment}
    return subprocess.run(argv, capture_output=True, text=True, env=environment, timeout=60)


@contextmanager
def running(names, *flags, cwd=None):
    """Runs the first of these programs that is installed, or skips the test."""
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip(f"{names[0]} is not on PATH")
    with subprocess.Popen([program, *flags], cwd=cwd) as process:
        try:
            yield
        finally:
            process.kill()

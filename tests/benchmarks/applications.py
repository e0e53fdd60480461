"""Real libraries at work, measured by the server's CPU for each job.

A driver is a small program in drivers/. It takes the server's URL. For each number that it reads
from its input, it does that many jobs and then prints the number. It ends when its input does.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support.processes import HOST

_DRIVERS = Path(__file__).with_name("drivers")


@dataclass(frozen=True)
class Application:
    name: str
    command: tuple
    probe: tuple  # A command that succeeds if the library is installed.
    to_install: str
    jobs: int

    def what_is_missing(self):
        if not shutil.which(self.probe[0]):
            return f"{self.probe[0]} is not on PATH"
        if subprocess.run(self.probe, env=_environment(), capture_output=True).returncode:
            return f"it needs `{self.to_install}`"
        return None


def _with_node(name, driver, package, jobs):
    probe = ("node", "-e", f"require.resolve('{package}'); require.resolve('ioredis')")
    install = f"npm install -g {package} ioredis"
    return Application(name, ("node", _DRIVERS / driver), probe, install, jobs)


APPLICATIONS = [
    _with_node("BullMQ, a job added and completed", "bullmq_jobs.js", "bullmq", 2000),
    Application(
        "Sidekiq, a job pushed and performed",
        ("ruby", _DRIVERS / "sidekiq_jobs.rb"),
        ("ruby", "-e", "require 'sidekiq'"),
        "apt-get install ruby-sidekiq",
        4000,
    ),
    Application(
        "Celery, a task sent and its result read",
        (sys.executable, _DRIVERS / "celery_tasks.py"),
        (sys.executable, "-c", "import celery"),
        "uv sync",
        400,
    ),
    _with_node(
        "rate-limiter-flexible, a request counted", "rate_limits.js", "rate-limiter-flexible", 20000
    ),
]


def _environment():
    """Node does not look among the globally installed packages by itself."""
    folders = os.environ.get("NODE_PATH", "").split(os.pathsep)
    if shutil.which("npm"):
        folders.append(subprocess.check_output(["npm", "root", "-g"], text=True).strip())
    return os.environ | {"NODE_PATH": os.pathsep.join(filter(None, folders))}


def _do_jobs(driver, count):
    print(count, file=driver.stdin, flush=True)
    if driver.stdout.readline() != f"{count}\n":
        raise RuntimeError(f"{driver.args[-2]} did not finish its jobs")


def cpu_per_job(contender, application):
    """Microseconds. A first round warms up both sides, and loads the library's scripts."""
    with contender.running() as server:
        command = [*application.command, f"redis://{HOST}:{server.port}/0"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=_environment(), text=True, **pipes) as driver:
            _do_jobs(driver, application.jobs // 4)
            before = server.cpu_seconds()
            _do_jobs(driver, application.jobs)
            return (server.cpu_seconds() - before) / application.jobs * 1e6

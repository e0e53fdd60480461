"""Sends Celery tasks 20 at a time, and reads their results. See ../applications.py."""

import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[2]
sys.path.append(str(TESTS))

from celery import Celery  # noqa: E402

from support import jobs  # noqa: E402

AT_ONCE = 20
PATIENCE = 60


def main(url):
    add, *_ = jobs.register(Celery(broker=url, backend=url))
    command = [sys.executable, "-W", "ignore", "-m", "celery", "--quiet", "--app", "support.jobs"]
    command += ["--broker", url, "--result-backend", url, "worker", "--pool", "solo"]
    command += ["--without-mingle", "--loglevel", "error"]
    worker = subprocess.Popen(command, cwd=TESTS, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    try:
        for line in sys.stdin:
            numbers = range(int(line))
            for first in numbers[::AT_ONCE]:
                sent = {number: add.delay(number, 1) for number in numbers[first : first + AT_ONCE]}
                assert all(task.get(PATIENCE) == number + 1 for number, task in sent.items())
            print(line, end="", flush=True)
    finally:
        worker.kill()
        worker.wait()


main(sys.argv[1])

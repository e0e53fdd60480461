"""The short run for CI. Each test starts an interpreter, since the simulation patches it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardkv.version import build

pytestmark = pytest.mark.skipif(build() == "compiled", reason="compiled code cannot be patched")

_WAYS = ("through the proxy", "on a lent socket")
_ACROSS = ("MOVE", "COPY", "SWAPDB", "MULTI", "EVAL")
_MUST_BE_SEEN = {
    *(f"{name} {way}" for name in ("SET", "FCALL", "PUBLISH") for way in _WAYS),
    *(f"{name} across workers {way}" for name in _ACROSS for way in _WAYS),
    *("BLPOP on a lent socket", "SAVE on a lent socket", "BGREWRITEAOF on a lent socket"),
    *("kill_workers", "kill_the_proxy", "kill_everything", "power cut", "bystander served"),
    "split send",
}


def simulate(flags):
    command = [sys.executable, "-m", "simulation", *flags.split()]
    tests = Path(__file__).parent.parent
    return subprocess.run(
        command, cwd=tests, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def test_the_promises_hold():
    run = simulate("--seeds 12 --seen")
    assert run.returncode == 0, run.stdout
    assert not _MUST_BE_SEEN - set(re.findall(r"^seen: (.*): \d+$", run.stdout, re.MULTILINE))


@pytest.mark.parametrize(
    ("flags", "symptom"),
    [
        ("--bug forget_half_read_message --fault nothing", "hangs|exception|does not recover"),
        ("--bug log_parts_of_holds_unmarked --fault kill_everything", "no order of the operations"),
        ("--bug leave_logs_unsynced --fault cut_the_power", "no order of the operations"),
    ],
)
def test_a_planted_bug_is_found(flags, symptom):
    run = simulate(f"--seeds 60 {flags}")
    assert run.returncode == 1
    assert re.search(symptom, run.stdout), run.stdout


def test_a_seed_replays_a_failure_exactly():
    """The verdict holds a digest of every system call, and the whole history of the last round."""
    found = simulate("--seed 3 --seeds 60 --bug log_parts_of_holds_unmarked --trace").stdout
    flags = re.search(r"To replay it: python -m simulation (.*)", found)[1]
    replayed = simulate(flags).stdout
    assert "no order of the operations" in replayed
    assert found.endswith(replayed)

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
    *("BLPOP on a lent socket", "SAVE", "BGSAVE", "BGREWRITEAOF", "fill_the_disk"),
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
    run = simulate("--seeds 8 --seen")
    assert run.returncode == 0, run.stdout
    assert not _MUST_BE_SEEN - set(re.findall(r"^seen: (.*): \d+$", run.stdout, re.MULTILINE))


def test_the_promises_hold_while_dbs_move():
    run = simulate("--seeds 2 --topic moves --seen")
    assert run.returncode == 0, run.stdout
    assert "seen: move of a db" in run.stdout


def test_without_the_log_a_db_that_moves_stays_whole():
    run = simulate("--seeds 2 --topic moves-without-log --seen")
    assert run.returncode == 0, run.stdout
    assert "seen: move of a db" in run.stdout


@pytest.mark.parametrize("topic", ["swaps", "swaps-without-log"])
def test_the_promises_hold_while_dbs_exchange_workers(topic):
    run = simulate(f"--seeds 2 --topic {topic} --seen")
    assert run.returncode == 0, run.stdout
    assert "seen: swap by placement" in run.stdout


def test_the_promises_hold_where_a_move_needs_no_hold():
    run = simulate("--seeds 2 --topic holds-without-log --seen")
    assert run.returncode == 0, run.stdout
    assert "seen: direct step" in run.stdout


@pytest.mark.parametrize(
    ("bug", "fault", "topic", "symptom"),
    [
        ("forget_half_read_message", "nothing", "holds", "hangs|link that cannot be read"),
        ("log_parts_of_holds_unmarked", "kill_everything", "holds", "no order of the operations"),
        ("leave_logs_unsynced", "cut_the_power", "keys", "no order of the operations"),
        ("count_swaps_before_their_commit", "kill_everything", "swaps", "no order of the"),
        ("take_steps_that_were_given_up", "nothing", "holds-without-log", "no order of the"),
        ("ignore_news_of_shared_state", "nothing", "shared", "no order of the operations"),
        ("deliver_events_as_they_come", "nothing", "messages", "overtook"),
    ],
)
def test_a_planted_bug_is_found(bug, fault, topic, symptom):
    run = simulate(f"--seeds 60 --bug {bug} --fault {fault} --topic {topic}")
    assert run.returncode == 1
    assert re.search(symptom, run.stdout), run.stdout


def test_a_seed_replays_a_failure_exactly():
    """The output holds every reply and log line, and a digest of the times of all system calls."""
    flags = "--seeds 60 --bug leave_logs_unsynced --fault cut_the_power --topic keys --trace"
    found = simulate(flags).stdout
    replayed = simulate(re.search(r"To replay it: python -m simulation (.*)", found)[1]).stdout
    assert "no order of the operations" in replayed
    assert found.endswith(replayed)

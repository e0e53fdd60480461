import pytest

from shardkv_supervisor.persistence.save_rules import (
    Job,
    SaveCoordinator,
    Verdict,
    rewrite_back_off,
    rewrite_is_due,
    save_is_due,
)

REQUESTS = [(Job.SAVE, False), (Job.BGSAVE, False), (Job.BGSAVE, True), (Job.REWRITE, False)]


@pytest.mark.parametrize(
    ("running", "verdicts"),
    [
        (None, "START START START START"),
        (Job.SAVE, "WAIT WAIT WAIT WAIT"),
        (Job.BGSAVE, "REFUSED REFUSED REFUSED SCHEDULED"),
        (Job.REWRITE, "WAIT REFUSED SCHEDULED REFUSED"),
    ],
)
def test_the_exclusion_table(running, verdicts):
    for (job, schedule), verdict in zip(REQUESTS, verdicts.split(), strict=True):
        saves = SaveCoordinator()
        if running:
            saves.request(running)
        assert saves.request(job, schedule=schedule) is Verdict[verdict]
        assert saves.running is (running or job)


def test_a_job_that_is_scheduled_twice_runs_once():
    saves = SaveCoordinator()
    saves.request(Job.BGSAVE)
    saves.request(Job.REWRITE)
    saves.request(Job.REWRITE)
    assert saves.finish() is Job.REWRITE
    assert saves.request(Job.REWRITE) is Verdict.START
    assert saves.finish() is None


@pytest.mark.parametrize("running", [None, Job.SAVE, Job.REWRITE])
def test_a_transaction_neither_starts_a_job_nor_waits(running):
    saves = SaveCoordinator()
    if running:
        saves.request(running)
    assert saves.request(Job.BGSAVE, defer=True) is Verdict.SCHEDULED
    assert saves.running is running


def test_a_save_point_needs_both_its_time_and_its_changes():
    points = [[100, 6], [10, 1000]]
    assert save_is_due(points, 6, 101) and save_is_due(points, 1000, 11)
    assert not save_is_due(points, 5, 101) and not save_is_due(points, 999, 99)


def test_a_rewrite_needs_both_growth_and_size():
    assert rewrite_is_due(200, 100, 100, 150) and rewrite_is_due(200, 0, 100, 150)
    assert not rewrite_is_due(199, 100, 100, 150)
    assert not rewrite_is_due(200, 100, 100, 200)
    assert not rewrite_is_due(200, 100, 0, 150)


def test_rewrites_back_off_to_an_hour():
    assert list(map(rewrite_back_off, [0, 1, 2, 3, 10**9])) == [0, 5, 10, 20, 3600]

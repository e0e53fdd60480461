from shardkv.ipc.scoreboard import LOADING, LOANS_TAKEN, READY, STATE, Scoreboard
from shardkv.proxy.worker_links import WorkerLinks


def test_a_worker_that_takes_no_sockets_is_lent_only_a_few():
    scoreboard = Scoreboard(2)
    workers = WorkerLinks([0, 1], scoreboard)
    for worker in (0, 1):
        scoreboard.publish(worker, STATE, READY)
    for _ in range(3):
        assert workers.is_taking_loans(0, 100)
        workers.count_loan(0)
    assert not workers.is_taking_loans(0, 100) and workers.is_taking_loans(1, 100)
    scoreboard.publish(0, LOANS_TAKEN, 1)
    assert workers.is_taking_loans(0, 100)
    scoreboard.publish(0, STATE, LOADING)
    assert not workers.is_taking_loans(0, 100)

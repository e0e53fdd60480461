"""Celery, RQ and Django's cache, unchanged, on three dbs of the host or of a tenant."""

import pytest
import redis
import rq
from celery import Celery, chord
from django.core.cache.backends.redis import RedisCache

from support import jobs
from support.processes import HOST, free_port, wait_until

CELERY_DB, RQ_DB, CACHE_DB = 1, 2, 3
NEIGHBOURS_KEYS = {CELERY_DB: b"celery", RQ_DB: b"rq:queue:default", CACHE_DB: b":1:page"}
PATIENCE = 90


def outcome(job):
    wait_until(lambda: job.get_status() in ("finished", "failed"), PATIENCE)
    result = job.latest_result()
    return result.return_value if result.exc_string is None else result.exc_string


@pytest.fixture(params=["host", "login", "port"])
def address(request, server):
    """A neighbour has the applications' keys, with values that would break them."""
    host, port = server.wire(), free_port()
    assert host("TENANT SET blog password=blog-secret worker=1") == "OK"
    assert host("TENANT", "SET", "shop", "password=pw", "worker=1", f"port={port}") == "OK"
    blog = server.login("blog")
    for db, key in NEIGHBOURS_KEYS.items():
        assert [blog("SELECT", db), blog("SADD", key, "member")] == ["OK", 1]
    yield {
        "host": f"{HOST}:{server.port}",
        "login": f"shop:pw@{HOST}:{server.port}",
        "port": f":pw@{HOST}:{port}",
    }[request.param]
    blog = server.login("blog")
    for db, key in NEIGHBOURS_KEYS.items():
        assert [blog("SELECT", db), blog("KEYS *")] == ["OK", [key]]


def test_they_work_side_by_side_and_across_a_crash(server, address, run_worker):
    def url(db, protocol=None):
        return f"redis://{address}/{db}" + (f"?protocol={protocol}" if protocol else "")

    def start_rq(protocol):
        return run_worker("rq.cli", "worker", "--url", url(RQ_DB, protocol))

    broker = url(CELERY_DB)
    celery = Celery(broker=broker, backend=broker, set_as_current=False)
    add, total, fail = jobs.register(celery)
    queue = rq.Queue(connection=redis.from_url(url(RQ_DB), retry=None))
    cache = RedisCache(url(CACHE_DB, protocol=2), {})
    run_worker(
        "celery",
        *("--app", "support.jobs", "--broker", broker, "--result-backend", broker),
        *("worker", "--concurrency", "1", "--without-mingle", "--queues", "celery"),
    )
    rq_worker = start_rq(protocol=2)

    assert [add.delay(number, 1).get(PATIENCE) for number in range(5)] == [1, 2, 3, 4, 5]
    assert chord([add.s(n, n) for n in range(10)], app=celery)(total.s()).get(PATIENCE) == 90
    with pytest.raises(ValueError, match="as planned"):
        fail.delay().get(PATIENCE)
    celery_done = add.apply_async((20, 22), countdown=0.1)
    assert celery_done.get(PATIENCE) == 42

    rq_done = queue.enqueue(jobs.add, 2, 3)
    assert outcome(queue.enqueue(jobs.total, [4, 5], depends_on=rq_done)) == 9
    assert "as planned" in outcome(queue.enqueue(jobs.fail))
    assert queue.failed_job_registry.count == 1

    cache.set_many({"page": {"title": "Home"}, "visits": 1}, timeout=1000)
    assert cache.incr("visits") == 2
    assert not cache.add("page", "other")

    # Work that nobody has taken yet must outlive the crash.
    rq_worker.terminate()
    # Its exit can lag a minute: RQ stops its listening thread only after unsubscribing.
    wait_until(lambda: rq.Worker.count(connection=queue.connection) == 0, PATIENCE)
    rq_waiting = queue.enqueue(jobs.add, 30, 3)
    celery_waiting = add.apply_async((70, 7), queue="later").id
    server.kill()
    server.start()

    cache = RedisCache(url(CACHE_DB, protocol=3), {})
    assert cache.get_many(["page", "visits"]) == {"page": {"title": "Home"}, "visits": 2}
    assert 0 < redis.from_url(url(CACHE_DB)).ttl(cache.make_key("page")) <= 1000
    cache.clear()
    assert cache.get("page") is None

    start_rq(protocol=3)
    assert (outcome(rq_done), outcome(rq_waiting)) == (5, 33)

    assert add.delay(1, 1).get(PATIENCE) == 2  # the worker has found its way back
    assert celery.AsyncResult(celery_done.id).result == 42
    wait_until(lambda: celery.control.add_consumer("later", reply=True, limit=1), PATIENCE)
    assert celery.AsyncResult(celery_waiting).get(PATIENCE) == 77
    celery.close()
    assert "Traceback" not in server.log()

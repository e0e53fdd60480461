"""What client libraries and tools expect of a Redis, beside a neighbour that does the same."""

import pytest
import redis
from redis.cache import CacheConfig

from support.monitoring import EXPORTER, running, scrape, value
from support.processes import HOST, free_port, wait_until

both_protocols = pytest.mark.parametrize("protocol", [2, 3], ids="resp{}".format)


@pytest.fixture(params=["login", "port"])
def url(request, server, host):
    port = free_port()
    assert host("TENANT", "SET", "shop", "password=pw", "worker=1", f"port={port}") == "OK"
    if request.param == "login":
        return f"redis://shop:pw@{HOST}:{server.port}"
    return f"redis://:pw@{HOST}:{port}"


def next_message(listener):
    message = wait_until(lambda: listener.get_message(ignore_subscribe_messages=True, timeout=1))
    return message["channel"], message["data"]


def test_redis_exporter_takes_a_tenant_for_a_redis(url, host, blog):
    with redis.from_url(url, db=1) as app:
        app.rpush("list", "a", "b")
    blog("SELECT 1"), blog("RPUSH list a"), host("RPUSH list a")
    web_port = free_port()
    flags = (f"-redis.addr={url}", f"-web.listen-address={HOST}:{web_port}")
    with running(EXPORTER, *flags, "-check-keys=db1=list", "-export-client-list"):
        samples = wait_until(lambda: scrape(web_port))
    assert value(samples, "redis_up") == value(samples, "redis_mem_fragmentation_ratio") == 1
    assert value(samples, "redis_exporter_last_scrape_error") == 0
    assert [s.labels["db"] for s in samples if s.name == "redis_db_keys" and s.value] == ["db1"]
    assert value(samples, "redis_key_size", key="list") == 2
    assert value(samples, "redis_commands_total", cmd="rpush") == 1
    assert value(samples, "redis_connected_clients") == 1


def test_redis_pys_cache_is_invalidated_by_its_tenant_alone(url, host, blog):
    with (
        redis.from_url(url) as writer,
        redis.from_url(url, protocol=3, cache_config=CacheConfig()) as reader,
    ):
        writer.set("k", "old")
        assert reader.get("k") == b"old"
        blog("SET k theirs"), blog("FLUSHALL"), host("SET k theirs")
        assert reader.get("k") == b"old"
        assert writer.info("commandstats")["cmdstat_get"]["calls"] == 1
        writer.set("k", "new")
        wait_until(lambda: reader.get("k") == b"new")


def test_invalidations_are_redirected_in_resp2(url, blog):
    with redis.from_url(url, protocol=2, single_connection_client=True) as app:
        listener = app.pubsub()
        listener.execute_command("CLIENT", "ID")
        listener_id = listener.parse_response()
        listener.subscribe("__redis__:invalidate")
        assert listener.get_message(timeout=30)["type"] == "subscribe"
        app.client_tracking_on(clientid=listener_id)
        app.mget("theirs", "ours")
        blog("SET theirs v"), app.set("ours", "v")
        assert next_message(listener) == (b"__redis__:invalidate", [b"ours"])


@both_protocols
def test_a_queue_finds_its_workers_in_client_list(url, host, blog, protocol):
    """As BullMQ does."""
    blog("CLIENT SETNAME bull:jobs"), host("CLIENT SETNAME bull:jobs")
    with (
        redis.from_url(url, protocol=protocol) as app,
        redis.from_url(url, db=2, client_name="bull:jobs") as worker,
    ):
        worker_id = worker.client_id()
        workers = [each for each in app.client_list() if each["name"] == "bull:jobs"]
    assert [(int(each["id"]), each["db"]) for each in workers] == [(worker_id, "2")]


@both_protocols
def test_a_session_store_turns_on_keyspace_events_at_start(url, host, blog, protocol):
    """As Spring Session does."""
    assert blog("CONFIG SET notify-keyspace-events KEA") == "OK"
    with redis.from_url(url, protocol=protocol) as app:
        assert app.config_get("notify-keyspace-events") == {"notify-keyspace-events": ""}
        app.config_set("notify-keyspace-events", "Egx")
        listener = app.pubsub()
        listener.psubscribe("__keyevent@*:expired")
        assert listener.get_message(timeout=30)["type"] == "psubscribe"
        blog("SET theirs v PX 1")
        wait_until(lambda: not blog("EXISTS theirs"))
        app.set("session", "v", px=1)
        assert next_message(listener) == (b"__keyevent@0__:expired", b"session")
    assert host("CONFIG GET notify-keyspace-events")[1] == b""

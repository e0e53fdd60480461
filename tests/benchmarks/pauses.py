"""What a client waits while the server is busy with something else, in milliseconds."""

import time
from concurrent.futures import ThreadPoolExecutor

from load import connect, fill, requests_per_second, small_strings, start_redis_benchmark


def _latencies_during(server, action):
    """Of a GET that is due every millisecond, however late it could be sent."""
    pipe, latencies = connect(server), []
    for _ in range(8):
        pipe("GET", "key")
    with ThreadPoolExecutor() as pool:
        background = pool.submit(action)
        due = time.perf_counter()
        while not background.done():
            time.sleep(max(due - time.perf_counter(), 0))
            pipe("GET", "key")
            latencies.append((time.perf_counter() - due) * 1000)
            due += 0.001
        background.result()
    return sorted(latencies)


def _poll_until(condition, patience=15):
    deadline = time.monotonic() + patience
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)


def neighbour_p99(contender):
    with contender.running() as server:
        fill(server, small_strings(1_500_000), db=1)
        noisy = connect(server, db=1)

        def search_now_and_then():
            for _ in range(8):
                noisy("KEYS", "*none*")
                time.sleep(0.1)

        latencies = _latencies_during(server, search_now_and_then)
        return latencies[len(latencies) * 99 // 100]


def longest_pause(contender, keys, prepare):
    """`prepare` fills the server, and gives the work that the pause is measured in."""
    with contender.running() as server:
        return _latencies_during(server, prepare(server, connect(server), keys))[-1]


def growth(server, admin, keys):
    return lambda: requests_per_second(start_redis_benchmark(server, "set", keys, 128, 1, 10**9))


def saving(server, admin, keys):
    fill(server, small_strings(keys))

    def save():
        admin("BGSAVE")
        _poll_until(lambda: b"rdb_bgsave_in_progress:0" in admin("INFO", "persistence"), 120)

    return save


def freeing(server, admin, keys):
    fill(server, small_strings(keys))

    def flush():
        admin("FLUSHDB", "ASYNC")
        time.sleep(1 + keys / 5e6)

    return flush


def expiry(server, admin, keys):
    due = time.time() + 2 + keys * 8e-6  # by when the fill is over, even on a slow machine
    fill(server, small_strings(keys, b"PXAT", int(due * 1000)))
    time.sleep(due - 0.1 - time.time())
    return lambda: _poll_until(lambda: admin("DBSIZE") == 0)


def eviction(server, admin, keys):
    fill(server, small_strings(keys))
    half = server.client().info("memory")["used_memory"] // 2
    admin("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")

    def evict_half():
        admin("CONFIG", "SET", "maxmemory", half)
        _poll_until(lambda: admin("DBSIZE") < keys * 0.55)

    return evict_half


WORK = (growth, saving, freeing, expiry, eviction)

"""What tenants cost: a server with many beside one with one, and a tenant beside the host."""

import argparse
import contextlib
import copy
import itertools
import re
import statistics
import sys
import time
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from contenders import find_contenders
from families import cpu_of, prepare
from load import connect
from report import figure
from scenarios import WITH_LOG
from workloads import MOVE_ACROSS_WORKERS, WAYS_IN, WORKLOADS

from support.processes import free_port, wait_until

_COMPARED = re.compile(
    "GET, 8|SET, 1 KB|INCR$|LPUSH and BRPOP|HGETALL|MULTI|EVALSHA, rate|PUBLISH|SUBSCRIBE"
)
_serial = itertools.count()


def _tenant_flags(count):
    return [word for n in range(count) for word in ("--tenant", f"app{n}", "password=secret")]


def _visit(server, number, *commands):
    with contextlib.closing(connect(server)) as pipe:
        pipe("AUTH", f"app{number}", "secret")
        for command in commands:
            pipe(*command)


def _cpu_ms(server, action, times):
    before = server.cpu_seconds()
    for _ in range(times):
        action()
    return (server.cpu_seconds() - before) / times * 1e3


def _commands(server, *lines, times=20, login=()):
    """Milliseconds of CPU for these lines. A `#` is a new number each time."""
    with contextlib.closing(connect(server)) as pipe:

        def send():
            number = str(next(_serial))
            for line in lines:
                pipe(*line.replace("#", number).split())

        if login:
            pipe("AUTH", *login)
        send()
        return _cpu_ms(server, send, times)


def _rewrite(server):
    """It watches the log, since asking INFO again and again would add to the cost."""
    with contextlib.closing(connect(server)) as pipe:
        done = server.log().count("rewrite done")
        pipe("BGREWRITEAOF")
        wait_until(lambda: server.log().count("rewrite done") > done)
        time.sleep(0.2)  # The old files are deleted after that line.


def _new_tenant(server):
    with contextlib.closing(connect(server)) as pipe:
        return _cpu_ms(server, lambda: pipe("TENANT", "SET", f"new{next(_serial)}"), 2)


def _start(server):
    server.stop()
    began = time.perf_counter()
    server.start()
    return time.perf_counter() - began


def _rows(seconds):
    """Each as a name, a unit, and a function of the server."""

    def of(*lines, **options):
        return lambda server: _commands(server, *lines, **options)

    for workload in (WAYS_IN, MOVE_ACROSS_WORKERS):
        yield workload.name, "µs CPU", partial(cpu_of, workload=workload, seconds=seconds)
    visit = partial(_visit, number=0)
    yield "Connect, AUTH, close", "ms CPU", lambda s: _cpu_ms(s, partial(visit, s), 500)
    yield "INFO in a tenant", "ms CPU", of("INFO", login=("app0", "secret"))
    for line in ("INFO", "INFO tenants", "CLIENT LIST", "SLOWLOG GET", "SAVE"):
        yield line, "ms CPU", of(line, times=5 if line in ("INFO tenants", "SAVE") else 20)
    yield "BGREWRITEAOF", "ms CPU", lambda s: _cpu_ms(s, partial(_rewrite, s), 1)
    yield "FLUSHALL", "ms CPU", of("FLUSHALL")
    yield "CONFIG SET", "ms CPU", of("CONFIG SET slowlog-max-len 1#")
    yield "ACL SETUSER", "ms CPU", of("ACL SETUSER clerk resetkeys ~#")
    yield "TENANT SET, a change", "ms CPU", of("TENANT SET app0 maxclients=1#", times=5)
    yield "TENANT SET, a new one", "ms CPU", _new_tenant
    yield "Idle", "ms CPU a second", lambda s: _cpu_ms(s, partial(time.sleep, 1), 1)
    yield "Start", "s", _start


def _compare(name, unit, measure, pair, repeat):
    """The ratio is the median over neighbouring runs, which share the machine's noise."""
    runs = [[measure(each) for each in pair] for _ in range(repeat)]
    costs = [figure(statistics.median(costs)) for costs in zip(*runs, strict=True)]
    ratio = statistics.median(second / first for first, second in runs)
    print(f"| {name} | {unit} | {' | '.join(costs)} | {ratio:.2f} |", flush=True)


def _use_tenants(one, many, count):
    """Every tenant gets a key, and a tenth of them a Lua state."""
    print("\n| memory for each tenant | KB |\n|---|--:|")

    def show(name, size):
        print(f"| {name} | {figure(size / 1000)} |", flush=True)

    show("Never used", (many.memory() - one.memory()) / (count - 1))
    for server, tenants in ((one, 1), (many, count)):
        for number in range(tenants):
            _visit(server, number, ("SET", "key", "value"), ("GET", "key"))
    show("After a login, SET and GET", (many.memory() - one.memory()) / (count - 1))
    before, scripted = many.memory(), range(max(count // 10, 1))
    for number in scripted:
        _visit(many, number, ("EVAL", "return 1", 0))
    show("More, for one that has run a script", (many.memory() - before) / len(scripted))


def many_tenants(shardkv, options):
    count = options.tenants
    rows = [row for row in _rows(options.seconds) if re.search(options.pattern, f"many: {row[0]}")]
    if not rows:
        return
    with (
        shardkv.running(*WITH_LOG, *_tenant_flags(1)) as one,
        shardkv.running(*WITH_LOG, *_tenant_flags(count)) as many,
    ):
        _use_tenants(one, many, count)
        print(f"\n| many | unit | 1 tenant | {count:,} | ratio |\n|---|---|--:|--:|--:|")
        for name, unit, measure in rows:
            _compare(name, unit, measure, (one, many), options.repeat)


def inside_a_tenant(shardkv, options):
    print("\n| inside | unit | host | tenant | ratio |\n|---|---|--:|--:|--:|")
    cases = [(each.name, each, "0") for each in WORKLOADS if _COMPARED.match(each.name)]
    for name, workload, limit in [*cases, (f"{WAYS_IN.name}, with maxmemory", WAYS_IN, "1gb")]:
        if re.search(options.pattern, f"inside: {name}"):
            port = free_port()
            with shardkv.running("--tenant", f"app port={port} worker=0 maxmemory={limit}") as host:
                tenant = copy.copy(host)
                tenant.port = port
                for each in (host, tenant):
                    prepare(each, workload)
                measure = partial(cpu_of, workload=workload, seconds=options.seconds)
                _compare(name, "µs CPU", measure, (host, tenant), 3 * options.repeat)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="for 'table: row'")
    parser.add_argument("--tenants", type=int, default=1000)
    parser.add_argument("--repeat", type=int, default=5, help="runs a row; the median counts")
    parser.add_argument("--seconds", type=float, default=0.1, help="of each run of a workload")
    options = parser.parse_args()
    shardkv = find_contenders(2, with_valkey=False)[0]
    many_tenants(shardkv, options)
    inside_a_tenant(shardkv, options)


main()

import json

import pytest

from shardkv_supervisor.tools.activity import activity, parse_info
from support.monitoring import top
from support.processes import HOST, free_port

NAME = "[bold]:smile:[/x]"


def test_rates_come_from_the_difference_between_two_replies(shared_server):
    def sample(microseconds):
        info = parse_info(wire("INFO everything").decode())
        info["server"]["server_time_usec"] = str(microseconds)
        return info

    wire = shared_server.wire(3)
    wire("SET k v"), wire("GET missing")
    before = sample(0)
    for key in ("k", "k", "k", "missing"):
        wire("GET", key)
    frame = activity(before, sample(2_000_000))
    (db,) = [db for db in frame["dbs"] if db["db"] == 3]
    assert (db["ops_per_second"], db["hit_rate"], db["worker"]) == (2, 0.75, 1)
    processes = [frame["proxy"], *frame["workers"]]
    assert sum(each["ops_per_second"] for each in processes) == frame["ops_per_second"] == 2.5
    assert frame["workers"][0]["ops_per_second"] == 0
    wire("CONFIG RESETSTAT"), wire("GET k")
    (db,) = [db for db in activity(before, sample(1_000_000))["dbs"] if db["db"] == 3]
    assert db["ops_per_second"] == 1


def test_messages_count_for_the_publishers_db(shared_server):
    wire = shared_server.wire(5)
    before = parse_info(wire("INFO everything").decode())
    for _ in range(100):
        wire("PUBLISH news hello")
    after = parse_info(wire("INFO everything").decode())
    before["server"]["server_time_usec"], after["server"]["server_time_usec"] = "0", "1000"
    (db,) = [db for db in activity(before, after)["dbs"] if db["db"] == 5]
    assert db["ops_per_second"] == 100_000
    assert db["load"] > 0


def test_time_without_the_cpu_is_no_load(shared_server):
    def sample(microseconds):
        info = parse_info(text)
        info["server"]["server_time_usec"] = str(microseconds)
        info["shards"]["shard0"] = (
            f"pid=1,state=ready,cpu_usec={microseconds // 10}"  # It waited for nine tenths.
        )
        info["tenants"] = {"tenant_shop": f"shard=0,cpu_usec={microseconds * 6 // 10}"}
        info["databases"] = {"db0": f"name=,shard=0,usec={microseconds * 2 // 10}"}
        info["shards"]["shard1"] = "pid=2,state=ready"
        return info

    text = shared_server.wire()("INFO everything").decode()
    frame = activity(sample(0), sample(1_000_000))
    assert [frame[rows][0]["load"] for rows in ("workers", "tenants", "dbs")] == [0.1, 0.075, 0.025]


def test_names_stay_plain_text(shared_server):
    for label in (f"1 {NAME}", "2 007"):
        shared_server.client().config_set("db-name", label)
    assert NAME in top("-p", shared_server.port, "--once").stdout
    dbs = json.loads(top("-p", shared_server.port, "--json").stdout)["dbs"]
    assert [db["name"] for db in dbs if db["name"]] == [NAME, "007"]


def test_ways_to_connect(make_server, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    server = make_server("--requirepass", "secret", "--unixsocket", path).start()
    for result in [
        top("--json", "-h", HOST, "-p", server.port, "-a", "secret"),
        top("--json", "-s", path, "--user", "default", REDISCLI_AUTH="secret"),
        top("--json", "-u", f"redis://default:secret@{HOST}:{server.port}"),
    ]:
        assert len(json.loads(result.stdout)["workers"]) == 2
    refused = top("-p", server.port, "-a", "wrong")
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
    assert "invalid username-password pair" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["-p", "70000"], "a port is a number"),
        (["-u", "http://user:secret@localhost"], "schemes"),
        (["--tls", "--cacert", "missing.pem"], "cannot read missing.pem"),
        (["-i", "nan"], "an interval is from"),
    ],
)
def test_bad_options_are_named(arguments, complaint):
    result = top(*arguments)
    assert result.returncode == 2
    assert complaint in result.stderr
    assert "secret" not in result.stderr


def test_no_server_gives_one_line():
    result = top("-p", free_port())
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "Connection refused" in result.stderr


def test_a_real_redis_is_told_apart(reference):
    assert top("-p", reference.port).stderr == "shardkv top: that server is not shardkv\n"

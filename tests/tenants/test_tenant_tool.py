"""`shardkv tenant`."""

import hashlib
import re
import subprocess

import pytest
import redis

from shardkv.config.tenant_options import OPTIONS
from support.processes import SHARDKV, free_port


def tenant(server, *words):
    argv = [*SHARDKV, "tenant", *map(str, words), "-p", str(server.port)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60)


def test_add_prints_only_a_url_that_works_and_warns_of_an_open_host(server, host):
    done = tenant(
        server, "add", "shop", "--maxmemory", "256mb", "--maxmemory-policy", "allkeys-lru"
    )
    assert re.fullmatch(rf"redis://shop:\w{{32}}@127\.0\.0\.1:{server.port}\n", done.stdout)
    assert "the host has no password" in done.stderr
    with redis.Redis.from_url(done.stdout.strip()) as shop:
        assert shop.set("k", "v")
        assert shop.config_get("maxmemory") == {"maxmemory": str(256 << 20)}
    assert host("GET k") is None


def test_a_given_password_is_quoted_and_is_not_the_hosts(server, host):
    assert host("CONFIG SET requirepass host-secret") == "OK"
    done = tenant(server, "add", "shop", "--password", "a b/@:é", "--pass", "host-secret")
    assert (done.returncode, done.stderr) == (0, "")
    with redis.Redis.from_url(done.stdout.strip()) as shop:
        assert shop.acl_whoami() in ("shop", b"shop")


def test_the_url_without_a_known_password(server):
    port = free_port()
    done = tenant(server, "add", "legacy", "--password", "", "--port", port)
    assert done.stdout == f"redis://127.0.0.1:{port}\n"
    assert server.wire(port=port)("SET k v") == "OK"
    done = tenant(server, "add", "blog", "--password-hash", hashlib.sha256(b"word").hexdigest())
    assert done.stdout == f"redis://blog@127.0.0.1:{server.port}\n"
    assert server.login("blog", "word")("DBSIZE") == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("add shop", "tenant shop exists"),
        ("set blog --weight 2", "there is no tenant blog"),
        ("remove blog", "there is no tenant blog"),
        ("set shop", "name an option"),
        ("set shop --weight 2 --maxmemory lots", "--maxmemory: "),
        ("set shop --weight 2 --databases 2", "databases: it has 16 dbs"),
        ("add blog --worker 9", "worker: there is no shared worker 9"),
        ("add blog --maxmem 1mb", "--maxmem"),
        ("add blog --password a --password-hash b", "not both"),
        ("add a/b", "a tenant's name"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(server, host, shop, words, cause):
    before = host("TENANT LIST")
    done = tenant(server, *words.split())
    assert done.returncode and not done.stdout
    assert cause in done.stderr and "Traceback" not in done.stderr
    assert host("TENANT LIST") == before
    assert server.login("shop")("PING") == "PONG"


def test_set_list_and_remove(server, host, shop):
    assert tenant(server, "set", "shop", "--weight", 3, "--worker", "").returncode == 0
    rows = [line.split() for line in tenant(server, "list").stdout.splitlines()]
    assert rows[1:] == [["shop", "16", "1", "yes", "weight=3"]]
    shop("SET k v")
    assert "Pass --force" in tenant(server, "remove", "shop").stderr
    assert shop("GET k") == b"v"
    assert tenant(server, "remove", "shop", "--force").returncode == 0
    assert host("TENANT LIST") == []


def test_every_option_has_a_flag(server):
    text = tenant(server, "add", "--help").stdout
    assert all(f"--{option} " in text for option in OPTIONS)

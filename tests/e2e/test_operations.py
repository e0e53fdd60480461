"""The recipes of docs/operations.md, run by a shell against real servers.

A temporary directory stands in for /, and the test for systemd and pip. tests/systemd has the real
ones.
"""

import os
import re
import shlex
import shutil
import subprocess
import time

import pytest

from support.manual import DOCS, sections
from support.processes import HOST, SHARDKV, ServerProcess, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("redis-cli"), reason="redis-cli is not on PATH")

RECIPES = sections("operations.md")
PASSWORD = "admin-secret"
PROGRAM = f"""#!/bin/sh
case $1 in backup | history | migrate | restore | tenant | top) set -- "$@" -p "$PORT" ;; esac
exec {shlex.join(SHARDKV)} "$@"
"""
STAND_INS = """
redis-cli() { command redis-cli -e -p "$PORT" "$@"; }
systemctl() { echo "systemctl $*"; read -r; }
python3() { mkdir -p "$3/bin"; cp "$(which shardkv)" "$3/bin"; ln -s /bin/true "$3/bin/pip"; }
"""


class Machine:
    """shardkv is installed on it, and not yet started."""

    def __init__(self, root, checkout):
        self.root, self.checkout = root, checkout
        for name in (
            "etc/shardkv",
            "etc/systemd/system",
            "usr/local/bin",
            "var/lib",
            "var/backups",
        ):
            (root / name).mkdir(parents=True)
        self.program = root / "usr/local/bin/shardkv"
        self.program.write_text(PROGRAM)
        self.program.chmod(0o755)
        self.conf = root / "etc/shardkv/shardkv.conf"
        self.server = ServerProcess([self.program, self.conf], root / "var/lib/shardkv")

    def host(self, db=0):
        return self.server.client(db, password=PASSWORD)

    def tenant(self, name="shop"):
        return self.server.client(username=name, password=f"{name}-secret")

    def start(self):
        self.server.launch()
        wait_until(lambda: "Ready to accept" in self.server.log(), 60)

    def run(self, commands):
        """Returns what they print. Any command that fails fails the test."""
        commands = re.sub(r"(?<=[ =])/(?=etc|usr|var)", f"{self.root}/", commands)
        commands = commands.replace("-o shardkv -g shardkv ", "")
        environment = os.environ | {
            "PATH": f"{self.program.parent}:{os.environ['PATH']}",
            "PORT": str(self.server.port),
            "REDISCLI_AUTH": PASSWORD,
        }
        argv = ["bash", "-euo", "pipefail", "-c", STAND_INS + commands]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        output = ""
        with subprocess.Popen(argv, cwd=self.checkout, env=environment, **pipes) as shell:
            for line in shell.stdout:
                output += line
                if line.startswith("systemctl "):
                    self._systemctl(line.split()[1:])
                    print(file=shell.stdin, flush=True)
        assert shell.returncode == 0, output
        return output

    def _systemctl(self, words):
        match words:
            case ["restart", "shardkv.service"]:
                assert self.server.stop() == 0
                self.start()
            case ["enable", "--now", "shardkv.service", *_]:
                self.start()
            case _:
                assert words == ["daemon-reload"]


@pytest.fixture
def make_machine(tmp_path):
    machines = []
    (tmp_path / "deploy").symlink_to(DOCS.parent / "deploy")

    def make():
        machines.append(Machine(tmp_path / f"machine-{len(machines)}", tmp_path))
        return machines[-1]

    yield make
    for machine in machines:
        machine.server.kill()


@pytest.fixture
def machine(make_machine):
    """It runs the shipped configuration, with a password and a key in db 3."""
    machine = make_machine()
    shipped = (DOCS.parent / "deploy/shardkv.conf").read_text()
    shipped = shipped.replace("/var/lib/shardkv", str(machine.server.directory))
    machine.conf.write_text(f"{shipped}requirepass {PASSWORD}\nworkers 2\n")
    machine.start()
    assert machine.host(3).set("k", "three")
    return machine


@pytest.fixture
def shop(machine):
    machine.host().execute_command("TENANT", "SET", "shop", "password=shop-secret")
    assert machine.tenant().set("cart", "full")
    return machine.tenant()


def client_of(machine, output, name):
    """One for the URL that a tool has printed."""
    password = re.search(rf"redis://{name}:(\w+)@", output)[1]
    return machine.server.client(username=name, password=password)


def test_every_recipe_is_run_here():
    tests = {f"test_{title.lower().replace(' ', '_')}" for title in RECIPES if RECIPES[title]}
    assert tests and tests <= globals().keys()


def test_add_a_tenant(machine):
    (add,) = RECIPES["Add a tenant"]
    shop = client_of(machine, machine.run(add), "shop")
    assert shop.set("k", "v") and shop.info("memory")["maxmemory"] == 256 << 20
    assert machine.host().get("k") is None


def test_remove_a_tenant(machine):
    remove, undo = RECIPES["Remove a tenant"]
    machine.conf.write_text(machine.conf.read_text() + "tenant shop password=shop-secret\n")
    machine.run("systemctl restart shardkv.service")
    assert machine.tenant().set("cart", "full")
    machine.run(remove + "systemctl restart shardkv.service")
    assert machine.host().execute_command("TENANT", "LIST") == []
    assert client_of(machine, machine.run(undo), "shop").get("cart") == b"full"


def test_merge_servers(machine, make_server):
    follow, cut_over = RECIPES["Merge servers"]
    sources = {
        name: make_server("--repl-diskless-sync-delay", 0, real=True).start()
        for name in ("blog", "wiki")
    }

    def run(commands):
        for name, source in sources.items():
            commands = commands.replace(f"{name}.internal:6379", f"{HOST}:{source.port}")
        return machine.run(commands)

    for name, source in sources.items():
        source.wire()("SET", "k", name)
    urls = run(follow)
    sources["blog"].wire()("APPEND k !")
    run(cut_over)
    for name, value in {"blog": b"blog!", "wiki": b"wiki"}.items():
        assert client_of(machine, urls, name).getset("k", "new") == value
        assert sources[name].wire()("SET k stale").text.startswith("NOREPLICAS")


def test_find_and_move_a_noisy_tenant(machine, shop):
    find, move_tenant, move_db = RECIPES["Find and move a noisy tenant"]
    host, identity = machine.host(), shop.client_id()
    host.config_set("slowlog-log-slower-than", 0)
    shop.keys("noisy*")
    host.config_set("slowlog-log-slower-than", -1)
    top, _, slow_log = machine.run(find).partition("noisy*")
    assert "shop" in top and "shop" in slow_log

    machine.run(move_tenant + move_db)

    def apart():
        info = machine.host().info("shards", "tenants")
        return (info["tenant_shop"]["shard"], info["shard3"]["dbs"]) == (2, 3)

    assert apart()
    assert (shop.client_id(), shop.get("cart")) == (identity, b"full")
    machine.run("systemctl restart shardkv.service")
    assert apart() and machine.host(3).get("k") == b"three"


def test_undo_a_flush(machine, shop):
    look, put_back = RECIPES["Undo a flush"]
    written = time.time()
    wait_until(lambda: time.time() > written + 0.002)  # History counts in milliseconds.
    assert shop.flushall() and shop.set("since", "the flush") and machine.host(3).set("k", "later")
    output = machine.run(f"{look}shardkv backup --tenant look look.rdb\n{put_back}")
    assert "tenant look: 1 keys" in output
    assert shop.keys() == [b"cart"] and machine.host(3).get("k") == b"later"
    assert len(machine.host().execute_command("TENANT", "LIST")) == 1


def test_upgrade(machine, shop):
    old = machine.server.process.pid
    machine.run("".join(RECIPES["Upgrade"]))
    assert machine.host().info("server")["process_id"] != old and machine.program.is_symlink()
    assert machine.tenant().get("cart") == b"full"
    assert "tenant shop: 1 key" in machine.run("shardkv check /var/backups/before-upgrade.rdb")


def test_survive_the_loss_of_the_machine(machine, shop, make_machine):
    prepare, recover = RECIPES["Survive the loss of the machine"]
    host = machine.host()
    host.execute_command(
        "ACL", "SETUSER", "clerk", "on", ">clerk-secret", "tenant=shop", "~*", "+@all"
    )
    assert host.config_rewrite()
    machine.run(prepare)
    machine.server.kill()
    shutil.rmtree(machine.root)
    new = make_machine()
    assert "shop" in new.run(recover)
    assert new.tenant().get("cart") == new.tenant("clerk").get("cart") == b"full"
    assert new.host(3).get("k") == b"three"

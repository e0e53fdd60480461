"""Follows the manual's recipes under a real systemd. It runs inside the guest that `run` boots.

The checks build on each other, in order. Arguments name the ones to run.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import redis

from support.manual import sections

DEPLOYMENT = sections("deployment.md")
FAILOVER = sections("failover.md")
OPERATIONS = sections("operations.md")
CHECKOUT = "/root/shardkv"
PASSWORD = "admin-secret"
LIBRARY = "#!lua name=lib\nredis.register_function('one', function() return 1 end)"
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(redis.RedisError, subprocess.CalledProcessError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.5)


class Machine:
    """The guest itself."""

    address = "127.0.0.1"

    def enter(self):
        return []

    def sh(self, commands):
        script = f"cd {CHECKOUT}\n{commands}"
        argv = [*self.enter(), "bash", "-euo", "pipefail", "-c", script]
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode:
            error = subprocess.CalledProcessError(result.returncode, commands)
            error.add_note(result.stdout + result.stderr)
            raise error
        return result.stdout.strip()

    def show(self, name, unit="shardkv.service"):
        return self.sh(f"systemctl show --value -p {name} {unit}")

    def client(self, port=6379, **options):
        options = {"password": os.environ.get("REDISCLI_AUTH"), "protocol": 2} | options
        return redis.Redis(self.address, port, retry=None, socket_timeout=180, **options)

    def journal(self):
        return self.sh("journalctl --no-pager -o short-monotonic -u 'shardkv*'")

    def assert_no_complaints(self):
        complaint = r".*(?:Traceback|not permitted|Permission denied|Read-only file|timed out).*"
        assert not (found := re.findall(complaint, self.journal())), found


class Container(Machine):
    """A further machine with a systemd of its own, on which shardkv has only been installed."""

    def __init__(self, number):
        self.name = f"machine{number}"
        self.address = f"10.0.0.{number}"
        self.root = Path("/srv", self.name)
        if not Path("/srv/clean").exists():
            here.sh("""
                mount -m -o ro /dev/vdb /srv/clean
                ip link add bridge0 up type bridge
                ip address add 10.0.0.254/24 dev bridge0
            """)
        here.sh(f"""
            mkdir {self.root}.upper {self.root}.work
            mount -m -t overlay overlay {self.root} \
                -o lowerdir=/srv/clean,upperdir={self.root}.upper,workdir={self.root}.work
            systemctl --root {self.root} enable systemd-networkd.service
        """)
        network = f"[Match]\nName=host0\n[Network]\nAddress={self.address}/24\n"
        (self.root / "etc/systemd/network/10-host0.network").write_text(network)
        self.boot()
        machines.append(self)

    def boot(self):
        here.sh(f"""
            systemd-run --collect --unit {self.name} -p Type=notify -p Delegate=yes \
                systemd-nspawn --keep-unit --notify-ready=yes --network-bridge=bridge0 \
                --boot --directory {self.root}
        """)

    def crash(self):
        here.sh(f"machinectl kill --signal KILL {self.name}")
        eventually(lambda: here.show("LoadState", self.name) == "not-found")
        eventually(lambda: self.name not in here.sh("machinectl list; ip link"))

    def enter(self):
        return ["nsenter", "-at", here.sh(f"machinectl show --value -p Leader {self.name}")]


here = Machine()
machines = [here]


def shop(machine=here):
    return machine.client(username="shop", password="shop-secret")


def workers():
    shards = here.client().info("shards")
    return [shards[name] for name in shards if re.fullmatch(r"shard\d+", name)]


def assert_confined(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    assert "Seccomp:\t2" in status and "CapBnd:\t0000000000000000" in status
    assert os.statvfs(f"/proc/{pid}/root/usr").f_flag & os.ST_RDONLY
    assert os.readlink(f"/proc/{pid}/ns/user") != os.readlink("/proc/self/ns/user")


@check
def start():
    print(here.sh("shardkv --version; systemctl --version | sed -n 1p"))
    here.sh(DEPLOYMENT["systemd"][1])
    assert here.show("StatusText") == "Ready to accept connections"
    assert here.client().set("k", "v") and here.client(db=3).set("k", "three")
    for worker in workers():
        assert_confined(worker["pid"])
    score = re.search(r"service: (\S+)", here.sh("systemd-analyze security shardkv | tail -1"))[1]
    assert f"scores it {score}." in Path("docs/deployment.md").read_text(), score


@check
def work_in_the_sandbox():
    host = here.client()
    assert host.eval("return cjson.encode({redis.call('GET', 'k')})", 0) == b'["v"]'
    assert host.function_load(LIBRARY) and host.fcall("one", 0) == 1
    here.sh("shardkv tenant add shop --password shop-secret --port 6390")
    assert shop().set("cart", "full")
    assert here.client(6390, password="shop-secret").get("cart") == b"full"
    here.sh("""
        shardkv tenant add cache --appendfsync off
        shardkv backup --tenant cache - >/tmp/cache.rdb
        shardkv restore --tenant cache /tmp/cache.rdb
    """)
    assert host.save() and host.bgrewriteaof()
    eventually(lambda: host.info("persistence")["aof_rewrite_in_progress"] == 0)
    assert host.info("persistence")["aof_last_bgrewrite_status"] == "ok"
    assert host.config_set("requirepass", PASSWORD) and host.config_rewrite()
    os.environ["REDISCLI_AUTH"] = PASSWORD
    assert PASSWORD in Path("/etc/shardkv/shardkv.conf").read_text()


@check
def unix_socket_for_a_group():
    conf = Path("/etc/shardkv/shardkv.conf")
    drop_in = Path("/etc/systemd/system/shardkv.service.d/group.conf")
    before = conf.read_text()
    drop_in.parent.mkdir()
    drop_in.write_text(DEPLOYMENT["systemd"][2])
    lines = "unixsocket /run/shardkv/socket\nunixsocketperm 660\nunixsocketgroup www-data\n"
    conf.write_text(before + lines)
    try:
        here.sh("systemctl daemon-reload; systemctl restart shardkv.service")
        assert here.sh("runuser -u www-data -- redis-cli -s /run/shardkv/socket GET k") == "v"
    finally:
        drop_in.unlink()
        conf.write_text(before)
        here.sh("systemctl daemon-reload")


@check
def socket_activation():
    here.sh(DEPLOYMENT["Socket activation"][0])
    assert here.client().get("k") == b"v"
    here.sh("systemctl stop shardkv.service")
    with socket.create_connection((here.address, 6379), 180) as waiting:
        waiting.sendall(f"AUTH {PASSWORD}\r\nGET k\r\n".encode())
        replies = waiting.makefile("rb")
        assert (lines := [replies.readline(), replies.readline()]) == [b"+OK\r\n", b"$1\r\n"], lines
    eventually(lambda: here.show("ActiveState") == "active")


@check
def killed_worker():
    supervisor = here.show("MainPID")
    os.kill(workers()[0]["pid"], signal.SIGKILL)
    eventually(lambda: workers()[0]["restarts"] == 1 and here.client().get("k") == b"v")
    eventually(lambda: here.show("StatusText") == "Ready to accept connections")
    assert here.show("MainPID") == supervisor


@check
def killed_supervisor():
    supervisor = here.show("MainPID")
    assert here.client().set("last", "write")
    os.kill(int(supervisor), signal.SIGKILL)
    eventually(lambda: here.show("MainPID") != supervisor and here.show("ActiveState") == "active")
    assert here.client().get("last") == b"write"


@check
def replica():
    here.sh("""
        systemd-run --unit other -p Type=notify shardkv --port 6380 --dir /tmp/other --workers 1 \
            --masterauth $REDISCLI_AUTH --replicaof localhost 6379
    """)
    try:
        other = here.client(6380, password=None)
        eventually(lambda: other.get("k") == b"v")
        host = here.client()
        assert host.set("later", "1") and host.wait(1, 60_000) == 1
        # The other way round, the sandbox must let it look up a name and connect.
        other.replicaof("NO", "ONE")
        here.sh("shardkv migrate redis://shop:shop-secret@localhost:6380 --tenant merged")
        assert host.info("tenants")["tenant_merged"]["keys"] == 1
        here.sh("shardkv tenant remove merged --force")
    finally:
        here.sh("systemctl stop other.service")


@check
def move():
    find, move_tenant, move_db = OPERATIONS["Find and move a noisy tenant"]
    connected, before = shop(), len(workers())
    identity = connected.client_id()
    here.sh(find + move_tenant + move_db)
    assert len(workers()) == before + 2 and workers()[-1]["dbs"] == 3
    assert here.client().info("tenants")["tenant_shop"]["shard"] == before
    assert (connected.client_id(), connected.get("cart")) == (identity, b"full")
    assert here.client(db=3).get("k") == b"three"
    assert_confined(workers()[-1]["pid"])


@check
def undone_flush():
    host = here.client()
    shop().flushall()
    assert host.bgrewriteaof()  # The keys are then only in the kept files.
    eventually(lambda: host.info("persistence")["aof_rewrite_in_progress"] == 0)
    here.sh("".join(OPERATIONS["Undo a flush"]))
    assert shop().get("cart") == b"full"


@check
def backup_timer():
    enable, settings = DEPLOYMENT["Daily backups"]
    folder = Path("/var/lib/shardkv-backup")
    # The server has a password by now, and the unit has not been told it.
    here.sh("systemctl start shardkv-backup.service && exit 1; systemctl --failed | grep backup")
    assert not os.listdir(folder)
    Path("/etc/default/shardkv-backup").touch(0o600)
    Path("/etc/default/shardkv-backup").write_text(settings)
    here.sh(enable)
    (first,) = folder.iterdir()
    for _ in range(2):
        day = here.sh("date -s 'tomorrow 02:59:58' +%Y%m%d")
        eventually(lambda day=day: list(folder.glob(f"all-{day}T03*.rdb")))
        eventually(lambda: here.show("ActiveState", "shardkv-backup.service") == "inactive")
    kept = sorted(folder.iterdir())
    assert len(kept) == 2 and first not in kept, kept
    assert "tenant shop: 1 key in db 0" in here.sh(f"shardkv check {kept[-1]}")


@check
def upgrade():
    install, change_over = OPERATIONS["Upgrade"]
    # `run` has done all of the first block but its last line.
    here.sh(f"new=$(echo /usr/local/lib/shardkv-*)\n{install.splitlines()[-1]}\n{change_over}")
    assert "/usr/local/lib/shardkv-" in Path(f"/proc/{here.show('MainPID')}/maps").read_text()
    assert shop().get("cart") == b"full"


@check
def lost_machine():
    prepare, recover = OPERATIONS["Survive the loss of the machine"]
    here.sh(prepare)
    new = Container(4)
    here.sh(f"mv all.rdb settings.tar {new.root}{CHECKOUT}")
    new.sh(recover)
    assert new.sh("redis-cli -n 3 GET k") == "three"
    assert new.sh("REDISCLI_AUTH=shop-secret redis-cli -p 6390 GET cart") == "full"
    new.assert_no_complaints()
    machines.remove(new)
    new.crash()


@check
def stop():
    assert here.client().set("before", "the stop")
    group = Path("/sys/fs/cgroup", here.show("ControlGroup").lstrip("/"))
    here.sh("systemctl stop shardkv.socket shardkv.service")
    assert (here.show("Result"), here.show("ExecMainStatus")) == ("success", "0")
    assert not group.exists()
    here.sh("runuser -u shardkv shardkv check /var/lib/shardkv; systemctl start shardkv.service")
    assert here.client().get("before") == b"the stop"
    here.sh("systemctl stop shardkv.socket shardkv.service")
    here.assert_no_complaints()


@check
def sentinel():
    os.environ["REDISCLI_AUTH"] = PASSWORD
    first, *others = trio = [Container(number) for number in (1, 2, 3)]
    for machine in trio:
        recipe = FAILOVER["systemd"][0].replace("=...", f"={PASSWORD}")
        machine.sh(recipe.replace("ADDRESS=10.0.0.2", f"ADDRESS={machine.address}"))

    def knows_all(machine):
        seen = machine.client(26379).sentinel_master("shardkv")
        return (seen["num-slaves"], seen["num-other-sentinels"]) == (2, 2)

    eventually(lambda: all(map(knows_all, trio)))
    addresses = [(machine.address, 26379) for machine in trio]
    login = {"password": PASSWORD, "socket_timeout": 5, "retry": None}
    finder = redis.Sentinel(addresses, sentinel_kwargs=login, **login)
    master = finder.master_for("shardkv")
    eventually(lambda: master.set("k", "v") and master.wait(2, 1000) == 2)
    assert finder.discover_master("shardkv")[0] == first.address
    sentinels = here.sh("grep -ls redis-server /proc/[0-9]*/comm | cut -d/ -f3 || true").split()
    assert len(sentinels) == 3
    for pid in sentinels:
        assert_confined(pid)

    first.crash()
    eventually(lambda: master.append("k", "w"))
    heir = next(each for each in others if each.address == finder.discover_master("shardkv")[0])
    eventually(lambda: "replicaof" not in heir.sh("cat /etc/shardkv/shardkv.conf"))
    # Both of its units start by themselves, and Sentinel makes it a replica.
    first.boot()
    eventually(lambda: first.client().get("k").startswith(b"vw"))
    eventually(lambda: f"replicaof {heir.address}" in first.sh("cat /etc/shardkv/shardkv.conf"))
    assert first.client(26379).sentinel_master("shardkv")["ip"] == heir.address
    for machine in trio:
        machine.sh("systemctl stop shardkv-sentinel.service")
    for machine in trio:
        machine.sh("systemctl stop shardkv.service")
        assert machine.show("Result") == "success"
        assert machine.show("Result", "shardkv-sentinel.service") == "success"
        machine.assert_no_complaints()


def main(names):
    failed = []
    for each in [each for each in CHECKS if not names or each.__name__ in names]:
        try:
            each()
            print(f"passed: {each.__name__}")
        except Exception:
            print(f"FAILED: {each.__name__}\n{traceback.format_exc()}")
            failed.append(each.__name__)
            for machine in machines:
                with contextlib.suppress(subprocess.CalledProcessError):
                    print(f"-- {machine.address}", *machine.journal().splitlines()[-15:], sep="\n")
    print(f"Failed: {', '.join(failed)}" if failed else "All checks passed")


if __name__ == "__main__":
    main(sys.argv[1:])

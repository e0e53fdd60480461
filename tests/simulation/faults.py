"""What goes wrong while the clients work. Mark a function of the `Server` `@fault` to add one."""

import signal
from collections.abc import Callable
from dataclasses import dataclass

from simulation.clients import PATIENCE, Connection
from simulation.disk import disk
from simulation.kernel import kernel
from simulation.operations import DATABASES

FAULTS = {}
_STUCK_FOR = 3.0  # seconds; stalls add up to much less
random = kernel.random


@dataclass(frozen=True)
class Fault:
    strike: Callable
    weight: float
    is_deadly: bool  # clients may then be cut off or refused
    refusals: tuple  # the starts of further errors that it may cause


def fault(weight, is_deadly=True, refusals=()):
    def register(strike):
        FAULTS[strike.__name__] = Fault(strike, weight, is_deadly, refusals)
        return strike

    return register


def wait_for_a_bad_moment():
    """Stop just before some system call. Those on files are rare, but matter most."""
    names, most = random.choice(
        [({"send", "receive"}, 400), ({"write"}, 20), ({"write", "sync"}, 40), ({"rename"}, 6)]
    )
    countdown = iter(range(random.randrange(most), -1, -1))
    return kernel.catch(lambda name: name in names and not next(countdown), timeout=0.5)


def _kill(process):
    kernel.note(f"kills {process.name}")
    kernel.kill(process)


def _restart(server):
    if random.random() < 0.2:
        server.settings["workers"] = random.choice([1, 2, 3])
    server.start()


@fault(1, is_deadly=False)
def nothing(server):
    pass


@fault(4)
def kill_workers(server):
    for _ in range(random.choice([1, 1, 2, 3])):
        caught = wait_for_a_bad_moment()
        if workers := server.workers():
            _kill(caught if caught in workers and random.random() < 0.7 else random.choice(workers))


@fault(1.5)
def kill_the_proxy(server):
    wait_for_a_bad_moment()
    for proxy in server.proxies():
        _kill(proxy)


@fault(2)
def kill_everything(server):
    for _ in range(random.choice([1, 1, 2])):  # the second kill may strike during the recovery
        wait_for_a_bad_moment()
        _kill(server.supervisor)
        _restart(server)


@fault(2)
def cut_the_power(server):
    """Only `appendfsync always` promises to lose nothing, so under the others this is a kill."""
    for _ in range(random.choice([1, 1, 2])):
        wait_for_a_bad_moment()
        _kill(server.supervisor)
        if server.settings["appendfsync"] == "always":
            kernel.note("cuts the power")
            kernel.seen["power cut"] += 1
            disk.cut_power(server.directory)
        _restart(server)


@fault(0.7)
def stop_cleanly(server):
    wait_for_a_bad_moment()
    kernel.note("sends SIGTERM")
    server.may_exit = True
    kernel.kill(server.supervisor, signal.SIGTERM)
    assert kernel.wait(lambda: not server.supervisor.is_alive, PATIENCE), "SIGTERM is not obeyed"
    assert server.supervisor.returncode == 0
    _restart(server)


@fault(1.5, refusals=("MISCONF", "ERR /"))  # A save that fails gives the path of its file.
def fill_the_disk(server):
    """Writes fail without warning, as where the file system cannot reserve room."""
    wait_for_a_bad_moment()
    kernel.note("fills the disk")
    disk.is_full = True
    kernel.sleep(kernel.between(0.001, 0.3))
    disk.is_full = False


@fault(1, is_deadly=False)
def stick_a_worker(server):
    """Meanwhile a new client of each other worker must be served, both relayed and lent."""
    stuck_db = random.randrange(DATABASES)
    with Connection() as sleeper:
        sleeper.ask("SELECT", stuck_db)
        sleeper.send([("DEBUG", "SLEEP", _STUCK_FOR)])
        assert kernel.catch(lambda name: name == "sleep", PATIENCE), "DEBUG SLEEP never ran"
        wakes = kernel.now + _STUCK_FOR
        for db in range(DATABASES):
            if server.worker_of(db) != server.worker_of(stuck_db):
                kernel.sleep(kernel.between(0.001, 0.2))
                with Connection() as bystander:
                    assert bystander.ask("SELECT", db) == "OK"
                    bystander.have_relayed()
                    for _ in range(4):
                        assert bystander.ask("SET", "absent", "value", "XX") is None
                assert kernel.now < wakes, f"a client of db {db} waited for db {stuck_db}'s worker"
                kernel.seen["bystander served"] += 1
        assert sleeper.readline() == b"+OK\r\n"

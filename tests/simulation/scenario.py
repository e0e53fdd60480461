"""One seed's run: a machine and a server are drawn at random, and go through several rounds."""

from simulation.checks import CHECKS, Round
from simulation.clients import PATIENCE, Client, Connection, History, Subscriber
from simulation.descriptors import Stream
from simulation.faults import FAULTS
from simulation.internals import swap_small_dbs_by_placement
from simulation.kernel import kernel
from simulation.moves import Mover, play_without_the_log
from simulation.operations import (
    INITIAL_MODEL,
    LIBRARY,
    Session,
    Workload,
    library_command,
    read_everything,
)
from simulation.server import Server
from simulation.swaps import swap_without_the_log
from simulation.tenants import NAMES, Operator

TENANTS = "tenants"  # As a topic, it gives every seed tenants.
MOVES = "moves"
MOVES_WITHOUT_LOG = "moves-without-log"
SWAPS = "swaps"
HOLDS_WITHOUT_LOG = "holds-without-log"  # No fault may then lose data, and MOVE needs no hold.
SWAPS_WITHOUT_LOG = "swaps-without-log"
# Besides those of operations.
TOPICS = [TENANTS, MOVES, MOVES_WITHOUT_LOG, SWAPS_WITHOUT_LOG, HOLDS_WITHOUT_LOG]
random = kernel.random


def play(directory, rounds, fault_names, topic):
    kernel.call_cost = random.choice([0.000002, 0.00001, 0.00005])
    kernel.stall_chance = random.choice([0.002, 0.01, 0.05])
    Stream.capacity = random.choice([128, 4096, Stream.capacity])
    kernel.note(f"sockets hold {Stream.capacity} bytes; {kernel.stall_chance:.1%} of calls stall")
    if topic in (SWAPS, SWAPS_WITHOUT_LOG) or random.random() < 0.5:
        swap_small_dbs_by_placement()
    if topic == SWAPS_WITHOUT_LOG:
        swap_without_the_log(directory, rounds)
        return
    if topic == MOVES_WITHOUT_LOG:
        play_without_the_log(directory, rounds)
        return
    # These are drawn before the server runs, so that a change to its code does not change them.
    names, settings = fault_names or list(FAULTS), _draw_settings()
    if topic == HOLDS_WITHOUT_LOG:
        names, topic = ["nothing", "stick_a_worker"], random.choice(["holds", "holds", MOVES])
        settings |= {"appendonly": "no", "save": "3600 1"}  # So there is a manifest to read.
    plan = random.choices(names, [FAULTS[name].weight for name in names], k=rounds)
    has_tenants = topic == TENANTS or (topic in (None, MOVES) and random.random() < 0.5)
    used_dbs = set()
    operators = [Operator(name, used_dbs) for name in NAMES if has_tenants]
    server = Server(directory, settings)
    server.start()
    server.wait_until_settled()
    with Connection() as connection:
        assert connection.ask(*library_command(INITIAL_MODEL[LIBRARY])) == b"library"
    model = INITIAL_MODEL
    for name in plan:
        kernel.note(f"begins a round with the fault {name}")
        model = _play_round(server, FAULTS[name], topic, model, operators)
        kernel.seen[name] += 1


def _draw_settings():
    return {
        "workers": random.choice([2, 2, 3]),
        "appendfsync": random.choice(["always", "always", "everysec", "no"]),
        "aof-use-rdb-preamble": random.choice(["yes", "no"]),
        "auto-aof-rewrite-min-size": random.choice(["2kb", "64mb"]),
        "save": random.choice(["", "3600 1"]),
    }


def _play_round(server, fault, topic, model, operators):
    history = History(subscribers=[Subscriber() for _ in range(random.randint(1, 2))])
    workload = Workload(largest_value=min(Stream.capacity * 16, 600_000), topic=topic)
    clients = []
    clients += [Client(server, history, workload, clients) for _ in range(random.randint(3, 4))]
    kernel.wait(lambda: all(client.has_connected for client in clients))
    for operator in operators:
        operator.begin_round(steps=random.randint(2, 8))
    slow = random.choice([kernel.tester, *server.processes()])
    slow.stall_chance = 0.2  # its messages pile up, and others overtake them
    movers = []
    has_moves = topic == MOVES or (topic == SWAPS and random.random() < 0.15)
    if has_moves and fault is not FAULTS["stick_a_worker"]:  # It must know where dbs are.
        movers.append(Mover(server, lambda: not all(each.is_done for each in clients), operators))
    fault.strike(server)
    everyone = clients + operators + movers
    all_done = kernel.wait(lambda: all(each.is_done for each in everyone), 2 * PATIENCE)
    assert all_done, "the clients cannot finish"
    slow.stall_chance = 0.0
    server.wait_until_settled()
    settled = kernel.now
    for subscriber in history.subscribers:
        subscriber.finish()
    found = _read_model(Session(server, workload))
    errors = [error for operator in operators for error in operator.errors]
    move_errors = [error for mover in movers for error in mover.errors]
    for operator in operators:
        operator.audit()
    round = Round(fault, history, model, found, settled, server.deaths, errors, move_errors)
    for check in CHECKS:
        check(round)
    return found


def _read_model(session):
    with Connection() as connection:
        reading = read_everything(session)
        keys = reading.interpret(connection.ask_all(reading.commands)[-1])
        return {**keys, LIBRARY: connection.ask("FCALL", "version", 0)}

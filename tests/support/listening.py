"""For tests of clients that get pushes."""

import select

from support.resp import Push

EVERYTHING = ("on", "nopass", "~*", "&*", "+@all")


def settle(wire):
    """Send enough commands for the db's worker to be lent the socket."""
    for _ in range(16):
        wire("DBSIZE")
    return wire


def unsettle(wire):
    """Have the socket lent and returned, so that its next batches are relayed."""
    for _ in range(2):  # Each return lengthens the streak that earns a loan.
        settle(wire)("CLIENT GETREDIR")
    return wire


def resp3(server, db=0):
    wire = server.wire(db)
    wire("HELLO 3")
    return wire


def pushes(wire):
    """What a RESP3 client has been sent so far. PING's reply follows all that was acknowledged."""
    wire.send("PING")
    found = []
    while isinstance(reply := wire.read(), Push):
        found.append(reply)
    assert reply == "PONG"
    return found


def is_answered(wire):
    return bool(select.select([wire.socket], [], [], 0)[0])


def figure(wire, name):
    lines = wire("INFO").decode().splitlines()
    return next(line.partition(":")[2] for line in lines if line.startswith(name + ":"))


def worker_pid(wire, number):
    return int(figure(wire, f"shard{number}").split(",")[0].removeprefix("pid="))


def proxy_pid(wire):
    return int(figure(wire, "proxy_pid"))


def wait_for_close(wire):
    """Read whatever is left. A connection that stays open times out instead."""
    try:
        while wire.stream.read(1 << 20):
            pass
    except ConnectionError:
        pass

"""Restoring a db of a real server to an earlier time."""

from support.resp import Error


def transfer(wire, *words):
    """The final reply of a command that takes over its connection."""
    reply = wire(*words)
    while isinstance(reply, int) or reply == "WAIT":
        reply = wire.read()
    wire.close()
    return dict(zip(reply[::2], reply[1::2], strict=True)) if isinstance(reply, list) else reply


def restore(server, db, until, *options):
    return transfer(server.wire(db), "RESTOREDB", "UNTIL", until, "REPLACE", *options)


def contents(wire, db=None):
    if db is not None:
        assert wire("SELECT", db) == "OK"
    readers = {"string": ("GET",), "list": ("LRANGE", 0, -1), "hash": ("HGETALL",)}
    kinds = {key: readers[wire("TYPE", key)] for key in wire("KEYS *")}
    return {key: wire(read[0], key, *read[1:]) for key, read in kinds.items()}


def past_of(server, db, until, scratch=15):
    reply = restore(server, scratch, until, "FROM", db)
    return reply if isinstance(reply, Error) else contents(server.wire(scratch))

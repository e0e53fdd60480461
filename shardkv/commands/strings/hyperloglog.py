"""HyperLogLog: counting distinct elements approximately."""

from typing import Final

from shardkv.engine.call import Call
from shardkv.engine.command import ADMIN, FAST, GROWS, MAY_WRITE, OWN, READONLY, WRITE
from shardkv.engine.keyspec import key, key_range
from shardkv.engine.registry import Family
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import format_int
from shardkv.store.types.hyperloglog.hyperloglog import HyperLogLog, find_hyperloglog, union_of

command: Final = Family("hyperloglog", "hyperloglog")

_SELF_TEST_COUNTS: Final = (10, 100, 1000, 10000)
_SELF_TEST_ERROR: Final = 0.05  # six standard errors


@command(
    "PFADD key [element [element ...]]",
    "Adds elements to a HyperLogLog.",
    arity=-2,
    flags=WRITE | GROWS | FAST,
    keys=key("RW insert"),
)
def pfadd(call: Call) -> None:
    args = call.args
    sketch = find_hyperloglog(call.db, args[0])
    changed = sketch is None
    if sketch is None:
        sketch = HyperLogLog()
        sketch.forget_count()
    for at in range(1, len(args)):
        if sketch.add(args[at], call.db.limits):
            changed = True
    if changed:
        sketch.store(call.db, args[0], b"pfadd")
    call.reply.integer(1 if changed else 0)


def _union(call: Call) -> tuple[HyperLogLog, bool]:
    """The union of all the keys in the call, and whether any of them is dense."""
    sketches: list[HyperLogLog] = []
    any_dense = False
    for name in call.args:
        sketch = find_hyperloglog(call.db, name, as_read=True)
        if sketch is not None:
            sketches.append(sketch)
            any_dense = any_dense or sketch.is_dense()
    return union_of(sketches), any_dense


@command(
    "PFCOUNT key [key ...]",
    "Estimates how many distinct elements were added to any of the HyperLogLogs.",
    arity=-2,
    flags=READONLY | MAY_WRITE,
    keys=key_range("RW access"),
)
def pfcount(call: Call) -> None:
    if len(call.args) > 1:
        call.reply.integer(_union(call)[0].count())
        return
    sketch = find_hyperloglog(call.db, call.args[0])
    if sketch is None:
        call.reply.integer(0)
    elif sketch.has_count():
        call.reply.integer(sketch.count())
    else:
        sketch.detach()  # Counting writes to the header, and a snapshot may be using this object.
        call.reply.integer(sketch.count())
        sketch.store(call.db, call.args[0], b"")
        call.log(b"PFCOUNT", call.args)


@command(
    "PFMERGE destkey [sourcekey [sourcekey ...]]",
    "Adds all that other HyperLogLogs have counted to one.",
    arity=-2,
    flags=WRITE | GROWS,
    keys=key("RW access insert") + key_range("RO access", 2),
)
def pfmerge(call: Call) -> None:
    union, any_dense = _union(call)
    target = find_hyperloglog(call.db, call.args[0]) or HyperLogLog()
    if any_dense:
        target.make_dense()
    target.become(union, call.db.limits)
    target.store(call.db, call.args[0], b"pfadd")
    call.reply.ok()


@command(
    "PFDEBUG <GETREG | DECODE | ENCODING | TODENSE> key",
    "Shows or changes how a HyperLogLog is encoded.",
    arity=3,
    flags=WRITE | GROWS | ADMIN,
    keys=key("RW access", 2),
    in_tenant=OWN,
)
def pfdebug(call: Call) -> None:
    word, name = call.args
    action = word.upper()
    sketch = find_hyperloglog(call.db, name, as_read=True)
    if sketch is None:
        raise ReplyError(b"ERR The specified key does not exist")
    was_dense = sketch.is_dense()
    if action in (b"GETREG", b"TODENSE") and not was_dense:
        sketch.make_dense()
        sketch.store(call.db, name, b"")
    if action == b"GETREG":
        ranks = sketch.registers()
        call.reply.array(len(ranks))
        for rank in ranks:
            call.reply.integer(rank)
    elif action == b"TODENSE":
        call.reply.integer(0 if was_dense else 1)
    elif action == b"ENCODING":
        call.reply.simple(b"dense" if was_dense else b"sparse")
    elif action != b"DECODE":
        raise ReplyError(b"ERR Unknown PFDEBUG subcommand '" + word + b"'")
    elif was_dense:
        raise ReplyError(b"ERR HLL encoding is not sparse")
    else:
        call.reply.bulk(sketch.describe_runs())


@command(
    "PFSELFTEST",
    "Checks that both HyperLogLog encodings agree, and count within their margin of error.",
    arity=1,
    flags=ADMIN,
    in_tenant=OWN,
)
def pfselftest(call: Call) -> None:
    growing = HyperLogLog()
    dense = HyperLogLog()
    dense.make_dense()
    for added in range(1, _SELF_TEST_COUNTS[-1] + 1):
        growing.add(format_int(added), call.db.limits)
        dense.add(format_int(added), call.db.limits)
        if added not in _SELF_TEST_COUNTS:
            continue
        count = dense.count()
        if growing.count() != count:
            raise ReplyError(b"TESTFAILED dense/sparse disagree")
        if abs(count - added) > added * _SELF_TEST_ERROR:
            raise ReplyError(b"TESTFAILED counted %d of %d elements" % (count, added))
    call.reply.ok()

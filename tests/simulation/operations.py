"""What clients ask of the server, and what each request does to the model.

The model is a dict from `(db, key)` to a string or a tuple, with one more entry for each piece of
shared state. An *effect* is a function that changes the model and returns the right reply. Every
value that is written is unique, so that a reply shows which write it came from.

To add an operation, write a function of a `Session` and mark it `@operation`. One that is marked
`@step` is a single command, and is also used inside transactions and scripts.
"""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from simulation import snapshots
from simulation.kernel import kernel

DATABASES = 4
STRINGS = (b"a", b"b")
QUEUE = b"queue"
CHANNEL = b"news"
LIBRARY = "library"  # the model's entry for the value that the function `version` returns
INITIAL_MODEL = {LIBRARY: b"first"}

# It runs the commands in ARGV, each of which follows its number of words.
_SCRIPT = """
local replies, at = {}, 1
while at <= #ARGV do
  local last = at + ARGV[at]
  replies[#replies + 1] = redis.call(unpack(ARGV, at + 1, last))
  at = last + 1
end
return replies
"""

OPERATIONS = {}  # from each function to its weight and its topic
STEPS = {}
_serials = itertools.count()
random = kernel.random


@dataclass
class Operation:
    name: str
    commands: list  # the last one's reply counts; the others get OK or QUEUED
    effect: Callable
    writes: bool = True
    half_way: list = field(default_factory=list)  # the effects that it may have though it fails
    refusals: tuple = ()  # the starts of errors that it may get from a healthy server
    interpret: Callable = lambda reply: reply  # turns the reply into what the effect returns
    ends_pipeline: bool = False
    messages: list = field(default_factory=list)  # that it publishes
    steps: list = field(default_factory=list)  # of a transaction or a script

    def has_written(self, reply):
        if self.steps:
            return any(map(Operation.has_written, self.steps, reply))
        return self.writes and (self.name == "SET" or reply not in (0, None))

    def __str__(self):
        return "; ".join(" ".join(map(show, words)) for words in self.commands)


def show(value):
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(show, value))}]"
    if isinstance(value, dict):
        return show([f"{show(key)}={show(each)}" for key, each in sorted(value.items(), key=str)])
    if isinstance(value, bytes):
        return re.sub(r"\.\.+|\.$", "", value.decode(errors="replace")).replace("\n", " ")
    return str(value).replace(_SCRIPT, " <script>")


class Workload:
    """Each round favours a topic, since a race needs several operations of a kind at once."""

    def __init__(self, largest_value, topic):
        self.largest_value = largest_value
        self._favoured = topic or random.choice([None, *topics()])

    def draw_weights(self):
        """Connections differ, so that some go on reading while others wait for their writes."""
        return {
            make: weight * random.choice([0.05, 1, 1, 3]) * (40 if topic == self._favoured else 1)
            for make, (weight, topic) in OPERATIONS.items()
        }


class Session:
    """What the operations on one connection have in common."""

    def __init__(self, server, workload):
        self.server = server
        self.db = random.randrange(DATABASES)
        self._workload = workload
        self._weights = workload.draw_weights()

    def next_pipeline(self):
        pipeline = []
        for _ in range(random.choice([1, 1, 1, 2, 4])):
            pipeline.append(_pick(self._weights)(self))
            if pipeline[-1].ends_pipeline:
                break
        return pipeline

    def new_value(self):
        size = kernel.between(1, self._workload.largest_value) if random.random() < 0.3 else 0
        return (b"v%d" % next(_serials)).ljust(int(size), b".")

    def other_db(self):
        return random.choice([db for db in range(DATABASES) if db != self.db])

    def named(self, name, db):
        crosses = self.server.worker_of(db) != self.server.worker_of(self.db)
        return f"{name} across workers" if crosses else name


def operation(weight, topic):
    def register(make):
        OPERATIONS[make] = weight, topic
        return make

    return register


def step(weight, topic):
    """Its function also takes the one other db that it may use."""

    def register(make):
        STEPS[make] = weight
        OPERATIONS[lambda session: make(session, session.other_db())] = weight, topic
        return make

    return register


def topics():
    return sorted({topic for _, topic in OPERATIONS.values()})


def _pick(weights):
    return random.choices(list(weights), list(weights.values()))[0]


def _store(model, place, value):
    if value:
        model[place] = value
    else:
        model.pop(place, None)


# Single commands


@step(4, "keys")
def set_and_get(session, other):
    db, key, value = session.db, random.choice(STRINGS), session.new_value()

    def effect(model):
        old = model.get((db, key))
        model[db, key] = value
        return old

    return Operation("SET", [("SET", key, value, "GET")], effect)


@step(2, "keys")
def get_all(session, other):
    db = session.db
    return Operation(
        "MGET",
        [("MGET", *STRINGS)],
        lambda model: [model.get((db, key)) for key in STRINGS],
        writes=False,
    )


@step(1, "keys")
def get_and_delete(session, other):
    db, key = session.db, random.choice(STRINGS)
    return Operation("GETDEL", [("GETDEL", key)], lambda model: model.pop((db, key), None))


@step(1, "queues")
def push(session, other):
    db, value = session.db, session.new_value()

    def effect(model):
        model[db, QUEUE] = (*model.get((db, QUEUE), ()), value)
        return len(model[db, QUEUE])

    return Operation("RPUSH", [("RPUSH", QUEUE, value)], effect)


@step(2, "holds")
def move(session, other):
    db, key = session.db, random.choice([*STRINGS, QUEUE])

    def effect(model):
        if (db, key) not in model or (other, key) in model:
            return 0
        model[other, key] = model.pop((db, key))
        return 1

    return Operation(session.named("MOVE", other), [("MOVE", key, other)], effect)


@step(1, "holds")
def copy(session, other):
    db, source, target = session.db, random.choice(STRINGS), random.choice(STRINGS)

    def effect(model):
        if (db, source) not in model:
            return 0
        model[other, target] = model[db, source]
        return 1

    words = ("COPY", source, target, "DB", other, "REPLACE")
    return Operation(session.named("COPY", other), [words], effect)


@step(1, "holds")
def swap(session, other):
    db = session.db

    def effect(model):
        for key in (*STRINGS, QUEUE):
            ours, theirs = model.get((db, key)), model.get((other, key))
            _store(model, (db, key), theirs)
            _store(model, (other, key), ours)
        return "OK"

    return Operation(session.named("SWAPDB", other), [("SWAPDB", db, other)], effect)


@operation(0.15, "swaps")  # With many at once, the search for an order would give up.
def swap_alone(session):
    """Outside a transaction, it can change the placement."""
    return swap(session, session.other_db())


@step(2, "messages")
def publish(session, other):
    message = session.new_value()
    return Operation(
        "PUBLISH",
        [("PUBLISH", CHANNEL, message)],
        lambda model: _ANY_COUNT,
        writes=False,
        messages=[message],
    )


class _AnyCount:
    def __eq__(self, other):
        return isinstance(other, int)


_ANY_COUNT = _AnyCount()


@operation(1.5, "keys")
def select(session):
    return _select(session, random.randrange(DATABASES))


def _select(session, db):
    session.db = db
    return Operation("SELECT", [("SELECT", db)], lambda model: "OK", writes=False)


@operation(1, "queues")
def blocking_pop(session):
    db = session.db

    def effect(model):
        queue = model.get((db, QUEUE))
        if not queue:
            return None
        _store(model, (db, QUEUE), queue[1:])
        return [QUEUE, queue[0]]

    return Operation("BLPOP", [("BLPOP", QUEUE, 0.02)], effect)


@operation(0.2, "holds")
def flush_all(session):
    def effect(model):
        for place in keys_of(model):
            del model[place]
        return "OK"

    return Operation("FLUSHALL", [("FLUSHALL",)], effect)


def keys_of(model):
    return {place: value for place, value in model.items() if isinstance(place, tuple)}


# Several commands as one


def _steps_in_two_dbs(session, other):
    """They end in the db where they began, so that a failure leaves no doubt which is selected."""
    home = session.db
    steps = []
    for db, elsewhere in ((home, other), (other, home), (home, other)):
        if db != session.db:
            steps.append(_select(session, db))
        steps += [_pick(STEPS)(session, elsewhere) for _ in range(random.choice([0, 1, 1, 2]))]
    return steps


def _all_of(steps):
    return lambda model: [each.effect(model) for each in steps]


def _messages_of(steps):
    return [message for each in steps for message in each.messages]


@operation(2, "holds")
def transaction(session):
    other = session.other_db()
    steps = _steps_in_two_dbs(session, other)
    commands = [("MULTI",), *(each.commands[0] for each in steps), ("EXEC",)]
    name = session.named("MULTI", other)
    return Operation(name, commands, _all_of(steps), messages=_messages_of(steps), steps=steps)


@operation(0.3, "holds")
def read_everything(session):
    commands = [("MULTI",)]
    for db in range(DATABASES):
        commands += [("SELECT", db), ("MGET", *STRINGS), ("LRANGE", QUEUE, 0, -1)]
    commands += [("SELECT", session.db), ("EXEC",)]

    def interpret(reply):
        found = {}
        for db, (strings, queue) in enumerate(zip(reply[1::3], reply[2::3], strict=True)):
            for key, value in zip((*STRINGS, QUEUE), (*strings, tuple(queue)), strict=True):
                _store(found, (db, key), value)
        return found

    return Operation("MULTI over all dbs", commands, keys_of, writes=False, interpret=interpret)


@operation(2, "holds")
def script(session):
    """One whose text does not name SELECT may find out too late to start again under a hold."""
    other = session.other_db()
    steps = _steps_in_two_dbs(session, other)
    arguments = [word for each in steps for word in (len(each.commands[0]), *each.commands[0])]
    gives_warning = random.random() < 0.6
    text = ("local _ = 'select'" if gives_warning else f"local _ = {next(_serials)}") + _SCRIPT
    return Operation(
        session.named("EVAL", other),
        [("EVAL", text, 0, *arguments)],
        _all_of(steps),
        half_way=[] if gives_warning else [_all_of(steps[:end]) for end in range(1, len(steps))],
        refusals=() if gives_warning else ("TRYAGAIN",),
        messages=_messages_of(steps),
        steps=steps,
    )


# Shared state


def library_command(version):
    code = b"redis.register_function('version', function() return '%b' end)" % version
    return "FUNCTION", "LOAD", "REPLACE", b"#!lua name=library\n" + code


@operation(0.7, "shared")
def load_library(session):
    version = session.new_value()

    def effect(model):
        model[LIBRARY] = version
        return b"library"

    return Operation("FUNCTION LOAD", [library_command(version)], effect)


@operation(1.5, "shared")
def call_library(session):
    return Operation("FCALL", [("FCALL", "version", 0)], lambda model: model[LIBRARY], writes=False)


# Saves and rewrites

_JOB_REFUSALS = ("ERR Background", "ERR Another child process", "ERR The save was aborted")


@operation(0.3, "files")
def save(session):
    """The published snapshot must show all dbs as they were at one instant during the command."""
    return Operation(
        "SAVE",
        [("SAVE",)],
        keys_of,
        writes=False,
        refusals=_JOB_REFUSALS,
        interpret=lambda reply: _of_the_host(snapshots.values_in(session.server.snapshot_path)),
        ends_pipeline=True,
    )


def _of_the_host(values):
    return {(db, key): value for (db, key), value in values.items() if db < DATABASES}


@operation(0.7, "files")
def background_job(session):
    name = random.choice(["BGSAVE", "BGREWRITEAOF", "BGREWRITEAOF"])
    return Operation(
        name,
        [(name,)],
        lambda model: "Background",
        writes=False,
        refusals=_JOB_REFUSALS,
        interpret=lambda reply: reply.split()[0],
    )

"""All that the simulation knows of the server's inside. Import it after `stand_ins.install`."""

import gc
import math
import os
import sys
from types import SimpleNamespace

import trio

from shardkv.config.layout import Layout
from shardkv.config.reader import read_settings
from shardkv.engine.registry import load_commands
from shardkv.ipc.framing import Decoder
from shardkv.ipc.messages import SwitchLog
from shardkv.ipc.scoreboard import SUPERVISOR_VERSION, Scoreboard
from shardkv.proxy.event_order import EventOrder
from shardkv.worker.arrival import Arrival
from shardkv.worker.direct_links import DirectLinks
from shardkv_supervisor import swaps
from shardkv_supervisor.children.forking import Fork
from shardkv_supervisor.launch import serve
from shardkv_supervisor.persistence.recovery import Recovery
from simulation.kernel import kernel
from simulation.stand_ins import hash_in_order_of_use

LOGGER = "shardkv"
BUGS = {}
machine = SimpleNamespace(free_memory=math.inf)


def prepare():
    """Do once what every seed would otherwise repeat."""
    load_commands()
    Fork.__init__ = _fork
    _count_direct_steps()
    _replace_everywhere("start_stand_in_thread", lambda stand_in: None)  # No script gets stuck.
    _replace_everywhere("free_memory", lambda: machine.free_memory)
    hash_in_order_of_use(
        value
        for module in _server_modules()
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    )
    gc.freeze()


def swap_small_dbs_by_placement():
    swaps.LEAST_SIZE = 0


def run_supervisor(arguments):
    serve(*read_settings(arguments))
    return 0


def _fork(self, main, kept):
    """The child shares the parent's objects, where a real one would have copies of them."""

    def run():
        trio.run(main)
        return 1

    kernel.call("fork")
    child = kernel.start_process(run)
    inherited = kernel.process.descriptors
    child.descriptors = {fd: inherited[fd].retain() for fd in kept if fd in inherited}
    self.pid, self.returncode = child.pid, None


def _count_direct_steps():
    ask = DirectLinks.ask

    def ask_and_count(*arguments):
        result = ask(*arguments)
        kernel.seen["declined step" if result is None else "direct step"] += 1
        return result

    DirectLinks.ask = ask_and_count


def _server_modules():
    return [module for name, module in sys.modules.items() if name.startswith("shardkv")]


def _replace_everywhere(name, replacement):
    """Replace a function in its own module, and in those that have imported it."""
    modules = [module for module in _server_modules() if callable(vars(module).get(name))]
    assert modules, f"the server no longer has {name}"
    for module in modules:
        setattr(module, name, replacement)


# Bugs that tests plant, to show that the simulation finds them.


def bug(plant):
    BUGS[plant.__name__] = plant
    return plant


@bug
def forget_half_read_message():
    """As in 0.2.0, a link's decoder is renewed now and then, even in the middle of a message.

    There it happened after each megabyte. Runs here are short, so it takes less.
    """
    feed = Decoder.feed

    def feed_and_forget(self, data, messages):
        before = len(messages)
        feed(self, data, messages)
        self.fed = getattr(self, "fed", 0) + len(data)
        if self.fed > 8192 and len(messages) > before:
            self.__init__()
            self.fed = 0

    Decoder.feed = feed_and_forget


@bug
def log_parts_of_holds_unmarked():
    """Recovery then cannot tell that one worker's part of a hold lacks the other's."""
    _replace_everywhere("hold_annotation", lambda *arguments: b"")


@bug
def leave_logs_unsynced():
    """Replies no longer wait for the disk. Only logs and very long files use this call."""
    os.fdatasync = lambda fd: None


@bug
def ignore_news_of_shared_state():
    """A process then runs commands while a change that was acknowledged is still on its link."""
    get = Scoreboard.get
    Scoreboard.get = lambda self, cell: 0 if cell == SUPERVISOR_VERSION else get(self, cell)


@bug
def reuse_dbs_before_their_purge():
    """A new tenant gets a deleted one's dbs while the files still have their keys."""
    allocate = Layout._allocate
    Layout._allocate = lambda self, *wanted: allocate(self, *wanted[:-1], set(self.retired))


@bug
def forget_new_shards_logs():
    """A worker that is added serves without being told of its log."""
    take_in = Recovery.take_in

    async def take_in_and_close_log(self, child):
        await take_in(self, child)
        await child.request(SwitchLog, None).value()

    Recovery.take_in = take_in_and_close_log


@bug
def switch_before_the_copy_is_synced():
    """The manifest gives a db to a worker whose log may not have it on the disk."""
    Arrival._sync = lambda self: trio.lowlevel.checkpoint()


@bug
def count_swaps_before_their_commit():
    """A load repeats a logged swap, though the manifest still has the old placement."""
    _replace_everywhere("is_uncommitted_swap", lambda *arguments: False)


@bug
def take_steps_that_were_given_up():
    """A worker runs a direct step after its deadline, when the asker has gone on without it."""
    serve = DirectLinks.serve

    def serve_however_late(self, run):
        self.steps = [(link, step._replace(deadline=1 << 62)) for link, step in self.steps]
        serve(self, run)

    DirectLinks.serve = serve_however_late


@bug
def deliver_events_as_they_come():
    """The proxy orders messages by their arrival, and not by when they were published."""
    add = EventOrder.add_stamped
    EventOrder.add_stamped = lambda self, stamp, *event: add(self, 0, *event)

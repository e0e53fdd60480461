"""Puts the simulated system in the place of the real one, for good, in this whole process."""

import contextlib
import errno
import fcntl
import os
import random
import resource
import select
import signal
import socket
import ssl  # noqa: F401 (it must subclass the real socket)
import time
from pathlib import Path

import librt.random
import librt.time
import outcome
import setproctitle
import trio

from simulation.descriptors import (
    FIRST_FD,
    Epoll,
    EventCounter,
    Poll,
    Socket,
    close_fd,
    file_of,
    open_fd,
)
from simulation.disk import disk
from simulation.kernel import kernel

_EPOCH = 1_800_000_000
_UPTIME = 1000
_SHORT_WRITE_CHANCE = 0.05


def install():
    """Call it before the server's code is imported, which binds some of these names."""
    _replace_clocks()
    _replace_randomness()
    _replace_processes()
    _replace_descriptors()
    _replace_files()
    _adapt_trio()


def hash_in_order_of_use(classes):
    """A set of objects is ordered by their addresses, which would differ in a replay."""
    serials = {}  # it keeps each object, so that no other gets its address

    def serial(instance):
        return serials.setdefault(id(instance), (len(serials), instance))[0]

    for each in classes:
        if each.__hash__ is object.__hash__:
            each.__hash__ = serial


def _replace_clocks():
    def monotonic():
        kernel.call("clock")
        return _UPTIME + kernel.now

    def sleep(seconds):
        kernel.call("sleep")
        kernel.sleep(seconds)

    time.monotonic = time.perf_counter = monotonic
    time.monotonic_ns = time.perf_counter_ns = lambda: round(monotonic() * 1e9)
    time.time = librt.time.time = lambda: _EPOCH + monotonic()
    time.time_ns = lambda: round(time.time() * 1e9)
    time.sleep = sleep


def _replace_randomness():
    os.urandom = random._urandom = kernel.random.randbytes
    random.getrandbits = kernel.random.getrandbits
    random.random = librt.random.random = kernel.random.random
    random.randrange = librt.random.randrange = kernel.random.randrange


def _replace_processes():
    def kill(pid, number):
        kernel.call("kill")
        kernel.kill(kernel.by_pid(pid), number)

    def waitpid(pid, options):
        assert options == os.WNOHANG
        code = kernel.by_pid(pid).returncode
        return (0, 0) if code is None else (pid, -code if code < 0 else code << 8)

    def set_title(title):
        kernel.process.name = title.removeprefix("shardkv: ").partition(",")[0]

    def read_bytes(path, real=Path.read_bytes):
        return b"8192 8192 0 0 0 0 0\n" if str(path) == "/proc/self/statm" else real(path)

    os.getpid = lambda: kernel.process.pid
    os.kill = kill
    os.waitpid = waitpid
    os._exit = kernel.exit
    signal.setitimer = lambda which, seconds: None  # its signal would end the real process
    setproctitle.setproctitle = set_title
    Path.read_bytes = read_bytes
    resource.getrusage = lambda who: resource.struct_rusage((0.0, 0.0, *[0] * 14))


def _replace_descriptors():
    socket.socket = socket.SocketType = Socket
    socket.socketpair = Socket.pair
    socket.create_server = Socket.listening
    select.epoll = Epoll
    select.poll = Poll
    os.eventfd = lambda count, flags=0: open_fd(EventCounter(count))
    os.eventfd_write = lambda fd, amount: file_of(fd).add(amount)
    os.eventfd_read = lambda fd: file_of(fd).take()
    os.close = lambda fd, real=os.close: real(fd) if fd < FIRST_FD else close_fd(fd)
    os.dup = lambda fd, real=os.dup: real(fd) if fd < FIRST_FD else open_fd(file_of(fd))


def _replace_files():
    def write(fd, data, real=os.write):
        if fd >= FIRST_FD:
            return file_of(fd).send(data)
        kernel.call("write")
        if disk.is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(fd, data)

    def writev(fd, pieces):
        data = b"".join(pieces)
        # A kill between the two halves of a short write leaves a torn batch in a log.
        if fd < FIRST_FD and data and kernel.random.random() < _SHORT_WRITE_CHANCE:
            data = data[: kernel.random.randint(1, len(data))]
        return write(fd, data)

    def as_system_call(name, real):
        def call(*arguments, **options):
            kernel.call(name)
            return real(*arguments, **options)

        return call

    os.write, os.writev = write, writev
    os.fsync = os.fdatasync = disk.sync
    for name in ("replace", "rename", "link", "unlink"):
        setattr(os, name, as_system_call("rename", getattr(os, name)))
    for name in ("pwrite", "truncate", "ftruncate"):
        setattr(os, name, as_system_call("write", getattr(os, name)))
    os.listdir = lambda path=".", real=os.listdir: sorted(real(path))
    fcntl.flock = lambda fd, how: None  # a dead process's real files stay open, and would hold it


def _adapt_trio():
    """Trio itself runs on the simulated epoll and clock. These parts of it need real threads."""

    def start_thread_soon(work, deliver, name=None):
        def run():
            kernel.call("start")
            result = outcome.capture(work)
            kernel.call("finish")
            kernel.current.is_preemptible = False  # trio holds a real lock while it delivers
            deliver(result)

        kernel.start_thread(run)

    @contextlib.contextmanager
    def open_signal_receiver(*numbers):
        signals = _Signals()
        kernel.process.on_signal.update(dict.fromkeys(numbers, signals.add))
        yield signals

    trio._threads.start_thread_soon = start_thread_soon
    trio.open_signal_receiver = open_signal_receiver
    trio._core._run.perf_counter = time.perf_counter
    trio._core._run._r = kernel.random
    trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING = True


class _Signals:
    """What `trio.open_signal_receiver` gives."""

    def __init__(self):
        self._pending = []
        self._wakeup = EventCounter(0)
        self._fd = open_fd(self._wakeup)

    def add(self, number):
        self._pending.append(number)
        self._wakeup.add(1)

    def __aiter__(self):
        return self

    async def __anext__(self):
        while not self._pending:
            await trio.lowlevel.wait_readable(self._fd)
            self._wakeup.take()
        return self._pending.pop(0)

"""Sockets, epoll, poll and eventfd, as far as the server and trio use them.

As in Linux, what is sent on a socket can be read at once and in order. Messages on different
links overtake each other because their readers stall. They are split because a socket has little
room, and because a reader may run in the middle of a send.
"""

import array
import errno
import itertools
import math
import os
import select
import socket
from collections import deque

from simulation.kernel import kernel

FIRST_FD = 2048  # the lower numbers are real files
_ALWAYS_REPORTED = select.EPOLLHUP | select.EPOLLERR
_SPLIT_CHANCE = 0.1


def _error(code):
    return OSError(code, os.strerror(code))


class File:
    """What a descriptor refers to. Descriptors in several processes, or in flight, may share it."""

    references = 0

    def retain(self):
        self.references += 1
        return self

    def release(self):
        self.references -= 1
        if not self.references:
            self.close()

    def close(self):
        pass


def open_fd(file):
    table = kernel.process.descriptors
    fd = next(fd for fd in itertools.count(FIRST_FD) if fd not in table)
    table[fd] = file.retain()
    return fd


def file_of(fd):
    try:
        return kernel.process.descriptors[fd]
    except KeyError:
        raise _error(errno.EBADF) from None


def close_fd(fd):
    file_of(fd).release()
    del kernel.process.descriptors[fd]


class Stream(File):
    """One end of a connection."""

    capacity = 212_992  # bytes that may wait to be read
    last_traffic = 0.0

    def __init__(self):
        self.peer = None
        self.last_writer = None
        self._arrived = deque()  # bytes, and the files that came with them
        self._size = 0
        self._has_ended = False  # nothing more will arrive

    @staticmethod
    def pair():
        one, other = Stream(), Stream()
        one.peer, other.peer = other, one
        return one, other

    def events(self):
        events = select.EPOLLIN if self._arrived else 0
        if self.peer._size < self.capacity:
            events |= select.EPOLLOUT
        if self._has_ended:
            events |= select.EPOLLIN | select.EPOLLRDHUP
            if self.peer._has_ended:
                events |= select.EPOLLHUP
        return events

    def send(self, data, files=()):
        kernel.call("send")
        peer = self.peer
        if peer._has_ended:
            raise _error(errno.EPIPE)
        if peer._size >= self.capacity:
            raise _error(errno.EAGAIN)
        data = bytes(data[: self.capacity - peer._size])
        self.last_writer = kernel.process
        cut = len(data)
        if cut > 1 and kernel.current.is_preemptible and kernel.random.random() < _SPLIT_CHANCE:
            cut = kernel.random.randrange(1, cut)
        peer._take(data[:cut], files)
        if cut < len(data):
            kernel.seen["split send"] += 1
            kernel.sleep(kernel.call_cost)
            kernel.call("send")
            if peer._has_ended:
                return cut
            peer._take(data[cut:], ())
        return len(data)

    def receive(self, most):
        """The bytes, and the files that came with them. A read ends at files."""
        kernel.call("receive")
        if not self._arrived and not self._has_ended:
            raise _error(errno.EAGAIN)
        data, files = b"", ()
        while self._arrived and len(data) < most and not files:
            piece, files = self._arrived.popleft()
            room = most - len(data)
            if len(piece) > room:
                self._arrived.appendleft((piece[room:], ()))
            data += piece[:room]
        self._size -= len(data)
        return data, files

    def shut_down(self, how):
        self.peer._has_ended |= how != socket.SHUT_RD
        self._has_ended |= how != socket.SHUT_WR

    def close(self):
        self.shut_down(socket.SHUT_RDWR)
        self._size = 0
        while self._arrived:
            for file in self._arrived.popleft()[1]:
                file.release()

    def _take(self, data, files):
        if data:
            self._arrived.append((data, [file.retain() for file in files]))
            self._size += len(data)
            Stream.last_traffic = kernel.now


class Listener(File):
    by_port = {}  # noqa: RUF012

    def __init__(self, address):
        if address[1] in self.by_port:
            raise _error(errno.EADDRINUSE)
        self.address = address
        self.waiting = deque()
        self.by_port[address[1]] = self

    def events(self):
        return select.EPOLLIN if self.waiting else 0

    def close(self):
        del self.by_port[self.address[1]]
        while self.waiting:
            self.waiting.pop().release()


def connect(port):
    if port not in Listener.by_port:
        raise _error(errno.ECONNREFUSED)
    ours, theirs = Stream.pair()
    Listener.by_port[port].waiting.append(theirs.retain())
    return ours.retain()


class Socket:
    """In the place of `socket.socket`. It never blocks, and has no options."""

    family = socket.AF_INET
    _ports = itertools.count(40_000)

    def __init__(self, family=-1, type=-1, proto=-1, fileno=None):
        self._fd = fileno

    @classmethod
    def pair(cls, *kind, **named_kind):
        return tuple(cls(fileno=open_fd(end)) for end in Stream.pair())

    @classmethod
    def listening(cls, address, **options):
        return cls(fileno=open_fd(Listener(address)))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def fileno(self):
        return self._fd

    def detach(self):
        fd, self._fd = self._fd, -1
        return fd

    def close(self):
        if self._fd >= 0:
            close_fd(self.detach())

    def setblocking(self, blocks):
        assert not blocks

    def setsockopt(self, *option):
        pass

    def getsockname(self):
        return getattr(file_of(self._fd), "address", ("127.0.0.1", 0))

    def _accept(self):
        kernel.call("accept")
        listener = file_of(self._fd)
        if not listener.waiting:
            raise _error(errno.EAGAIN)
        stream = listener.waiting.popleft()
        fd = open_fd(stream)
        stream.release()
        return fd, ("127.0.0.1", next(self._ports))

    def shutdown(self, how):
        file_of(self._fd).shut_down(how)

    def send(self, data):
        return file_of(self._fd).send(data)

    def sendmsg(self, pieces, ancillary):
        fds = [fd for _, _, packed in ancillary for fd in array.array("i", packed)]
        return file_of(self._fd).send(b"".join(pieces), [file_of(fd) for fd in fds])

    def recv(self, most):
        data, files = file_of(self._fd).receive(most)
        for file in files:
            file.release()
        return data

    def recvmsg_into(self, buffers, ancillary_size=0, flags=0):
        (buffer,) = buffers
        data, files = file_of(self._fd).receive(len(buffer))
        buffer[: len(data)] = data
        fds = array.array("i", map(open_fd, files))
        for file in files:
            file.release()
        ancillary = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds.tobytes())] if fds else []
        return len(data), ancillary, 0, None


class EventCounter(File):
    """An eventfd."""

    def __init__(self, count):
        self._count = count

    def events(self):
        return select.EPOLLIN if self._count else 0

    def add(self, amount):
        self._count += amount

    def take(self):
        if not self._count:
            raise _error(errno.EAGAIN)
        count, self._count = self._count, 0
        return count


def _number(fd):
    return fd if isinstance(fd, int) else fd.fileno()


class Poll(File):
    """In the place of `select.poll`."""

    def __init__(self):
        # As in epoll, an entry lasts as long as its file, even if the descriptor has been closed.
        self._interests = {}

    def register(self, fd, interest):
        key = _number(fd), file_of(_number(fd))
        if key in self._interests:
            raise _error(errno.EEXIST)
        self._interests[key] = interest

    def poll(self, milliseconds=None):
        return self._wait(None if milliseconds is None else milliseconds / 1000)

    def _ready(self):
        return [
            (key, events)
            for key, interest in self._interests.items()
            if interest is not None
            and key[1].references
            and (events := key[1].events() & (interest | _ALWAYS_REPORTED))
        ]

    def _wait(self, seconds, most=None):
        kernel.call("poll")
        if seconds != 0 and not self._ready():
            forever = seconds is None or seconds < 0
            kernel.wait(self._ready, math.inf if forever else math.ceil(seconds * 1000) / 1000)
            kernel.call("wake")
        ready = self._ready()
        kernel.random.shuffle(ready)
        for key, _ in ready[:most]:
            if self._interests[key] & select.EPOLLONESHOT:
                self._interests[key] = None
        return [(fd, events) for (fd, _), events in ready[:most]]


class Epoll(Poll):
    """In the place of `select.epoll`."""

    def __init__(self):
        super().__init__()
        self._fd = open_fd(self)

    def fileno(self):
        return self._fd

    def events(self):
        return select.EPOLLIN if self._ready() else 0

    def modify(self, fd, interest):
        self._interests[self._registered(fd)] = interest

    def unregister(self, fd):
        del self._interests[self._registered(fd)]

    def poll(self, timeout=None, maxevents=None):
        return self._wait(timeout, maxevents)

    def _registered(self, fd):
        key = _number(fd), file_of(_number(fd))
        if key not in self._interests:
            raise _error(errno.ENOENT)
        return key

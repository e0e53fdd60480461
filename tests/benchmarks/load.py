"""Traffic for a server on loopback."""

import itertools
import socket
import ssl
import subprocess

import hiredis

from support.processes import HOST
from support.resp import encode


class Pipe:
    """A connection that sends ready-made bytes and counts the replies."""

    def __init__(self, address, tls=False):
        self.socket = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
        self.socket.connect(address)
        if self.socket.family == socket.AF_INET:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            self.socket = context.wrap_socket(self.socket)
        self._reader = hiredis.Reader(notEnoughData=self)

    def __call__(self, *words):
        self.socket.sendall(encode(*words))
        return self.read(1)

    def read(self, count):
        """Gives the last reply, and skips invalidations. An error would make the figure a lie."""
        while count:
            reply = self._reader.gets()
            if reply is self:
                data = self.socket.recv(1 << 18)
                if not data:
                    raise ConnectionError("the server closed the connection")
                self._reader.feed(data)
            elif isinstance(reply, hiredis.ReplyError):
                raise reply
            elif not (isinstance(reply, list) and reply[:1] == [b"invalidate"]):
                count -= 1
        return reply

    def close(self):
        self.socket.close()


def connect(server, db=0):
    pipe = Pipe((HOST, server.port))
    if db:
        pipe("SELECT", db)
    return pipe


def fill(server, commands, db=0):
    pipe = connect(server, db)
    commands = iter(commands)
    while batch := [hiredis.pack_command(words) for words in itertools.islice(commands, 5000)]:
        pipe.socket.sendall(b"".join(batch))
        pipe.read(len(batch))
    pipe.close()


def small_strings(count, *options, first=0):
    """16-byte keys, named as redis-benchmark names them, and 32-byte values."""
    for number in range(first, first + count):
        yield (
            b"SET",
            b"key:%012d" % number,
            b"%032x" % (number * 0x9E3779B97F4A7C15**2 % 2**128),
            *options,
        )


def start_redis_benchmark(
    server, test, requests, pipeline, clients=50, keys=100_000, db=0, size=32
):
    options = {"-p": server.port, "-t": test, "-n": requests, "-P": pipeline, "-c": clients}
    options |= {"-r": keys, "-d": size, "--dbnum": db}
    argv = ["redis-benchmark", "--csv", *(str(word) for pair in options.items() for word in pair)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)


def requests_per_second(benchmark):
    output, _ = benchmark.communicate()
    assert benchmark.returncode == 0, output
    return float(output.splitlines()[-1].split(",")[1].strip('"'))

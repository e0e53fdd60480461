"""The way from a command to another server. A worker supplies one that has sockets."""

from collections.abc import Iterator
from typing import final

from mypy_extensions import mypyc_attr

from shardkv.protocol.errors import ReplyError


@final
class Target:
    def __init__(self, host: bytes, port: int, preamble: list[bytes], seconds: float) -> None:
        self.host = host
        self.port = port
        self.preamble = preamble  # The requests that prepare a new connection, such as AUTH.
        self.seconds = seconds  # The longest wait for any progress.


@mypyc_attr(allow_interpreted_subclasses=True)  # A worker's is not compiled.
class Outbound:
    def exchange(self, target: Target, requests: Iterator[bytes], answers: list[bytes]) -> None:
        """Send requests that each get one line in reply, and add those lines to `answers`.

        The process does nothing else meanwhile. No request is sent unless the preamble succeeds.
        A failure raises ReplyError, and leaves the answers that came before it.
        """
        raise ReplyError(b"ERR This command needs a running server")

    def idle_count(self) -> int:
        """The connections that are kept for reuse."""
        return 0


def refusal(answer: bytes) -> ReplyError:
    """The error for an answer other than +OK."""
    return ReplyError(b"ERR Target instance replied with error: " + answer.removeprefix(b"-"))

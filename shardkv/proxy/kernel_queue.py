"""How much output the kernel holds for a client, where no limit of ours can count it."""

import contextlib
import socket

_MOST_UNSENT = 256 * 1024


def shorten_kernel_queue(fd: int) -> None:
    """By default, megabytes pile up there before a listener is seen to have fallen behind."""
    borrowed = socket.socket(fileno=fd)
    with contextlib.suppress(OSError):  # a unix socket has no such option, and a short queue
        borrowed.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT)
    borrowed.detach()

"""Long work that leaves the other tasks their share."""

import time
from collections.abc import Iterable

import trio


async def in_slices(steps: Iterable[object], seconds: float) -> None:
    until = time.monotonic() + seconds
    for _ in steps:
        if time.monotonic() > until:
            await trio.lowlevel.checkpoint()
            until = time.monotonic() + seconds

"""Tasks that accompany some work."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import trio


@contextlib.asynccontextmanager
async def background_tasks(*tasks: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Run tasks that never fail for as long as the body does."""
    try:
        async with trio.open_nursery() as nursery:
            for task in tasks:
                nursery.start_soon(task)
            try:
                yield
            finally:
                nursery.cancel_scope.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None

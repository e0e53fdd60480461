"""Tasks that accompany some work."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import trio


@contextlib.asynccontextmanager
async def background_tasks(*tasks: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Run tasks that never fail for as long as the body does."""
    failure: Exception | None = None
    async with trio.open_nursery() as nursery:
        for task in tasks:
            nursery.start_soon(task)
        try:
            yield
        except Exception as error:
            failure = error  # Raised in here, it would be grouped with the tasks' cancellations.
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure

"""Lazy asynchronous initialisation."""

import asyncio
from collections.abc import Awaitable, Callable


class AsyncOnce[T]:
    """Calls `initialize` on first use and caches its result. After a failure, the next use calls it again."""

    def __init__(self, initialize: Callable[[], Awaitable[T]]) -> None:
        self._initialize = initialize
        self._future: asyncio.Future[T] | None = None

    async def get(self) -> T:
        """Return the result. Concurrent callers share one attempt, which cancelling a caller does not cancel."""
        if self._future is None or (self._future.done() and self._future.exception()):
            self._future = asyncio.ensure_future(self._initialize())
        return await asyncio.shield(self._future)

    async def cancel(self) -> None:
        """Cancel an attempt that is in progress, and wait for it to end."""
        if self._future:
            self._future.cancel()
            await asyncio.gather(self._future, return_exceptions=True)

"""Cancels expensive work when the client that requested it disconnects."""

import asyncio
from collections.abc import Coroutine
from contextvars import ContextVar
from typing import Any

from workshed.wire.errors import ApiError

# Done once the current request's connection has closed, or the server has begun to stop.
request_aborted: ContextVar[asyncio.Future[None] | None] = ContextVar("request_aborted", default=None)


async def cancel_on_abort[T](work: Coroutine[Any, Any, T]) -> T:
    """Await `work`. If the current request is aborted first, cancel it and raise a 503."""
    if (aborted := request_aborted.get()) is None:
        return await work
    task = asyncio.create_task(work)
    try:
        futures: list[asyncio.Future[Any]] = [task, aborted]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ApiError("The connection closed or the server began to stop before the run started.", status=503)
        return task.result()
    finally:
        task.cancel()

"""Runs blocking work that needs the database or the blob store, without a thread that waits for the event loop.

The work is a generator. It runs on a thread, and yields an async function whenever it needs that function's result.
"""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from contextlib import closing
from typing import Any

type Steps[T] = Generator[Callable[[], Awaitable[Any]], Any, T]


async def run_steps[T](steps: Steps[T]) -> T:
    """Run `steps` to its end. After an error or a cancellation the generator is closed, and no thread still runs it."""

    def advance(value: Any) -> Callable[[], Awaitable[Any]] | StopIteration:
        try:
            return steps.send(value)
        except StopIteration as stop:
            return stop

    with closing(steps):
        request = await run_on_thread(advance, None)
        while not isinstance(request, StopIteration):
            request = await run_on_thread(advance, await request())
    result: T = request.value
    return result


async def run_on_thread[*Args, T](function: Callable[[*Args], T], *args: *Args) -> T:
    """Like `asyncio.to_thread`, but a cancellation waits for `function`, so that the caller can close what it uses."""
    # In a tuple, since a future's result may be a `StopIteration`.
    future = asyncio.get_running_loop().run_in_executor(None, lambda: (function(*args),))
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from future.exception()
    return future.result()[0]

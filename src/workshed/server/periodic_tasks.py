"""Runs the server's periodic tasks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

from workshed.wire.errors import ApiError

PeriodicTask = Callable[[], Awaitable[object]]

logger = logging.getLogger(__name__)


@contextmanager
def run_periodically(
    tasks: Sequence[PeriodicTask], interval_seconds: float, startup_tasks: Sequence[PeriodicTask] = ()
) -> Iterator[None]:
    """Within the block, run each of `startup_tasks` once, and each of `tasks` with pauses of `interval_seconds`.

    Each has its own asyncio task, so one that is slow or fails delays no other. Failures are logged.
    """

    async def repeat_task(task: PeriodicTask) -> None:
        while True:
            await _run_task(task)
            await asyncio.sleep(interval_seconds)

    running_tasks = [
        asyncio.create_task(coroutine) for coroutine in (*map(_run_task, startup_tasks), *map(repeat_task, tasks))
    ]
    try:
        yield
    finally:
        for running_task in running_tasks:
            running_task.cancel()


async def _run_task(task: PeriodicTask) -> None:
    try:
        await task()
    except Exception as error:
        logger.error("%s", error, exc_info=not isinstance(error, ApiError))

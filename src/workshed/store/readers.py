"""The database's reader threads, shared fairly between projects."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

THREAD_COUNT = 6
# These threads serve only a project that has no read in progress.
RESERVED_THREAD_COUNT = 2

# The project that the current task serves. Empty for the server's own work.
current_project = ContextVar("current_project", default="")


class ReaderPool:
    """Runs reads on threads. A free thread is given to the waiting project with the fewest reads in progress."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(THREAD_COUNT, "database-reader")
        self._active_counts: Counter[str] = Counter()
        self._free_thread_count = THREAD_COUNT
        self._queues: dict[str, deque[tuple[Callable[[], Any], asyncio.Future[Any]]]] = {}

    def submit[T](self, read: Callable[[], T]) -> asyncio.Future[T]:
        result: asyncio.Future[T] = self._loop.create_future()
        self._queues.setdefault(current_project.get(), deque()).append((read, result))
        self._start_reads()
        return result

    def close(self) -> None:
        self._queues.clear()
        self._threads.shutdown()

    def _start_reads(self) -> None:
        while self._queues and self._free_thread_count:
            project = min(self._queues, key=self._active_counts.__getitem__)
            if self._active_counts[project] and self._free_thread_count <= RESERVED_THREAD_COUNT:
                return
            queue = self._queues.pop(project)
            read, result = queue.popleft()
            if queue:
                # Reinserted last, so that projects with equal counts alternate.
                self._queues[project] = queue
            if not result.cancelled():
                self._active_counts[project] += 1
                self._free_thread_count -= 1
                finish = partial(self._finish_read, project, result)
                self._threads.submit(read).add_done_callback(partial(self._loop.call_soon_threadsafe, finish))

    def _finish_read(self, project: str, result: asyncio.Future[Any], outcome: Future[Any]) -> None:
        """Free the thread's slot and resolve `result`, which may have been cancelled long before."""
        self._active_counts[project] -= 1
        self._free_thread_count += 1
        self._start_reads()
        if result.cancelled():
            return
        if error := outcome.exception():
            result.set_exception(error)
        else:
            result.set_result(outcome.result())

"""A thread pool for each project, so that no project's blocking work queues behind another's."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import BinaryIO

from workshed.limits.throttling import current_meter
from workshed.store.readers import current_project

# Few, because each busy thread competes with the event loop for the GIL.
TRANSFER_THREADS = 2
MAX_POOLS = 32
# The size of one step of an upload or download. A larger JSON body is parsed in a thread.
CHUNK_BYTES = 2**18

_is_transfer: ContextVar[bool] = ContextVar("is_transfer", default=False)


class ProjectExecutor(ThreadPoolExecutor):
    """The event loop's default executor. It runs each job in a pool of `current_project`, or else in its own."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="server")
        self._pools: OrderedDict[tuple[str, bool], ThreadPoolExecutor] = OrderedDict()

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if not (project := current_project.get()):
            return super().submit(function, *args, **kwargs)
        key = project, _is_transfer.get()
        if key not in self._pools:
            self._pools[key] = ThreadPoolExecutor(TRANSFER_THREADS if _is_transfer.get() else None, "project")
            if len(self._pools) > MAX_POOLS:
                # The least recently used pool finishes its queue, and then its threads exit.
                self._pools.popitem(last=False)[1].shutdown(wait=False)
        self._pools.move_to_end(key)
        return self._pools[key].submit(function, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in list(self._pools.values()):
            pool.shutdown(wait, cancel_futures=cancel_futures)
        super().shutdown(wait, cancel_futures=cancel_futures)


def run_transfer[*Args, T](function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
    """Run a blocking part of an upload or download, in a pool separate from the one that the project's runs use."""
    context = copy_context()
    context.run(_is_transfer.set, True)
    job = partial(function, *args)
    if meter := current_meter.get():
        job = partial(meter.measure_call, job)
    return context.run(lambda: asyncio.get_running_loop().run_in_executor(None, job))


async def read_chunks(file: BinaryIO, size_bytes: int) -> AsyncIterator[bytes]:
    """Yield the first `size_bytes` of `file`, which may be growing, and close it."""
    with file:
        while size_bytes and (chunk := await run_transfer(file.read, min(size_bytes, CHUNK_BYTES))):
            size_bytes -= len(chunk)
            yield chunk

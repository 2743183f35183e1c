"""Delays the requests of a project whose rejected requests use CPU time that other projects need."""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from functools import partial
from typing import Any

# Each second of CPU time that a project's rejections use puts it this many seconds in debt.
DEBT_PER_CPU_SECOND = 20
# A debt up to this delays nothing, so that occasional rejections are free.
FREE_DEBT_SECONDS = 0.25
MAX_DELAY_SECONDS = 5
# How long a rejection keeps its project metered, and how long a request keeps the server counted as shared.
WINDOW_SECONDS = 10

current_meter: ContextVar[CpuMeter | None] = ContextVar("current_meter", default=None)


class CpuMeter:
    """The CPU time of one request, without that of the requests which run while it waits."""

    seconds = 0.0

    def measure_call[T](self, function: Callable[[], T]) -> T:
        started_at = time.thread_time()
        try:
            return function()
        finally:
            self.seconds += time.thread_time() - started_at

    @types.coroutine
    def measure_coroutine(self, coroutine: Coroutine[Any, Any, None]) -> Generator[Any]:
        resume = partial(coroutine.send, None)
        while True:
            try:
                future = self.measure_call(resume)
            except StopIteration:
                return
            try:
                resume = partial(coroutine.send, (yield future))
            except BaseException as error:
                resume = partial(coroutine.throw, error)


class RejectionThrottle:
    """Delays each project's requests in proportion to the CPU time of its rejected requests.

    Only a project with a recent rejection is metered, and only while another project uses the server too.
    """

    def __init__(self) -> None:
        # By project: when its debt is repaid, in `time.monotonic` seconds.
        self._debt_ends: dict[str, float] = {}
        self._last_project: str | None = None
        self._shared_until = 0.0

    def record_request(self, project: str, now: float) -> bool:
        """Return True if the request must go through `run_metered`."""
        if project != self._last_project:
            self._shared_until = now + WINDOW_SECONDS if self._last_project is not None else 0.0
            self._last_project = project
        return project in self._debt_ends and now < min(self._shared_until, self._debt_ends[project] + WINDOW_SECONDS)

    def charge_rejection(self, project: str, cpu_seconds: float, now: float) -> None:
        debt_end = max(now, self._debt_ends.get(project, now)) + cpu_seconds * DEBT_PER_CPU_SECOND
        self._debt_ends[project] = min(debt_end, now + FREE_DEBT_SECONDS + MAX_DELAY_SECONDS)

    def get_delay_seconds(self, project: str, now: float) -> float:
        return max(0.0, self._debt_ends.get(project, now) - now - FREE_DEBT_SECONDS)

    async def run_metered(self, project: str, handle_request: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Sleep for the project's delay, and handle the request. If that raises, add its CPU time to the debt."""
        if delay_seconds := self.get_delay_seconds(project, time.monotonic()):
            await asyncio.sleep(delay_seconds)
        meter = CpuMeter()
        try:
            with current_meter.set(meter):
                await meter.measure_coroutine(handle_request())
        except Exception:
            self.charge_rejection(project, meter.seconds, time.monotonic())
            raise

"""The delay that follows a project's rejected requests."""

import asyncio
import time

import pytest

from workshed.limits.threads import run_transfer
from workshed.limits.throttling import MAX_DELAY_SECONDS, WINDOW_SECONDS, CpuMeter, RejectionThrottle
from workshed.wire.errors import ApiError


def use_cpu(seconds):
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        pass


def test_project_is_metered_only_after_rejection_on_shared_server():
    throttle = RejectionThrottle()
    throttle.charge_rejection("a", 0, now=100)
    assert not throttle.record_request("a", now=100)
    assert not throttle.record_request("b", now=100)
    assert throttle.record_request("a", now=100)
    assert not throttle.record_request("", now=100) and throttle.record_request("a", now=100)
    assert not throttle.record_request("b", now=101 + WINDOW_SECONDS)
    assert not throttle.record_request("a", now=101 + WINDOW_SECONDS)


def test_delay_is_proportional_to_cpu_time_within_bounds():
    throttle = RejectionThrottle()
    throttle.charge_rejection("a", 0.01, now=100)
    assert throttle.get_delay_seconds("a", now=100) == 0
    throttle.charge_rejection("a", 0.05, now=100)
    assert throttle.get_delay_seconds("a", now=100) == pytest.approx(0.95)
    assert throttle.get_delay_seconds("b", now=100) == 0
    throttle.charge_rejection("a", 60, now=100)
    assert throttle.get_delay_seconds("a", now=100) == MAX_DELAY_SECONDS


@pytest.mark.parametrize("is_rejected", [True, False])
async def test_thread_cpu_time_is_charged_only_on_rejection(is_rejected):
    async def handle_request():
        await run_transfer(use_cpu, 0.02)
        if is_rejected:
            raise ApiError("Too large.", status=413)

    throttle, started_at = RejectionThrottle(), time.monotonic()
    await asyncio.gather(throttle.run_metered("a", handle_request), return_exceptions=True)
    assert (throttle.get_delay_seconds("a", started_at) > 0) == is_rejected


async def test_metered_coroutine_is_cancellable_and_excludes_other_tasks():
    async def measure_sleep():
        await meter.measure_coroutine(asyncio.sleep(60))

    meter = CpuMeter()
    task = asyncio.create_task(measure_sleep())
    await asyncio.sleep(0)
    use_cpu(0.02)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert 0 < meter.seconds < 0.02

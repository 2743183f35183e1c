"""The budgets of memory and threads, and counting the values of a JSON body."""

import asyncio
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workshed.api.requests import ValueCounter
from workshed.limits.memory import MIB, MemoryBudget, Reservation
from workshed.limits.threads import ProjectExecutor, run_transfer
from workshed.store.readers import current_project
from workshed.wire.errors import ApiError


def reserve_memory(budget, project, size_mib):
    reservation = Reservation(budget, project)
    reservation.add_buffer(size_mib * MIB)
    return reservation


def test_exhausted_share_leaves_memory_for_other_project():
    budget = MemoryBudget(60 * MIB)
    reservations = [reserve_memory(budget, "busy", 10) for _ in range(4)]
    with pytest.raises(ApiError, match=r"'busy' need 50.0 MiB.*request_memory_mib \(60\) is 30.0 MiB"):
        reserve_memory(budget, "busy", 10)
    other_reservations = [reserve_memory(budget, "other", 10) for _ in range(3)]
    for reservation in (*other_reservations, reservations[0]):
        reservation.release()
    reserve_memory(budget, "busy", 10)


def test_largest_request_may_exceed_share_without_blocking_small_ones():
    budget = MemoryBudget(60 * MIB)
    reserve_memory(budget, "a", 100)
    reserve_memory(budget, "a", 1)
    with pytest.raises(ApiError):
        reserve_memory(budget, "a", 100)
    reserve_memory(budget, "b", 100)
    with pytest.raises(ApiError):
        reserve_memory(budget, "c", 100)
    reserve_memory(budget, "c", 1)


@pytest.mark.parametrize("run_in_thread", [asyncio.to_thread, run_transfer])
async def test_blocked_threads_of_one_project_delay_no_other_work(run_in_thread):
    asyncio.get_running_loop().set_default_executor(ProjectExecutor())
    unblocked = threading.Event()
    current_project.set("busy")
    blocked_jobs = [asyncio.ensure_future(run_in_thread(unblocked.wait)) for _ in range(100)]
    try:
        await asyncio.sleep(0)
        # The empty name stands for the server's own work. A project's transfers leave its other threads free too.
        for project in ("other", "", *(["busy"] if run_in_thread is run_transfer else [])):
            current_project.set(project)
            assert await asyncio.wait_for(asyncio.to_thread(len, "abc"), 20) == 3
    finally:
        unblocked.set()
        await asyncio.gather(*blocked_jobs)


def count_values(value):
    if not isinstance(value, dict | list):
        return 1
    return 1 + (sum(map(count_values, value.values() if isinstance(value, dict) else value)) or 1)


TEXTS = st.text('\\"{[,a', max_size=6)
JSON_VALUES = st.recursive(
    st.integers() | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8
)


@settings(max_examples=50)
@given(JSON_VALUES, st.integers(1, 9))
def test_value_count_ignores_strings_for_any_chunk_size(value, chunk_size):
    text, counter = json.dumps(value).encode(), ValueCounter()
    for start in range(0, len(text), chunk_size):
        counter.feed(text[start : start + chunk_size])
    assert counter.value_count == count_values(value)

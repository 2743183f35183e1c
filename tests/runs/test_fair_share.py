"""How projects share the background slots."""

import asyncio
from collections import Counter

from workshed.runs.limits import BackgroundSlots, FairPool


def fill_pool(pool, project):
    while pool.can_take(project):
        pool.add_units(project, 1)
    return pool.held_counts[project]


def test_first_project_leaves_units_for_later_projects():
    pool = FairPool(64)
    assert [fill_pool(pool, project) for project in "abcde"] == [58, 3, 2, 1, 0]
    assert fill_pool(FairPool(1064), "a") > 1000
    assert fill_pool(FairPool(1), "a") == 1


def test_released_slots_balance_shares_and_cancelled_waiters_leak_none():
    async def count_granted_slots():
        slots = BackgroundSlots(4)
        tasks = [(project, asyncio.create_task(slots.acquire(project))) for project in "aaaaaabbbb"]
        await asyncio.sleep(0)
        tasks[6][1].cancel()
        slots.release("a")
        # It has been granted the slot, and has not resumed yet.
        tasks[7][1].cancel()
        slots.release("a")
        for _ in range(3):
            await asyncio.sleep(0)
        return Counter(project for project, task in tasks if task.done() and not task.cancelled())

    assert asyncio.run(count_granted_slots()) == {"a": 4, "b": 2}

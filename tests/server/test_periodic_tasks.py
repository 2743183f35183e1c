import asyncio

from workshed.server.periodic_tasks import run_periodically


async def test_periodic_task_repeats_while_others_hang_or_fail():
    calls = asyncio.Queue()

    async def raise_error():
        raise OSError("failed")

    with run_periodically(
        [asyncio.Event().wait, raise_error, lambda: calls.put(None)], 0, startup_tasks=[asyncio.Event().wait]
    ):
        async with asyncio.timeout(10):
            for _ in range(3):
                await calls.get()

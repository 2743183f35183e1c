"""The queue between a foreground run and its reader."""

import asyncio

from workshed.runs.event_queue import MAX_QUEUED_BYTES, EventQueue
from workshed.wire.builder import Event


def build_delta(sequence_number, size_bytes=2):
    return Event("response.output_text.delta", sequence_number, bytes(size_bytes))


async def read_batches(queue):
    return [[event.sequence_number for event in batch] async for batch in queue]


async def test_producer_cancelled_under_backpressure_loses_no_event():
    queue = EventQueue()
    queue.put(build_delta(0))
    await queue.wait_for_capacity()
    queue.put(build_delta(1, MAX_QUEUED_BYTES))
    producer = asyncio.create_task(queue.wait_for_capacity())
    await asyncio.sleep(0)
    queue.put(build_delta(2))
    assert producer.cancel()
    queue.close()
    assert (await read_batches(queue), queue.queued_bytes) == ([[0, 1, 2]], 0)


async def test_events_are_held_until_the_barrier_and_reading_unblocks_the_producer():
    queue, commit = EventQueue(), asyncio.Future()
    queue.hold_until(commit)
    queue.put(build_delta(0, MAX_QUEUED_BYTES + 1))
    reader, producer = asyncio.create_task(read_batches(queue)), asyncio.create_task(queue.wait_for_capacity())
    assert not (await asyncio.wait([producer], timeout=0.01))[0]
    commit.set_result(None)
    await producer
    queue.put(build_delta(1))
    queue.close()
    assert await reader == [[0], [1]]

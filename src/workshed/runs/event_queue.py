"""The queue between a producer of events, such as a foreground run, and its one reader."""

import asyncio
from collections.abc import AsyncIterator

from workshed.wire.builder import Event

MAX_QUEUED_BYTES = 2**20


class EventQueue:
    """Iterating yields batches: events that are put while the reader is busy reach it together, for one write."""

    def __init__(self) -> None:
        self.queued_bytes = 0
        self._events: list[Event] = []
        self._barrier: asyncio.Future[None] | None = None
        self._has_update = asyncio.Event()
        self._is_drained = asyncio.Event()
        self._is_closed = False

    def put(self, event: Event) -> None:
        self._events.append(event)
        self.queued_bytes += len(event.json)
        self._has_update.set()

    def hold_until(self, future: asyncio.Future[None]) -> None:
        """Yield no event until `future` is done, whether or not it succeeds."""
        self._barrier = future

    def close(self) -> None:
        """End the iteration after the queued events."""
        self._is_closed = True
        self._has_update.set()

    async def wait_for_capacity(self) -> None:
        """Wait while more than `MAX_QUEUED_BYTES` are queued, so that a slow reader costs time and not memory."""
        while self.queued_bytes > MAX_QUEUED_BYTES:
            self._is_drained.clear()
            await self._is_drained.wait()

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        while self._events or not self._is_closed:
            if self._barrier and not self._barrier.done():
                await asyncio.wait([self._barrier])
            elif self._events:
                batch, self._events, self.queued_bytes = self._events, [], 0
                self._is_drained.set()
                yield batch
            else:
                self._has_update.clear()
                await self._has_update.wait()

"""Background runs, which belong to no connection and survive a restart. Clients read only their stored events."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from itertools import groupby

from workshed.agent.run import Run
from workshed.context.erasure import ErasureService
from workshed.context.history import HistoryLoader
from workshed.runs.limits import BackgroundSlots
from workshed.runs.recovery import apply_stored_events
from workshed.runs.task import Outcome, RunTask, finish_response
from workshed.store.background import BackgroundStore
from workshed.wire.builder import HEARTBEAT_MARKER, Event, EventBuilder, copy_as_unstarted
from workshed.wire.errors import ApiError
from workshed.wire.response import Response

logger = logging.getLogger(__name__)


class BackgroundRunTask(RunTask):
    """A run that waits for the earlier turns of its conversation and for a slot, and saves each event and each step.

    At shutdown, or when the database cannot be written, it is suspended: its response stays unfinished in the
    database, and `RunManager.recover_runs` resumes it.
    """

    def __init__(
        self,
        run: Run,
        resources: AsyncExitStack,
        erasure: ErasureService,
        history: HistoryLoader,
        store: BackgroundStore,
        slots: BackgroundSlots,
        wait_for_turn: Callable[[Run], Awaitable[Run]] | None,
    ) -> None:
        assert run.journal.event_log
        self._event_log = run.journal.event_log
        self._store = store
        self._slots = slots
        self._wait_for_turn = wait_for_turn
        self._has_slot = False
        self._is_shutting_down = False
        self._reader_count = 0
        super().__init__(run, resources, erasure, history)
        self.future.add_done_callback(lambda _: self._event_log.notify_readers())

    def stream_events(self) -> AsyncIterable[list[Event]]:
        return expand_heartbeats(self.follow_stored_events(0), self.run.response, self._store)

    async def wait_for_response(self) -> Response:
        """Return the queued response at once."""
        return self.run.response

    async def follow_stored_events(self, sequence_number: int) -> AsyncIterator[list[Event]]:
        """Yield the events from `sequence_number` on as they are saved, until this task ends.

        A reader that lags reads from the database, so it neither slows the run nor costs memory.
        """
        self._reader_count += 1
        try:
            while True:
                if sequence_number < self.run.builder.sequence_number - len(self._event_log.unsaved_events):
                    if not (batch := await self._read_saved_events(sequence_number)):
                        return
                    sequence_number = batch[-1].sequence_number + 1
                    yield batch
                elif self.future.done():
                    return
                else:
                    await self._event_log.wait_for_save()
        finally:
            self._reader_count -= 1

    def begin_shutdown(self) -> None:
        """Suspend the run after its current step, or at once if it is still queued."""
        self._is_shutting_down = True
        if not self._has_slot:
            self.abort()

    def abort(self) -> None:
        self._interrupt(self._build_suspended_outcome())

    async def checkpoint(self) -> None:
        """Make the previous step durable before the next begins."""
        await self.run.journal.save()
        if self._is_shutting_down:
            self._stop_outcome = self._build_suspended_outcome()
            raise asyncio.CancelledError

    async def wait_for_reader(self) -> None:
        """Do nothing: no reader slows a background run."""

    async def _run_to_outcome(self) -> Outcome:
        saver = asyncio.create_task(self._save_events())
        try:
            return await super()._run_to_outcome()
        finally:
            saver.cancel()

    async def _start(self) -> None:
        self._schedule_heartbeat()
        if not self._stop_outcome:
            if self._wait_for_turn:
                self.run = await self._wait_for_turn(self.run)
            await self._slots.acquire(self.run.project)
            self._has_slot = True
            self.run.builder.set_in_progress()

    async def _finish(self, outcome: Outcome) -> None:
        try:
            if outcome.is_final:
                await finish_response(self.run.journal, outcome, self._release_resources, self._clean_up)
            else:
                await self._suspend()
        except Exception as error:
            message = "Response %s could not be saved, and will be recovered from its last save: %s"
            logger.error(message, self.run.response.id, error)

    async def _suspend(self) -> None:
        try:
            await self._release_resources()
            await self.run.journal.save()
        finally:
            await self._clean_up()

    async def _clean_up(self) -> None:
        if self._has_slot:
            self._slots.release(self.run.project)
        await super()._clean_up()

    def _build_suspended_outcome(self) -> Outcome:
        return Outcome(self.run.response.status)

    def _build_error_outcome(self, error: Exception) -> Outcome:
        """Suspend the run if `error` is a full disk or a database outage. Any other error fails it."""
        if error is self.run.journal.last_write_error and isinstance(error, ApiError) and error.status >= 500:
            return self._build_suspended_outcome()
        return super()._build_error_outcome(error)

    def _emit_heartbeat(self) -> None:
        if self._reader_count:
            self.run.builder.emit_heartbeat_marker()

    async def _save_events(self) -> None:
        """Save events as they are emitted. A failure is ignored, since the loop's next save repeats the write."""
        while True:
            await self._event_log.wait_for_append()
            if self._event_log.unsaved_events:
                with suppress(Exception):
                    await self.run.journal.save()

    async def _read_saved_events(self, sequence_number: int) -> list[Event]:
        cached_events = self._event_log.last_saved_events
        if cached_events and (first_number := cached_events[0].sequence_number) <= sequence_number:
            return cached_events[sequence_number - first_number :]
        return await self._store.list_events(self.run.response.id, sequence_number)


async def expand_heartbeats(
    batches: AsyncIterable[list[Event]], response: Response, store: BackgroundStore
) -> AsyncIterator[list[Event]]:
    """Replace each heartbeat marker in `batches` with the response as the events before it describe it.

    A heartbeat contains the whole response, so only its sequence number is stored. Every reader gets the same event.
    """
    builder = EventBuilder(copy_as_unstarted(response))
    async for batch in batches:
        for is_marker, events in groupby(batch, lambda event: event.type == HEARTBEAT_MARKER):
            if not is_marker:
                yield list(events)
                continue
            for marker in events:
                if not await apply_stored_events(builder, store, end_sequence_number=marker.sequence_number):
                    # The response was deleted.
                    return
                yield [builder.build_heartbeat()]

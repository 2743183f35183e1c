"""Executes a run in an asyncio task, and finishes its response."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import AsyncExitStack
from typing import NamedTuple

from workshed.agent.journal import Journal
from workshed.agent.loop import run_loop
from workshed.agent.run import LoopDriver, Run
from workshed.containers.container import ContainerLease
from workshed.context.context import Context
from workshed.context.erasure import ErasureService
from workshed.context.history import HistoryLoader
from workshed.runs.event_queue import EventQueue
from workshed.store.readers import current_project
from workshed.telemetry import logs, metrics
from workshed.telemetry.spans import Span
from workshed.wire.builder import Event, get_response_error_code
from workshed.wire.errors import ApiError, build_internal_error
from workshed.wire.items import Compaction
from workshed.wire.response import IncompleteReason, Response, ResponseWarning, Status

# Codex times out on an idle stream, and ignores SSE comments.
HEARTBEAT_SECONDS = 2.0
# A heartbeat contains the whole response, so the interval grows with the number of items.
HEARTBEAT_SECONDS_PER_ITEM = 0.02
MAX_HEARTBEAT_SECONDS = 60
REFUSAL_CODES = ("context_length_exceeded", "insufficient_quota")

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """How a run ended. The status of a suspended background run is still `queued` or `in_progress`."""

    status: Status
    reason: IncompleteReason | None = None
    error: ApiError | None = None
    # If True, the client gets the error and no id, so nothing is stored.
    is_refused: bool = False

    @property
    def is_final(self) -> bool:
        return self.status not in ("queued", "in_progress")


async def finish_response(
    journal: Journal,
    outcome: Outcome,
    release_resources: Callable[[], Awaitable[None]] | None = None,
    clean_up: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """End a response, whether it is foreground, background, cancelled or recovered.

    The order is: release the resources, commit the final status, deliver the terminal event. A client that sees the
    final status can therefore reuse the container and the project's capacity at once.

    If the commit fails, this raises. A background response then stays unfinished in the database, to be recovered.
    A foreground response fails, and the exception is its `ApiError`.
    """
    builder, is_background = journal.builder, journal.builder.response.background
    try:
        builder.set_final_status(outcome.status, outcome.reason, outcome.error)
        if release_resources:
            await release_resources()
        if is_background:
            # Readers get only stored events, so this one is delivered by the same commit as the status.
            builder.emit_terminal_event(outcome.error)
        await (journal.discard_response() if outcome.is_refused else journal.save_outcome())
    except Exception as error:
        if is_background:
            raise
        api_error = convert_to_api_error(error, journal)
        outcome = Outcome("failed", error=api_error)
        builder.set_final_status("failed", error=api_error)
        raise api_error from None
    finally:
        if clean_up:
            await clean_up()
        if not is_background:
            builder.emit_terminal_event(outcome.error)


def convert_to_api_error(error: Exception, journal: Journal) -> ApiError:
    """Return the error that the client gets for a failed run. An unexpected exception is logged and not disclosed."""
    if not isinstance(error, ApiError):
        logger.error("Response %s failed", journal.builder.response.id, exc_info=error)
        error = build_internal_error()
    if journal.has_started_calls:
        error.headers["x-should-retry"] = "false"
    return error


def build_server_stopped_error() -> ApiError:
    return ApiError("The server stopped before the response was finished.", status=503)


def _record_end_snapshot(run: Run, lease: ContainerLease) -> None:
    """Add the snapshot that the released `lease` took to the save of the outcome, or else add a warning."""
    if lease.container.is_removed:
        return
    if lease.write_tracker.has_concurrent_writer() and lease.end_snapshot != lease.start_snapshot:
        message = (
            f"Another run or an upload used container '{lease.container.id}' during this response, so the response's "
            "list of changes may include its changes."
        )
        run.response.warnings = [*(run.response.warnings or ()), ResponseWarning("container_shared", message)]
    if lease.end_snapshot is not None:
        run.journal.record_end_snapshot(lease.container, lease.end_snapshot)
        return
    message = (
        f"The files of container '{lease.container.id}' could not be stored in a snapshot, as happens at a storage "
        "limit. The next turn has them, but no branch or template can start from this response."
    )
    run.response.warnings = [*(run.response.warnings or ()), ResponseWarning("snapshot_not_saved", message)]


class RunTask(LoopDriver):
    """Executes the loop of `run` and then calls `finish_response`. It owns `resources`, and always closes them."""

    def __init__(self, run: Run, resources: AsyncExitStack, erasure: ErasureService, history: HistoryLoader) -> None:
        self.run = run
        self._resources = resources
        self._erasure = erasure
        self._history = history
        # Set by `stop`.
        self._stop_outcome: Outcome | None = None
        # True only while the loop runs. Cancelling the task at another time would interrupt its clean-up.
        self._is_cancellable = False
        self._heartbeat_timer: asyncio.TimerHandle | None = None
        self.future = asyncio.create_task(self._execute())

    @abstractmethod
    def stream_events(self) -> AsyncIterable[list[Event]]:
        """Return the events for the client of a request with `stream=True`."""

    @abstractmethod
    async def wait_for_response(self) -> Response:
        """Return the reply to a request with `stream=False`, or raise its error."""

    def stop(self, error: ApiError | None = None) -> None:
        """Interrupt the model call and the tool calls. The response is cancelled or, given an `error`, fails."""
        self._interrupt(Outcome("failed" if error else "cancelled", error=error))

    def handle_disconnect(self) -> None:
        """Called when the client that created the response has disconnected."""

    def begin_shutdown(self) -> None:
        """Called when the server starts to drain."""

    @abstractmethod
    def abort(self) -> None:
        """Called when the server must stop now."""

    @abstractmethod
    async def _start(self) -> None:
        """Prepare for the first step. `stop` can interrupt this."""

    @abstractmethod
    async def _finish(self, outcome: Outcome) -> None:
        """Call `finish_response`, and handle a failure of its commit."""

    @abstractmethod
    def _emit_heartbeat(self) -> None: ...

    def _interrupt(self, outcome: Outcome) -> None:
        if not self._stop_outcome and self.run.response.is_running:
            self._stop_outcome = outcome
            if self._is_cancellable:
                self.future.cancel()

    async def _execute(self) -> None:
        current_project.set(self.run.project)
        attributes = {"gen_ai.response.id": self.run.response.id, "workshed.project": self.run.project}
        try:
            with Span("response", **attributes) as span:
                outcome = await self._run_to_outcome()
                self._report_outcome(outcome, span)
            await self._finish(outcome)
        except BaseException:
            await self._resources.aclose()
            raise

    async def _run_to_outcome(self) -> Outcome:
        self._is_cancellable = True
        try:
            await self._start()
            if self._stop_outcome:
                return self._stop_outcome
            reason = await run_loop(self.run, self)
            return Outcome("incomplete" if reason else "completed", reason)
        except asyncio.CancelledError:
            self.future.uncancel()
            return self._stop_outcome or Outcome("cancelled")
        except Exception as error:
            return self._build_error_outcome(error)
        finally:
            self._is_cancellable = False
            if self._heartbeat_timer:
                self._heartbeat_timer.cancel()

    def _build_error_outcome(self, error: Exception) -> Outcome:
        return Outcome("failed", error=convert_to_api_error(error, self.run.journal))

    def _report_outcome(self, outcome: Outcome, span: Span) -> None:
        response = self.run.response
        span.attributes["workshed.status"] = outcome.status
        # Only the code is reported, because a backend's message may quote the prompt.
        if error_code := outcome.error and get_response_error_code(outcome.error):
            span.attributes["error.type"] = error_code
        if outcome.is_final:
            metrics.responses.labels(outcome.status).inc()
        if response.background or outcome.status != "completed":
            logs.log_event("response", id=response.id, status=outcome.status, code=error_code)

    async def _release_resources(self) -> None:
        """Close the tool sessions, the container lease and the capacity, and prepare the save of the outcome."""
        run = self.run
        try:
            await self._resources.aclose()
        except Exception:
            logger.exception("The resources of response %s could not be released", run.response.id)
        if run.lease and run.lease.is_accepted and not run.response.is_running:
            _record_end_snapshot(run, run.lease)
        await self._erasure.erase_before_outcome(run.project, run.response, run.context.origin)

    async def _clean_up(self) -> None:
        """Remove the text that the run must not leave behind, and cache its context for the next turn."""
        run = self.run
        try:
            await self._erasure.erase_after_outcome(run.project, run.response, run.context.origin, run.container)
            if run.response.status == "completed" and run.journal.has_saved_outcome:
                run.sync_context()
                size_bytes = run.history_version.size_bytes + run.journal.saved_bytes
                self._history.cache_context(run.response, run.context, run.history_version, size_bytes)
        except Exception:
            logger.exception("The clean-up after response %s failed", run.response.id)

    def _schedule_heartbeat(self, previous_sequence_number: int = -1) -> None:
        """Emit a heartbeat if no event was emitted since `previous_sequence_number`, and schedule the next check."""
        builder = self.run.builder
        if builder.sequence_number == previous_sequence_number:
            self._emit_heartbeat()
        seconds = min(max(HEARTBEAT_SECONDS, HEARTBEAT_SECONDS_PER_ITEM * len(builder.log)), MAX_HEARTBEAT_SECONDS)
        loop = asyncio.get_running_loop()
        self._heartbeat_timer = loop.call_later(seconds, self._schedule_heartbeat, builder.sequence_number)


class ForegroundRunTask(RunTask):
    """A run whose client waits for it. If the request has `stream=True`, its builder puts its events in `queue`."""

    def __init__(
        self, run: Run, resources: AsyncExitStack, erasure: ErasureService, history: HistoryLoader, queue: EventQueue
    ) -> None:
        self._queue = queue
        self._error: ApiError | None = None
        super().__init__(run, resources, erasure, history)

    def stream_events(self) -> AsyncIterable[list[Event]]:
        return self._queue

    async def wait_for_response(self) -> Response:
        await asyncio.shield(self.future)
        if self._error:
            raise self._error
        return self.run.response

    def get_unstored_context(self) -> Context | None:
        """Return the context after a successful response with `store=False`, from which a next turn can continue."""
        if self.run.request.store or self.run.response.status not in ("completed", "incomplete"):
            return None
        self.run.sync_context()
        return self.run.context

    def handle_disconnect(self) -> None:
        """Cancel the run, unless its client can get the result by repeating its `Idempotency-Key`."""
        request, attempt = self.run.request, self.run.config.attempt
        if not (attempt and attempt.key) or request.stream or not request.store:
            self.stop()

    def abort(self) -> None:
        self.stop(build_server_stopped_error())

    async def checkpoint(self) -> None:
        """Do nothing: a foreground run is never resumed."""

    def wait_for_reader(self) -> Awaitable[None]:
        return self._queue.wait_for_capacity()

    async def _execute(self) -> None:
        try:
            await super()._execute()
        finally:
            self._queue.close()

    async def _start(self) -> None:
        if self.run.request.stream:
            # The first event has the response's id, so it waits for the first commit. The model call does not.
            if commit := await self.run.journal.start_save():
                self._queue.hold_until(commit)
            self.run.builder.emit_start_events()
            self._schedule_heartbeat()

    async def _finish(self, outcome: Outcome) -> None:
        if outcome.is_refused and self.run.lease:
            self.run.lease.reject()
        try:
            await finish_response(self.run.journal, outcome, self._release_resources, self._clean_up)
            self._error = outcome.error
        except ApiError as error:
            self._error = error

    def _build_error_outcome(self, error: Exception) -> Outcome:
        """Refuse a request that is too long or over a quota, if it has had no effect and its client has no id."""
        run, api_error = self.run, convert_to_api_error(error, self.run.journal)
        # A compaction writes a history file to the container, and only deleting its response removes that.
        has_history_file = run.container and any(isinstance(item, Compaction) for item in run.builder.log)
        has_effects = run.request.stream or run.journal.has_started_calls or has_history_file
        return Outcome("failed", None, api_error, api_error.code in REFUSAL_CODES and not has_effects)

    def _emit_heartbeat(self) -> None:
        if not self._queue.queued_bytes:
            self.run.builder.emit_heartbeat()

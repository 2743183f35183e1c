"""Recognises a repeated request by its `Idempotency-Key` or, since the SDKs retry without one, by its body."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sqlalchemy.exc import IntegrityError

from workshed.agent.journal import Attempt
from workshed.agent.run import RunConfig
from workshed.runs.manager import RunManager
from workshed.runs.task import RunTask
from workshed.store.replicas import POLL_SECONDS
from workshed.store.stores import Stores
from workshed.wire.errors import ApiError
from workshed.wire.ids import generate_id
from workshed.wire.response import Response

# How long a retry without a key matches an earlier attempt with the same body.
RETRY_WINDOW_SECONDS = 3600


class IdempotencyService:
    """Starts a run unless the request repeats one that has a result, or that may have had side effects."""

    def __init__(self, stores: Stores, run_manager: RunManager) -> None:
        self._stores = stores
        self._run_manager = run_manager
        # Every first attempt since this response id has been recorded. An older response never answers a retry.
        self._recorded_since_id = generate_id("resp_")
        # For each key or fingerprint whose run is being started, an event that is set when that has ended.
        self._claims: dict[str, asyncio.Event] = {}
        # By fingerprint, the task of the latest deferred attempt, whose row may not be saved yet.
        self._deferred_tasks: dict[str, RunTask] = {}

    def build_attempt(
        self, project: str, body: bytes, key: str | None = None, is_retry: bool = False, is_background: bool = False
    ) -> Attempt:
        """Hash a request. Its row can be deferred only on SQLite, where every retry reaches this process."""
        compute_digest, scope = self._stores.sealer.compute_digest, project.encode() + b"\0"
        key_digest = compute_digest(scope + key.encode()) if key else None
        is_deferred = not (key or is_background or self._stores.database.is_shared)
        return Attempt(compute_digest(scope + body), key_digest, is_retry, is_deferred)

    async def start_run_once(self, config: RunConfig, attempt: Attempt) -> RunTask | Response:
        """Return the result of an earlier attempt, or else start a run. Raises a 409 if neither is safe."""
        async with self._claim_attempt(attempt):
            try:
                return await self._find_result(config.project, attempt) or await self._start_run(config, attempt)
            except IntegrityError:
                # Another replica recorded the key first.
                return await self._find_result(config.project, attempt) or await self._start_run(config, attempt)

    async def record_first_attempt(self, attempt: Attempt) -> None:
        """Prevent the retries of `attempt` from matching older requests that had the same body."""
        attempt_id = generate_id("resp_")
        self._supersede_deferred_attempt(attempt.fingerprint)
        try:
            await self._stores.idempotency.delete_older_attempts(attempt.fingerprint, attempt_id)
        except BaseException:
            self._recorded_since_id = max(self._recorded_since_id, attempt_id)
            raise

    @asynccontextmanager
    async def _claim_attempt(self, attempt: Attempt) -> AsyncIterator[None]:
        """Make a repeat wait until the attempt before it is recorded. First attempts without a key never wait."""
        digest = attempt.key or attempt.fingerprint
        while (attempt.key or attempt.is_retry) and (previous_claim := self._claims.get(digest)):
            await previous_claim.wait()
        claim = self._claims[digest] = asyncio.Event()
        try:
            yield
        finally:
            claim.set()
            if self._claims.get(digest) is claim:
                del self._claims[digest]

    async def _start_run(self, config: RunConfig, attempt: Attempt) -> RunTask:
        """Start a run, whose journal records `attempt`. Without a key, it supersedes older attempts with its body."""
        if attempt.key:
            return await self._run_manager.start_run(config)
        if self._stores.database.is_shared:
            # A retry may reach another replica while this run is being created.
            if not attempt.is_retry:
                await self.record_first_attempt(attempt)
            return await self._run_manager.start_run(config)
        try:
            task = await self._run_manager.start_run(config)
        except BaseException:
            if not attempt.is_retry:
                with suppress(ApiError):
                    await self.record_first_attempt(attempt)
            raise
        self._supersede_deferred_attempt(attempt.fingerprint)
        if attempt.is_deferred:
            self._deferred_tasks[attempt.fingerprint] = task
            task.future.add_done_callback(lambda _: self._end_deferred_attempt(attempt.fingerprint, task))
        return task

    def _supersede_deferred_attempt(self, fingerprint: str) -> None:
        if task := self._deferred_tasks.pop(fingerprint, None):
            task.run.journal.discard_unsaved_attempt()

    def _end_deferred_attempt(self, fingerprint: str, task: RunTask) -> None:
        if self._deferred_tasks.get(fingerprint) is task:
            del self._deferred_tasks[fingerprint]
        if task.run.journal.has_unsaved_attempt:
            # No save succeeded, so the rows of older attempts remain.
            self._recorded_since_id = max(self._recorded_since_id, task.run.response.id)

    async def _find_result(self, project: str, attempt: Attempt) -> Response | None:
        """Return the response that answers a repeat, or None if `attempt` may run."""
        if attempt.key:
            return await self._find_by_key(project, attempt.key, attempt.fingerprint)
        return await self._find_by_body(project, attempt.fingerprint) if attempt.is_retry else None

    async def _find_by_key(self, project: str, key: str, fingerprint: str) -> Response | None:
        store = self._stores.idempotency
        while record := await store.get(key):
            if record.fingerprint != fingerprint:
                message = "This Idempotency-Key was used for a different request."
                raise _build_conflict_error(message, "idempotency_key_reused")
            response = await self._wait_for_outcome(project, record.response_id)
            if response and _is_replayable(response):
                return response
            if await store.get(key) != record:
                # While it ran, it started a call or freed the key.
                continue
            if response is None or response.is_running or record.has_side_effects:
                raise _build_already_ran_error(record.response_id)
            await self._stores.database.write(store.build_delete(key, record.response_id))
        return None

    async def _find_by_body(self, project: str, fingerprint: str) -> Response | None:
        if task := self._deferred_tasks.get(fingerprint):
            await asyncio.shield(task.future)
            if not task.run.journal.has_started_calls:
                return None
            if _is_replayable(task.run.response):
                return task.run.response
            raise _build_already_ran_error(task.run.response.id)
        store = self._stores.idempotency
        record = await store.find_latest_attempt(fingerprint, int(time.time()) - RETRY_WINDOW_SECONDS)
        if record is None:
            return None
        response = await self._wait_for_outcome(project, record.response_id)
        # It may have started a call meanwhile. If its row has been deleted, that is unknown.
        if not record.has_side_effects and await store.get(record.digest) == record:
            return None
        # This may instead be a new request, whose first attempt found the server or its database down.
        if response and _is_replayable(response) and response.id > self._recorded_since_id:
            return response
        raise _build_already_ran_error(record.response_id)

    async def _wait_for_outcome(self, project: str, id: str) -> Response | None:
        """Return the response, if it can be read. A foreground one is awaited, here or on another replica."""
        task = self._run_manager.find_task(project, id)
        if task and not task.run.request.background:
            await asyncio.shield(task.future)
        stored = await self._stores.responses.get(project, id)
        while stored and stored.response.is_running and not stored.response.background and not task:
            await asyncio.sleep(POLL_SECONDS)
            stored = await self._stores.responses.get(project, id)
        return stored.response if stored else task.run.response if task else None


def _is_replayable(response: Response) -> bool:
    return response.background or response.status in ("completed", "incomplete")


def _build_already_ran_error(response_id: str) -> ApiError:
    return _build_conflict_error(
        f"This repeats a request that has already run, as response '{response_id}', and its result cannot be returned. "
        "Nothing was run again. If it timed out, raise the client's timeout, or stream, or use 'background'.",
        "commands_already_ran",
    )


def _build_conflict_error(message: str, code: str) -> ApiError:
    return ApiError(message, code=code, status=409, headers={"x-should-retry": "false"})

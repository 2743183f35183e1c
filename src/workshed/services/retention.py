"""Retention: a periodic sweep marks unused responses and uploads, and deletes them after a grace period."""

import logging
import math
import time
from collections.abc import Mapping
from itertools import batched

from workshed.context.history import ContextCache
from workshed.runs.task import RunTask
from workshed.settings import RetentionSettings
from workshed.store.database import Database
from workshed.store.marks import DAY_SECONDS, MAX_GRACE_SECONDS
from workshed.store.retention import BATCH_SIZE, MarkCounts, RetentionStore

# A sweep scans whole tables, so it runs only this often in each grace period: about every ten minutes by default.
SWEEPS_PER_GRACE_PERIOD = 1000

logger = logging.getLogger(__name__)


class RetentionService:
    """Applies `[retention]` to the database. The sweeps of `FileStore` and `ResponseFileCleaner` remove the files."""

    def __init__(
        self, settings: RetentionSettings, database: Database, cache: ContextCache, tasks: Mapping[str, RunTask]
    ) -> None:
        self._response_seconds = math.ceil(settings.responses_days * DAY_SECONDS)
        self._file_seconds = math.ceil(settings.files_days * DAY_SECONDS)
        grace_seconds = min(filter(None, (self._response_seconds, self._file_seconds, MAX_GRACE_SECONDS)))
        self._interval_seconds = grace_seconds / SWEEPS_PER_GRACE_PERIOD
        self._store = RetentionStore(database)
        self._cache = cache
        self._tasks = tasks
        self._swept_at = 0

    async def sweep(self) -> None:
        now = int(time.time())
        if abs(now - self._swept_at) < self._interval_seconds:
            return
        self._swept_at = now
        # Deleting comes first, since marking fails on a full disk.
        await self._delete_responses(now)
        if period_seconds := self._file_seconds:
            await self._store.expire_due_files(period_seconds, now)
            _log_marks("uploads", await self._store.mark_files(period_seconds, now), period_seconds)
        if period_seconds := self._response_seconds:
            await self._store.delete_orphaned_calls(now - period_seconds)
            _log_marks(
                "responses",
                await self._store.mark_responses(period_seconds, now, self._get_parent_ids()),
                period_seconds,
            )

    async def _delete_responses(self, now: int) -> None:
        due_ids = await self._store.list_due_responses(self._response_seconds, now, self._get_parent_ids())
        deleted_count = 0
        for batch in batched(due_ids, BATCH_SIZE, strict=False):
            ids = list(set(batch) - self._get_parent_ids())
            deleted_count += await self._store.delete_due_responses(ids, self._response_seconds, now)
            self._cache.evict(*ids)
        if deleted_count:
            logger.info("Retention deleted %d responses.", deleted_count)

    def _get_parent_ids(self) -> set[str]:
        """Return the ids of the responses that running responses continue, which must not expire."""
        return {id for task in self._tasks.values() if (id := task.run.journal.parent_id)}


def _log_marks(kind: str, counts: MarkCounts, period_seconds: int) -> None:
    if counts.newly_marked:
        grace_days = min(period_seconds, MAX_GRACE_SECONDS) / DAY_SECONDS
        message = "Retention marked %d %s (%d in all). They are deleted in %g days unless they are used."
        logger.info(message, counts.newly_marked, kind, counts.marked, grace_days)

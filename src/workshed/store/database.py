"""Database access: reads on a thread pool, and one writer thread that commits all queued writes in one transaction."""

import asyncio
import logging
import os
import queue
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from sqlalchemy import Connection, Engine, Executable, Row, UpdateBase, text
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, OperationalError

from workshed.store import driver, scrubbing, sqlite_file
from workshed.store.backup_lock import BackupLock
from workshed.store.readers import ReaderPool
from workshed.wire.errors import ApiError

# PostgreSQL's own timeout ends only a session that stalls between round trips, and not one that stalls within one.
_TERMINATE_STALLED = text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = current_setting('application_name') AND usename = current_user
        AND state = 'active' AND wait_event = 'ClientRead' AND state_change < now() - make_interval(secs => :seconds)
        AND pid IN (SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity WHERE datname = current_database())
""")

logger = logging.getLogger(__name__)


class Change(NamedTuple):
    """A statement, executed once for each of `rows`, or once without parameters if `rows` is None."""

    statement: UpdateBase
    rows: driver.Rows | None = None
    # The whole write fails unless each of `rows` matches. This fences out a replica that was presumed dead.
    is_guard: bool = False
    # Later changes of the write read this one's result, so it must not be merged with other writes.
    is_unbatched: bool = False


class FencedError(ApiError):
    """A guard of the write matched no row."""

    def __init__(self) -> None:
        super().__init__("The response or container was deleted, or another replica now owns it.", status=503)


type _Work = tuple[Change, ...] | Callable[[Connection], Any]


class _Job(NamedTuple):
    work: _Work
    future: asyncio.Future[Any]
    # The job runs by itself, outside any transaction.
    is_maintenance: bool = False


class Database:
    """The asynchronous interface to SQLite or PostgreSQL. `is_shared` is True if replicas may share it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.is_shared = engine.dialect.name != "sqlite"
        self.backup_lock = BackupLock()
        self._loop = asyncio.get_running_loop()
        self._readers = ReaderPool()
        self._purge_scheduler = sqlite_file.PurgeScheduler(self._purge)
        self._scrub_scheduler = None if self.is_shared else scrubbing.ScrubScheduler(self._scrub_batch)
        self._file_descriptor: int | None = None
        self._job_queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._run_writer, name="database-writer", daemon=True)
        self._writer.start()

    async def fetch_all(self, query: Executable, parameters: dict[str, Any] | None = None) -> Sequence[Row[Any]]:
        def read(retry_count: int = 1) -> Sequence[Row[Any]]:
            try:
                with self.engine.connect() as connection:
                    return connection.execute(query, parameters).all()
            except DataError:
                # PostgreSQL cannot represent a value in the query, such as a NUL, so no row has it.
                return []
            except DBAPIError as error:
                if error.connection_invalidated and retry_count:
                    return read(retry_count - 1)
                raise _translate_error(error) from None

        return await self._readers.submit(read)

    async def fetch_one(self, query: Executable, parameters: dict[str, Any] | None = None) -> Row[Any] | None:
        rows = await self.fetch_all(query, parameters)
        return rows[0] if rows else None

    def write(self, *changes: Change) -> asyncio.Future[None]:
        """Apply all the changes or none; the future completes when they are durable.

        Writes that are queued together may be applied in any order. Await one before starting another that needs it.
        """
        return self._submit(changes)

    def transact[T](self, work: Callable[[Connection], T]) -> asyncio.Future[T]:
        """Run `work` in the writer's transaction, for changes that depend on what they read. It may run twice."""
        return self._submit(work)

    async def erase(self, *changes: Change) -> None:
        """Like `write`, for changes that delete or overwrite users' data.

        On SQLite it also works on a full disk, and returns once the old rows are out of the file and its log.
        Stale copies that SQLite left in other pages are scrubbed afterwards.
        """
        await self._erase(changes)

    async def transact_erasing[T](self, work: Callable[[Connection], T]) -> T:
        """Like `transact`, with the guarantees of `erase`."""
        result: T = await self._erase(work)
        return result

    async def terminate_stalled_writers(self, stalled_seconds: float) -> None:
        """End the PostgreSQL sessions that block another and have been stalled in a write for `stalled_seconds`."""
        await self.fetch_all(_TERMINATE_STALLED, {"seconds": stalled_seconds})

    async def close(self) -> None:
        self._purge_scheduler.close()
        if self._scrub_scheduler:
            self._scrub_scheduler.close()
        self._job_queue.put(None)
        await asyncio.to_thread(self._writer.join)
        self._readers.close()
        self.engine.dispose()
        if self._file_descriptor is not None:
            os.close(self._file_descriptor)
            self._file_descriptor = None

    async def _erase(self, work: _Work) -> Any:
        if not self._scrub_scheduler:
            return await self._submit(work)
        try:
            result = await self._submit(work)
        except ApiError as error:
            if error.code != "disk_full":
                raise
            result = await self._submit(partial(_commit_on_full_disk, work, self._reserve), is_maintenance=True)
        self._scrub_scheduler.request_pass()
        await self._purge_scheduler.wait_for_purge()
        return result

    @property
    def _reserve(self) -> sqlite_file.DiskReserve:
        return sqlite_file.DiskReserve(Path(str(self.engine.url.database)))

    def _purge(self, reader_wait_ms: int) -> asyncio.Future[bool]:
        def purge(connection: Connection) -> bool:
            return sqlite_file.purge_with_reserve(_get_sqlite(connection), self._reserve, reader_wait_ms)

        return self._submit(purge, is_maintenance=True)

    def _scrub_batch(self, page_index: int) -> asyncio.Future[int | None]:
        def scrub(connection: Connection) -> int | None:
            if self._file_descriptor is None:
                self._file_descriptor = os.open(str(self.engine.url.database), os.O_RDWR)
            return scrubbing.scrub_batch(_get_sqlite(connection), self._file_descriptor, page_index)

        return self._submit(scrub, is_maintenance=True)

    def _submit(self, work: _Work, is_maintenance: bool = False) -> asyncio.Future[Any]:
        job = _Job(work, self._loop.create_future(), is_maintenance)
        self._job_queue.put(job)
        return job.future

    def _run_writer(self) -> None:
        with self.engine.connect() as connection:
            if not self.is_shared:
                # A crash may have come between a deletion and its purge.
                with suppress(sqlite3.Error):
                    sqlite_file.purge_deleted_data(_get_sqlite(connection), timeout_ms=100)
            while True:
                batch = [self._job_queue.get()]
                while not self._job_queue.empty():
                    batch.append(self._job_queue.get())
                if jobs := [job for job in batch if job and not job.is_maintenance]:
                    self._loop.call_soon_threadsafe(
                        _resolve_futures, jobs, _commit(connection, [job.work for job in jobs])
                    )
                for job in batch:
                    if job and job.is_maintenance:
                        self._loop.call_soon_threadsafe(
                            _resolve_futures, [job], [_run_maintenance(connection, job.work)]
                        )
                if None in batch:
                    return


def _commit(connection: Connection, jobs: list[_Work]) -> list[Any]:
    """Run `jobs` in one transaction, and return each job's result or exception."""
    writes = [job for job in jobs if isinstance(job, tuple)]
    changes = list(_merge_writes(writes))
    has_guard = any(change.is_guard for change, _ in changes)
    statements = [(change.statement, rows) for change, rows in changes]
    can_commit_early = not has_guard and len(writes) == len(jobs)
    try:
        with connection.begin():
            row_counts = driver.send_statements(connection, statements, can_commit_early)
            for (change, rows), row_count in zip(changes, row_counts, strict=True):
                if change.is_guard and row_count != len(rows):
                    raise FencedError
            return [None if isinstance(job, tuple) else job(connection) for job in jobs]
    except Exception as error:
        if isinstance(error, DBAPIError) and connection.invalidated:
            # The commit may have succeeded, so no job is repeated.
            return [_translate_error(error)] * len(jobs)
        if len(jobs) > 1:
            # One job's error must not fail the others.
            return [_commit(connection, [job])[0] for job in jobs]
        if has_guard and isinstance(error, IntegrityError):
            # The replica that took over has written the same rows, which fails before the guard's row count is checked.
            return [FencedError()]
        return [_translate_error(error) if isinstance(error, DBAPIError) else error]


def _run_maintenance(connection: Connection, work: Any) -> Any:
    """Return the result of `work`, or its exception."""
    try:
        return work(connection)
    except sqlite3.Error as error:
        return _translate_error(OperationalError(None, None, error))
    except Exception as error:
        return error


def _commit_on_full_disk(work: _Work, reserve: sqlite_file.DiskReserve, connection: Connection) -> Any:
    """Commit `work` in the reserve's space, and return its result or exception. No other write can use that space."""
    sqlite = _get_sqlite(connection)
    with reserve.release():
        [outcome] = _commit(connection, [work])
        if isinstance(outcome, ApiError) and outcome.code == "disk_full":
            sqlite_file.truncate_log(sqlite)
            with sqlite_file.defer_overwrite(sqlite):
                [outcome] = _commit(connection, [work])
        with suppress(sqlite3.Error):
            sqlite_file.purge_deleted_data(sqlite, sqlite_file.BUSY_TIMEOUT_MS)
    return outcome


def _get_sqlite(connection: Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)


def _translate_error(error: DBAPIError) -> Exception:
    """Return the `ApiError` for `error` if the client can act on it, and otherwise `error`."""
    if is_disk_full(error):
        return build_disk_full_error()
    if isinstance(error, DataError):
        return ApiError("The request contains a value that the database cannot store, such as a NUL character.")
    if isinstance(error, OperationalError) or error.connection_invalidated:
        logger.error("The database failed: %s", error.orig)
        return ApiError("The server's database is not available.", status=503, headers={"retry-after": "2"})
    return error


def _merge_writes(writes: list[tuple[Change, ...]]) -> Iterator[tuple[Change, driver.Rows]]:
    """Merge the rows of writes that have the same statements, since an execution costs far more than a row."""
    groups: dict[object, list[tuple[Change, ...]]] = {}
    for index, changes in enumerate(writes):
        is_unbatched = any(change.is_unbatched for change in changes)
        key = index if is_unbatched else tuple(change.statement for change in changes)
        groups.setdefault(key, []).append(changes)
    for group in groups.values():
        for changes in zip(*group, strict=True):
            if rows := [row for change in changes for row in ([{}] if change.rows is None else change.rows)]:
                yield changes[0], rows


def _resolve_futures(jobs: list[_Job], outcomes: list[Any]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.future.cancelled():
            continue
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)


def build_disk_full_error() -> ApiError:
    return ApiError("The server's disk is full, so the data could not be saved.", code="disk_full", status=507)


def is_disk_full(error: DBAPIError) -> bool:
    """Return True if the disk is full. SQLite reports an I/O error if its shared-memory file cannot grow."""
    is_full = getattr(error.orig, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
    return is_full or "no space left" in str(error.orig).lower()

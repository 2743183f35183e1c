"""Removes deleted data from SQLite's files, also on a full disk. The functions block, and run between transactions."""

import asyncio
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

BUSY_TIMEOUT_MS = 10_000
RESERVE_BYTES = 16 * 2**20
# Enough for SQLite's shared-memory file and the server's own small files.
START_UP_BYTES = 2**19
PAGES_PER_OVERWRITE = 64
# While this table exists, free pages may contain deleted data.
OVERWRITE_TABLE = "pending_overwrite"
PURGE_TIMEOUT_SECONDS = 10
# How long a purge may hold the write lock while it waits for readers. It doubles after each failed attempt.
MIN_READER_WAIT_MS, MAX_READER_WAIT_MS = 10, 160
# The pause after a purge, as a multiple of its duration.
PAUSE_FACTOR = 4

logger = logging.getLogger(__name__)


class DiskReserve:
    """A file that reserves disk space beside the database, since a deletion must write before it frees anything."""

    def __init__(self, database_path: Path) -> None:
        self._path = database_path.with_name(f"{database_path.name}-reserve")

    def resize(self, min_free_bytes: int = 0) -> None:
        """Make the reserve as large as it can be while `min_free_bytes` of the disk stay free."""
        with suppress(OSError), self._path.open("ab") as file:
            disk, size_bytes = shutil.disk_usage(self._path), file.tell()
            new_size_bytes = max(0, min(RESERVE_BYTES, disk.total // 8, size_bytes + disk.free - min_free_bytes))
            if new_size_bytes < size_bytes:
                file.truncate(new_size_bytes)
            elif new_size_bytes > size_bytes and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, new_size_bytes)

    @contextmanager
    def release(self) -> Iterator[None]:
        """Free the reserved space for the duration of the block."""
        with suppress(FileNotFoundError):
            os.truncate(self._path, 0)
        try:
            yield
        finally:
            self.resize()


def purge_deleted_data(connection: sqlite3.Connection, timeout_ms: int) -> bool:
    """Remove deleted data from the free pages and the log. Return False if a reader prevents it for `timeout_ms`."""
    return _overwrite_free_pages(connection, timeout_ms) and truncate_log(connection, timeout_ms)


def purge_with_reserve(connection: sqlite3.Connection, reserve: DiskReserve, timeout_ms: int) -> bool:
    """Like `purge_deleted_data`, also if the checkpoint needs more space than is free."""
    try:
        reserve.resize()
        return purge_deleted_data(connection, timeout_ms)
    except sqlite3.OperationalError:
        with reserve.release():
            return purge_deleted_data(connection, timeout_ms)


def truncate_log(connection: sqlite3.Connection, timeout_ms: int = BUSY_TIMEOUT_MS) -> bool:
    """Checkpoint and empty the write-ahead log. Return False if a reader still uses it after `timeout_ms`."""
    connection.execute(f"PRAGMA busy_timeout={timeout_ms}")
    try:
        return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    finally:
        connection.execute(f"PRAGMA busy_timeout={BUSY_TIMEOUT_MS}")


@contextmanager
def defer_overwrite(connection: sqlite3.Connection) -> Iterator[None]:
    """Leave freed pages for the next purge: zeroing them at once takes as much log space as they held."""
    connection.execute(f"CREATE TABLE IF NOT EXISTS {OVERWRITE_TABLE} (zeros BLOB)")
    connection.execute("PRAGMA secure_delete=FAST")
    try:
        yield
    finally:
        connection.execute("PRAGMA secure_delete=ON")


def _overwrite_free_pages(connection: sqlite3.Connection, timeout_ms: int) -> bool:
    """Finish what `defer_overwrite` left, if anything, by filling the free pages with zeros a few at a time."""
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [OVERWRITE_TABLE]).fetchall():
        return True
    # An overflow page starts with a 4-byte link to the next.
    bytes_per_page = connection.execute("PRAGMA page_size").fetchone()[0] - 4
    with defer_overwrite(connection):
        while free_page_count := connection.execute("PRAGMA freelist_count").fetchone()[0]:
            if not truncate_log(connection, timeout_ms):
                return False
            # The extra quarter of a page stays in the leaf. Without it, the last overflow page would keep its old tail.
            size_bytes = min(free_page_count, PAGES_PER_OVERWRITE) * bytes_per_page + bytes_per_page // 4
            connection.execute(f"INSERT INTO {OVERWRITE_TABLE} VALUES (zeroblob({size_bytes}))").connection.commit()
        connection.execute(f"DROP TABLE {OVERWRITE_TABLE}")
    return True


class PurgeScheduler:
    """Runs the purges that follow deletions, at a rate that takes little of the writer's time.

    Deletions that wait together share one purge. A purge that fails is retried until it succeeds.
    """

    def __init__(self, purge: Callable[[int], Awaitable[bool]]) -> None:
        """`purge` takes the milliseconds to wait for readers, and returns whether it succeeded."""
        self._purge = purge
        self._waiters: list[asyncio.Future[None]] = []
        self._task: asyncio.Task[None] | None = None

    async def wait_for_purge(self) -> None:
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._purge_until_done())
        if not (await asyncio.wait([waiter], timeout=PURGE_TIMEOUT_SECONDS))[0]:
            logger.warning("A long read keeps deleted data in the write-ahead log. It is purged when the read ends.")

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _purge_until_done(self) -> None:
        is_purged, reader_wait_ms = True, MIN_READER_WAIT_MS
        while self._waiters or not is_purged:
            waiter_count, started_at, retry_seconds = len(self._waiters), time.monotonic(), 0
            try:
                is_purged = await self._purge(reader_wait_ms)
            except Exception as error:
                # The waiters continue, since the rest of their deletions may free the disk space that the purge needs.
                is_purged, retry_seconds = False, 1
                if waiter_count:
                    logger.warning("Deleted data stays in the write-ahead log until a retry succeeds: %s", error)
            if is_purged or retry_seconds:
                for waiter in self._waiters[:waiter_count]:
                    waiter.set_result(None)
                del self._waiters[:waiter_count]
            reader_wait_ms = MIN_READER_WAIT_MS if is_purged else min(2 * reader_wait_ms, MAX_READER_WAIT_MS)
            await asyncio.sleep(retry_seconds or min(1, PAUSE_FACTOR * (time.monotonic() - started_at)))

"""Zeroes the unallocated space of SQLite's b-tree pages.

When SQLite rebalances a page, it leaves old copies of rows between the cell pointers and the cells. `secure_delete`
does not clear that space, and no statement but `VACUUM` does. SQLite never reads it, so it is zeroed in the file
directly, and an interrupted write does no harm. See https://sqlite.org/fileformat2.html#b_tree_pages.
"""

import asyncio
import logging
import os
import sqlite3
import struct
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from workshed.store.sqlite_file import truncate_log

PAGES_PER_BATCH = 1024
READER_WAIT_MS = 10
# The pause after a batch, as a multiple of its duration.
PAUSE_FACTOR = 19
PASS_INTERVAL_SECONDS = 60
# By page type, which is a b-tree page's first byte.
HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
# Overflow and freelist pages start with a page number. Below this count, its first byte is no page type.
MAX_PAGE_COUNT = 2**25

logger = logging.getLogger(__name__)


class ScrubScheduler:
    """Scrubs the whole file after a deletion, and once after start-up, since a shutdown may have interrupted a pass."""

    def __init__(self, scrub_batch: Callable[[int], Awaitable[int | None]]) -> None:
        """`scrub_batch` takes and returns a page index, as the function of that name does."""
        self._scrub_batch = scrub_batch
        self._is_requested = asyncio.Event()
        self._task = asyncio.create_task(self._run_passes())

    def request_pass(self) -> None:
        self._is_requested.set()

    def close(self) -> None:
        self._task.cancel()

    async def _run_passes(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_requested.wait(), PASS_INTERVAL_SECONDS)
        while True:
            self._is_requested.clear()
            try:
                await self._scrub_file()
            except Exception as error:
                logger.warning("Fragments of deleted rows may stay in the database until a retry succeeds: %s", error)
                self.request_pass()
            await asyncio.sleep(PASS_INTERVAL_SECONDS)
            await self._is_requested.wait()

    async def _scrub_file(self) -> None:
        page_index: int | None = 0
        while page_index is not None:
            started_at, previous_index = time.monotonic(), page_index
            page_index = await self._scrub_batch(page_index)
            is_blocked = page_index == previous_index
            await asyncio.sleep(1 if is_blocked else PAUSE_FACTOR * (time.monotonic() - started_at))


def scrub_batch(connection: sqlite3.Connection, descriptor: int, page_index: int) -> int | None:
    """Scrub a batch of pages from `page_index`. Return the index to continue from, or None at the end of the file.

    `descriptor` is of the database file. Closing it while a connection is open would release the process's locks.
    """
    if not truncate_log(connection, READER_WAIT_MS):
        return page_index
    connection.execute("BEGIN IMMEDIATE")
    try:
        path, page_bytes, page_count, has_pointer_maps = connection.execute(
            "SELECT file, page_size, page_count, auto_vacuum"
            " FROM pragma_database_list, pragma_page_size, pragma_page_count, pragma_auto_vacuum WHERE name = 'main'"
        ).fetchone()
        if has_pointer_maps or page_count >= MAX_PAGE_COUNT:
            # Other pages could be mistaken for b-tree pages.
            return None
        # With the write lock held and the log empty, no checkpoint can change a page between its read and its write.
        if os.path.getsize(f"{path}-wal"):
            return page_index
        end_index = min(page_index + PAGES_PER_BATCH, page_count)
        _zero_unallocated_space(descriptor, range(page_index * page_bytes, end_index * page_bytes, page_bytes))
        return end_index if end_index < page_count else None
    finally:
        connection.rollback()
        # A cached page would bring its old bytes back when it is next written.
        connection.execute("PRAGMA shrink_memory")


def _zero_unallocated_space(descriptor: int, page_offsets: range) -> None:
    page_bytes, has_written = page_offsets.step, False
    data = os.pread(descriptor, len(page_offsets) * page_bytes, page_offsets.start)
    for offset in range(0, len(data), page_bytes):
        if header_bytes := HEADER_BYTES.get(data[offset]):
            cell_count, cells_start = struct.unpack_from(">HH", data, offset + 3)
            # In the header, 0 stands for 65,536.
            start, end = offset + header_bytes + 2 * cell_count, offset + min(cells_start or 2**16, page_bytes)
            if start < end and data[start:end] != (zeros := bytes(end - start)):
                os.pwrite(descriptor, zeros, page_offsets.start + start)
                has_written = True
    if has_written:
        os.fsync(descriptor)

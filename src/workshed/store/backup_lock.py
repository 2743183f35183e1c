"""The lock that keeps deletions and commands from changing the files that a backup has yet to read."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

from workshed.wire.errors import ApiError

DRAIN_TIMEOUT_SECONDS = 5

_is_in_deletion = ContextVar("is_in_deletion", default=False)


class Backup:
    """The state of a backup in progress. Every container is held until `hold_only` or `release` is called."""

    def __init__(self) -> None:
        # The ids of held containers that a request is waiting for, so that they are archived first.
        self.requested_ids: asyncio.Queue[str] = asyncio.Queue()
        self._held_ids: set[str] | None = None
        self._released: dict[str, asyncio.Event] = {}

    def is_held(self, container_id: str) -> bool:
        return self._held_ids is None or container_id in self._held_ids

    def hold_only(self, container_ids: Iterable[str]) -> None:
        """Release every container except `container_ids`."""
        self._held_ids = set(container_ids)
        for container_id in self._released.keys() - self._held_ids:
            self.release(container_id)

    def release(self, container_id: str) -> None:
        assert self._held_ids is not None
        self._held_ids.discard(container_id)
        if released := self._released.pop(container_id, None):
            released.set()

    async def wait_for_release(self, container_id: str) -> None:
        if container_id not in self._released:
            self._released[container_id] = asyncio.Event()
            self.requested_ids.put_nowait(container_id)
        await self._released[container_id].wait()


class BackupLock:
    """A readers-writer lock: deletions share it, and may nest. A backup holds it exclusively, and has priority."""

    def __init__(self) -> None:
        self._backup: Backup | None = None
        # A backup holds the lock or is waiting for it.
        self.is_requested = False
        self._deletion_count = 0
        self._no_deletion = asyncio.Event()
        self._no_backup = asyncio.Event()
        self._no_backup.set()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        """Wrap the removal of files and of the rows that name them, so that a backup has both or neither."""
        if not _is_in_deletion.get():
            await self._no_backup.wait()
        while self._backup:
            await self._no_backup.wait()
        with self._block_new_backups():
            yield

    @asynccontextmanager
    async def guard_container(self, container_id: str) -> AsyncIterator[None]:
        """Wrap an edit of a container's directory. Unlike `shared`, it waits only until a backup has read that."""
        await self.wait_for_container(container_id)
        with self._block_new_backups():
            yield

    @contextmanager
    def _block_new_backups(self) -> Iterator[None]:
        self._deletion_count += 1
        self._no_deletion.clear()
        try:
            with _is_in_deletion.set(True):
                yield
        finally:
            self._deletion_count -= 1
            if not self._deletion_count:
                self._no_deletion.set()

    async def wait_for_container(self, container_id: str) -> None:
        """Return once no backup has yet to read the container's directory. Without a backup, this does not yield."""
        while self._backup and self._backup.is_held(container_id):
            await self._backup.wait_for_release(container_id)

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[Backup]:
        """Wait for the deletions in progress, and block new ones. Raise a 409 if another backup has the lock."""
        if self.is_requested:
            raise ApiError("Another backup of this server is in progress.", status=409)
        self.is_requested = True
        backup = Backup()
        try:
            self._no_backup.clear()
            while self._deletion_count:
                try:
                    await asyncio.wait_for(self._no_deletion.wait(), DRAIN_TIMEOUT_SECONDS)
                except TimeoutError:
                    # A deletion in progress may be waiting for a blocked one, so the blocked ones may proceed.
                    self._no_backup.set()
                    self._no_backup.clear()
            self._backup = backup
            yield backup
        finally:
            self._backup, self.is_requested = None, False
            backup.hold_only(())
            self._no_backup.set()

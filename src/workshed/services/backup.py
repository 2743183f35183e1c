"""The server's side of a backup: it keeps the data directory unchanged until the backup has read it."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from workshed.containers.service import ContainerService
from workshed.store.backup_lock import Backup
from workshed.store.database import Database


class BackupSession:
    def __init__(self, backup: Backup, pauses: dict[str, AsyncExitStack]) -> None:
        self.paused_ids = list(pauses)
        self.requested_ids = backup.requested_ids
        self._backup = backup
        self._pauses = pauses

    def hold_only(self, container_ids: list[str]) -> None:
        """Release every container that is neither paused nor in `container_ids`."""
        self._backup.hold_only([*container_ids, *self._pauses])

    async def release_container(self, container_id: str) -> None:
        if container_id in self._pauses:
            await self._pauses[container_id].aclose()
        self._backup.release(container_id)


@asynccontextmanager
async def open_backup_session(database: Database, containers: ContainerService) -> AsyncIterator[BackupSession]:
    """Block deletions and pause every running sandbox, until the block ends or the session releases the container."""
    async with database.backup_lock.exclusive() as backup, AsyncExitStack() as stack:
        pauses: dict[str, AsyncExitStack] = {}
        for container in containers.list_running():
            if sandbox := container.sandbox:
                pauses[container.id] = await stack.enter_async_context(AsyncExitStack())
                await pauses[container.id].enter_async_context(sandbox.pause())
        yield BackupSession(backup, pauses)

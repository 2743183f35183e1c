"""The files in containers that contain a response's text: its calls' spooled output, and its history file.

A deletion flags their rows in `response_files`. The replica that owns the container then removes the files, so
neither a crash nor a branch leaves one behind. The snapshots of a `store: false` response are released with its files.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress

from workshed.containers.files.paths import HISTORY_DIRECTORY_NAME, PROVIDED_MOUNT
from workshed.containers.service import ContainerService
from workshed.snapshots.store import SnapshotStore
from workshed.store.replicas import DEAD_AFTER_SECONDS, POLL_SECONDS, NotOwnerError
from workshed.store.response_files import ResponseFile, build_snapshot_release
from workshed.store.stores import Stores
from workshed.wire.errors import ApiError

HISTORY_DIRECTORY = f"{PROVIDED_MOUNT}/{HISTORY_DIRECTORY_NAME}"
# Long enough to take over the containers of a replica that has died.
REPLICA_TIMEOUT_SECONDS = DEAD_AFTER_SECONDS + 3

logger = logging.getLogger(__name__)


class ResponseFileCleaner:
    """Removes the files of deleted and unstored responses. `running_ids` are the responses running in this process."""

    def __init__(
        self, stores: Stores, snapshots: SnapshotStore, containers: ContainerService, running_ids: Collection[str]
    ) -> None:
        self._database = stores.database
        self._store = stores.response_files
        self._snapshots = snapshots
        self._containers = containers
        self._running_ids = running_ids

    async def sweep(self) -> None:
        """Remove the files of expired responses, and those that a crash or another replica left."""
        files = await self._store.list_removable()
        await self._remove(
            [file for file in files if file.state == "deleted" or file.response_id not in self._running_ids]
        )

    async def index_old_containers(self) -> None:
        """Index the files of containers from before the upgrade that added `response_files`."""
        for placeholder in await self._store.list_unindexed():
            with suppress(NotOwnerError):
                await self._index(placeholder)

    async def remove_deleted(self, container_ids: Collection[str]) -> None:
        """Remove the flagged files of these containers, and wait for other replicas to do so in theirs."""
        deadline = asyncio.get_running_loop().time() + REPLICA_TIMEOUT_SECONDS
        while container_ids := await self._remove(await self._store.list_deleted(container_ids)):
            if asyncio.get_running_loop().time() > deadline:
                return
            await asyncio.sleep(POLL_SECONDS)

    async def remove_unstored(self, response_id: str) -> None:
        """Remove the files of a `store: false` run that has ended."""
        await self._remove(await self._store.list_removable(response_id))

    async def _remove(self, files: Sequence[ResponseFile]) -> set[str]:
        """Return the ids of the containers that other replicas own. The next sweep retries any failure."""
        files_by_container, remote_ids = defaultdict(list), set()
        for file in files:
            files_by_container[file.project, file.container_id].append(file)
        for (project, container_id), container_files in files_by_container.items():
            try:
                await self._remove_from_container(project, container_id, container_files)
            except NotOwnerError:
                remote_ids.add(container_id)
            except (OSError, ApiError) as error:
                logger.error("Deleted text could not be removed from container %s: %s", container_id, error)
        return remote_ids

    async def _remove_from_container(self, project: str, container_id: str, files: Sequence[ResponseFile]) -> None:
        names = {file.name for file in files}
        deleted_files = [file for file in files if file.state == "deleted"]
        # A run in progress may be about to write its history file, for which it has already added the row.
        renewed_files = [
            ResponseFile(project, container_id, name, name, "stored")
            for name in {file.name for file in deleted_files}
            if name in self._running_ids
        ]
        changes = [self._store.build_delete(files), self._store.build_insert(renewed_files)]
        if unstored_ids := {file.response_id for file in files if file.state == "unstored"}:
            changes.append(build_snapshot_release(container_id, unstored_ids))
        async with self._database.backup_lock.shared() if deleted_files else nullcontext():
            if directory := await self._containers.find_directory(project, container_id):
                await directory.remove_response_files(names)
            if deleted_files:
                await self._database.erase(*changes, self._store.build_flag_copies(deleted_files))
            else:
                await self._database.write(*changes)
        # The end of a response must not wait for a backup. The sweep collects afterwards.
        if deleted_files or not self._database.backup_lock.is_requested:
            await self._snapshots.collect_garbage(project)

    async def _index(self, placeholder: ResponseFile) -> None:
        project, container_id = placeholder.project, placeholder.container_id
        if directory := await self._containers.find_directory(project, container_id):
            await self._store.index_files(project, container_id, await directory.list_response_file_names())
        await self._database.write(self._store.build_delete([placeholder]))

"""Deletes the data of removed containers, and quarantines directories that have no database row."""

import asyncio
import logging
import os
from collections.abc import Sequence, Set
from pathlib import Path

from workshed.containers.container import ContainerHook
from workshed.containers.files.paths import ContainerPaths, remove_abandoned_staging_paths
from workshed.store.blobs import BlobStore
from workshed.store.container_removals import RemovalStore

ORPHAN_DIRECTORY = "orphaned"

logger = logging.getLogger(__name__)


class ContainerCleanup:
    """Deletes a container's data only if it has a tombstone, which is written when its rows are deleted."""

    def __init__(self, directory: Path, store: RemovalStore, blobs: BlobStore, hooks: Sequence[ContainerHook]) -> None:
        self._directory = directory
        self._orphan_directory = directory / ORPHAN_DIRECTORY
        self._orphan_ids = {path.name for path in self._orphan_directory.glob("cntr_*")}
        self._store = store
        self._blobs = blobs
        self._hooks = hooks

    async def remove_data(self, id: str) -> None:
        """Complete a removal. The files are deleted first, since the remaining writes may need the space."""
        await asyncio.to_thread(ContainerPaths(self._directory / id, None).remove_directories)
        # Earlier data formats stored cited files and layers there.
        await self._blobs.delete_prefix(f"containers/{id}")
        for hook in self._hooks:
            await hook.delete_container_data(id)
        await self._store.mark_completed(id)

    async def finish_removals(self, open_ids: Set[str]) -> None:
        """Complete the removals that a crash or an error interrupted."""
        for id in await self._store.list_pending_ids():
            if id not in open_ids:
                async with self._store.backup_lock.shared():
                    await self.remove_data(id)
                logger.info("Finished the interrupted removal of container %s.", id)

    async def reconcile_directories(self, open_ids: Set[str]) -> None:
        """Make the container directories consistent with the database. It runs once after start-up."""
        ids = await asyncio.to_thread(lambda: [path.name for path in self._directory.glob("cntr_*")])
        live_ids = await self._store.list_live_ids()
        async with self._store.backup_lock.shared():
            for id in self._orphan_ids & live_ids:
                self.recover_orphan(id)
            for id in ids:
                if id in live_ids or id in open_ids:
                    continue
                if await self._store.was_removed(id):
                    await asyncio.to_thread(ContainerPaths(self._directory / id, None).remove_directories)
                    logger.info("Removed the remaining directory of deleted container %s.", id)
                elif await asyncio.to_thread(self._quarantine_directory, id):
                    self._orphan_ids.add(id)
            if path_count := await asyncio.to_thread(remove_abandoned_staging_paths, self._directory):
                logger.info("Removed %d partial copies that an earlier process left in containers.", path_count)
        await self._store.prune_tombstones()

    def recover_orphan(self, id: str) -> None:
        """Move a quarantined directory back. Call it when `id` has a row, as after the right database is restored."""
        if id in self._orphan_ids and not (self._directory / id).exists():
            self._orphan_ids.remove(id)
            if (self._orphan_directory / id).exists():
                (self._orphan_directory / id).rename(self._directory / id)
                logger.info("The database knows container %s again, so its directory was moved back.", id)

    def _quarantine_directory(self, id: str) -> bool:
        """Move a container's directory to `ORPHAN_DIRECTORY`. If it has no files, remove it and return False."""
        path, target = self._directory / id, self._orphan_directory / id
        if all(entry.is_dir() and os.access(entry, os.R_OK) and not any(entry.iterdir()) for entry in path.iterdir()):
            # A crash during the creation of a container leaves it in this state.
            ContainerPaths(path, None).remove_directories()
            return False
        self._orphan_directory.mkdir(exist_ok=True)
        path.rename(target.with_name(f"{id}.{os.urandom(4).hex()}") if target.exists() else target)
        logger.warning("The database has no container %s. Its directory was moved to %s.", id, self._orphan_directory)
        return True

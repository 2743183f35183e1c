"""Garbage collection: deletes the objects that no reference holds, and removes their bytes from the packs."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from workshed.snapshots import manifest
from workshed.snapshots.packs import PackWriter, read_packed, zero_unused_ranges
from workshed.snapshots.steps import run_on_thread
from workshed.store.blobs import BlobStore
from workshed.store.database import Database
from workshed.store.snapshot_graph import ObjectGraph
from workshed.store.snapshot_objects import StoredObject
from workshed.store.snapshot_packs import DIRTY, PackStore
from workshed.store.snapshot_references import ReferenceStore
from workshed.wire.errors import ApiError

logger = logging.getLogger(__name__)


class GarbageCollector:
    """Collects one project at a time. Its progress is in the database, so any replica resumes it after a crash."""

    def __init__(self, database: Database, blobs: BlobStore, pack_store: PackStore, pack_writer: PackWriter) -> None:
        self._database = database
        self._blobs = blobs
        self._pack_store = pack_store
        self._pack_writer = pack_writer
        self._graph = ObjectGraph(database)
        self._references = ReferenceStore(database)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def sweep(self) -> None:
        """Collect the garbage of all projects."""
        for project in await self._list_projects_with_garbage():
            if object_count := await self._collect_or_log(project):
                logger.info("Deleted %d snapshot objects of project '%s'.", object_count, project)

    async def collect_garbage(self, project: str) -> None:
        """Return once what the project has released is off the disk. A failure is logged, and left to `sweep`."""
        if project in await self._list_projects_with_garbage() or self._locks[project].locked():
            await self._collect_or_log(project)

    async def _list_projects_with_garbage(self) -> set[str]:
        projects = await self._references.list_projects_with_garbage()
        packs = await self._pack_store.list_unclean()
        return projects | {pack.project for pack in packs if pack.key not in self._pack_writer.active_keys}

    async def _collect_or_log(self, project: str) -> int:
        """Return the number of deleted objects."""
        total_count = 0
        try:
            async with self._database.backup_lock.shared(), self._locks[project]:
                has_more = True
                while has_more:
                    object_count, has_more = await self._graph.delete_garbage(project, manifest.list_children)
                    total_count += object_count
                if total_count:
                    # This removes the deleted rows from SQLite's log.
                    await self._database.erase()
                await self._clean_packs(project)
        except (OSError, ApiError) as error:
            logger.error("The next sweep will finish deleting snapshot data of project '%s': %s", project, error)
        return total_count

    async def _clean_packs(self, project: str) -> None:
        """Delete the packs without objects, which frees space, and then rewrite those that have some."""
        empty_keys, partial_keys = [], []
        for pack in await self._pack_store.list_unclean():
            is_inactive = pack.project == project and pack.key not in self._pack_writer.active_keys
            if is_inactive and (pack.state == DIRTY or await self._pack_store.abandon(pack.key)):
                if await self._pack_store.list_objects(pack.key):
                    partial_keys.append(pack.key)
                else:
                    await self._blobs.delete(pack.key)
                    empty_keys.append(pack.key)
        if empty_keys:
            await self._pack_store.delete(empty_keys)
        for key in partial_keys:
            try:
                await self._rewrite_pack(project, key)
            except (OSError, EOFError, ApiError) as error:
                logger.error("The next sweep will rewrite the blob %s without its deleted chunks: %s", key, error)
                # This needs no free space.
                with suppress(FileNotFoundError):
                    objects = await self._pack_store.list_objects(key)
                    await run_on_thread(zero_unused_ranges, self._blobs.directory / key, objects)

    async def _rewrite_pack(self, project: str, key: str) -> None:
        if objects := await self._pack_store.list_objects(key):
            objects = await asyncio.to_thread(_load_contents, await self._blobs.get_path(key), objects)
            async with self._pack_writer.write_pack(project, objects) as pack:
                await self._graph.move_objects(project, key, pack.key, pack.objects)
        await self._blobs.delete(key)
        await self._pack_store.delete([key])


def _load_contents(pack_path: Path, objects: list[StoredObject]) -> list[StoredObject]:
    with pack_path.open("rb", buffering=0) as file:
        return [item._replace(content=read_packed(file.fileno(), item)) for item in objects]

"""Keeps snapshots within the container's disk limit, the project's storage limit and the minimum of free space."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from workshed.limits.disk import check_free_space
from workshed.limits.memory import MIB
from workshed.limits.quotas import ProjectQuotas
from workshed.snapshots.collector import GarbageCollector
from workshed.store.database import Database
from workshed.store.snapshot_objects import ObjectStore
from workshed.store.snapshot_references import ReferenceStore
from workshed.wire.errors import ApiError

logger = logging.getLogger(__name__)


class Evictor:
    """Frees space by releasing the oldest evictable references. `directory` is on the disk that stores the blobs."""

    def __init__(
        self,
        database: Database,
        collector: GarbageCollector,
        quotas: ProjectQuotas,
        directory: Path,
        max_container_bytes: int,
        min_free_mib: int,
    ) -> None:
        self._is_local = not database.is_shared
        self._objects = ObjectStore(database)
        self._references = ReferenceStore(database)
        self._collector = collector
        self._quotas = quotas
        self._directory = directory
        self.max_container_bytes = max_container_bytes
        self._min_free_mib = min_free_mib

    async def make_room(self, project: str, container_id: str, size_bytes: int, committed_bytes: int) -> None:
        """Evict until a capture that has stored `committed_bytes` can store `size_bytes` more, or raise a 507."""

        async def fits_container() -> bool:
            usage = await self._objects.get_usage(container_id)
            # The old head does not count, since it cannot be evicted until the capture has replaced it.
            return usage.stored_bytes - usage.workspace_bytes + size_bytes <= self.max_container_bytes

        async def fits_disk(freed_bytes: int = 0) -> bool:
            with suppress(ApiError):
                await self.check_free_space(size_bytes - freed_bytes)
                return True
            return False

        if not await self._evict_until(fits_container, project, container_id):
            raise self.build_container_full_error(container_id)
        if await fits_disk():
            return
        await self._collector.collect_garbage(project)
        usage = await self._objects.get_usage(container_id)
        # Other data may have filled the disk, and a replica's disk only caches snapshots. Then eviction is useless.
        if self._is_local and await fits_disk(usage.stored_bytes - usage.workspace_bytes - committed_bytes):
            await self._evict_until(fits_disk, project, container_id)
        await self.check_free_space(size_bytes)

    def build_container_full_error(self, container_id: str) -> ApiError:
        return ApiError(
            f"The files and the cited files of container '{container_id}' exceed containers.max_disk_mib "
            f"({self.max_container_bytes // MIB}). Delete some.",
            code="disk_full",
            status=507,
            headers={"x-should-retry": "false"},
        )

    async def check_free_space(self, size_bytes: int) -> None:
        await asyncio.to_thread(check_free_space, self._directory, size_bytes, self._min_free_mib)

    async def enforce_limits(self, project: str, container_id: str, stored_bytes: int) -> None:
        """Evict after a capture that left the container with `stored_bytes`. Being over a limit is no error here."""

        async def fits_container() -> bool:
            return (await self._objects.get_usage(container_id)).stored_bytes <= self.max_container_bytes

        with suppress(ApiError):
            if stored_bytes > self.max_container_bytes:
                await self._evict_until(fits_container, project, container_id)
            # This calls `reclaim_storage`.
            await self._quotas.check_storage(project)

    async def reclaim_storage(self, project: str, size_bytes: int) -> bool:
        """Free `size_bytes` of the project's storage. Evict nothing if all its earlier snapshots take less."""
        max_history_bytes = await self._objects.count_history_bytes(project) - size_bytes

        async def fits_project() -> bool:
            return await self._objects.count_history_bytes(project) <= max_history_bytes

        return max_history_bytes >= 0 and await self._evict_until(fits_project, project, None)

    async def _evict_until(self, fits: Callable[[], Awaitable[bool]], project: str, container_id: str | None) -> bool:
        """Evict from a container, or from the project, until `fits`. Return False if there is nothing more to evict."""
        if await fits():
            return True
        evicted_count = 0
        await self._collector.collect_garbage(project)
        while not (has_room := await fits()):
            # The batches grow, so that thousands of small snapshots need few collections.
            if not (count := await self._references.release_oldest(project, container_id, 1 + evicted_count // 4)):
                break
            evicted_count += count
            await self._collector.collect_garbage(project)
        if evicted_count:
            logger.info("Evicted %d snapshots of %s to free space.", evicted_count, container_id or project)
        return has_room

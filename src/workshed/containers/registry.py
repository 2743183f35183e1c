"""The containers that are open in this process: their creation, lookup, eviction, expiry and removal."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from workshed.containers.cleanup import ContainerCleanup
from workshed.containers.container import Container, ContainerHook
from workshed.containers.ownership import ReplicaOwnership
from workshed.containers.settings import ContainerSettings
from workshed.containers.upgrade import upgrade_container
from workshed.limits.quotas import create_quota_error
from workshed.sandbox.base import SandboxBackend
from workshed.snapshots.store import SnapshotStore
from workshed.store.blobs import BlobStore
from workshed.store.container_removals import RemovalStore
from workshed.store.containers import ContainerRecord, ContainerStore
from workshed.store.database import FencedError
from workshed.store.replicas import NotOwnerError
from workshed.wire.errors import ApiError, build_not_found_error

logger = logging.getLogger(__name__)


class ContainerRegistry:
    """Keeps at most one `Container` object per id. `ownership` is None without replicas."""

    def __init__(
        self,
        settings: ContainerSettings,
        directory: Path,
        sandboxes: SandboxBackend,
        store: ContainerStore,
        blobs: BlobStore,
        hooks: Sequence[ContainerHook],
        ownership: ReplicaOwnership | None,
        snapshots: SnapshotStore,
    ) -> None:
        self.directory = directory
        self.store = store
        self.hooks = hooks
        self._sandboxes = sandboxes
        self._settings = settings
        self._blobs = blobs
        self._ownership = ownership
        self._snapshots = snapshots
        self._removals = RemovalStore(store)
        self._backup_lock = self._removals.backup_lock
        self._cleanup = ContainerCleanup(directory, self._removals, blobs, hooks)
        self._open_containers: dict[str, Container] = {}
        # By id: set when the eviction or removal that is in progress has ended.
        self._closing_events: dict[str, asyncio.Event] = {}
        self._is_shutting_down = False

    # Creation and lookup

    async def create_container(self, record: ContainerRecord, max_count: int | None = None) -> Container:
        """Create a container, which has no directory yet, unless its project has `max_count` of them."""
        container = self._register_container(record)
        container.initialize_empty()
        try:
            if not await self.store.add(record, max_count):
                raise build_limit_error(record.project, max_count)
        except BaseException:
            self._open_containers.pop(record.id, None)
            raise
        return container

    async def open_container(self, project: str, id: str, needs_files: bool = True) -> Container | None:
        """Open a container, which may have expired. This deletes nothing. May raise `NotOwnerError`.

        The result stays open only if the caller leases or pins it before its next `await`. Without `needs_files`,
        a container from an older data format is upgraded only if it has `layers`.
        """
        while container := await self._claim_container(project, id):
            record = container.record
            is_past_expiry = record.has_user_expiry and _is_unused_for(container, record.idle_seconds)
            container.is_expired = record.expired or (
                is_past_expiry and not await self._removals.has_unfinished_run(id)
            )
            if record.predates_snapshots and not container.is_expired and (needs_files or record.layers):
                await self._upgrade_container(container)
            if self._is_open(container):
                return container
        return None

    def list_running(self) -> list[Container]:
        return [container for container in self._open_containers.values() if container.has_running_sandbox]

    async def _claim_container(self, project: str, id: str) -> Container | None:
        """Open a container without checking its expiry, which is enough to remove it."""
        await self._wait_until_closed(id)
        cached = self._open_containers.get(id)
        if cached and cached.record.project != project:
            return None
        record = cached.record if cached else None
        try:
            if self._ownership:
                record = await self._ownership.claim_record(project, id, record)
            elif not record:
                record = await self.store.get(project, id)
        except NotOwnerError:
            await self._drop_stale_container(cached)
            raise
        if id in self._closing_events or (cached and not self._is_open(cached)):
            # It was evicted or removed during the query.
            return await self._claim_container(project, id)
        if cached and record is not cached.record:
            await self._drop_stale_container(cached)
        return self._register_container(record) if record else None

    async def _upgrade_container(self, container: Container) -> None:
        # Unlike `pin_container`, this does not count as use.
        container.pin_count += 1
        try:
            async with container.upgrade_lock:
                if container.record.predates_snapshots:
                    await upgrade_container(container, self._snapshots, self._blobs)
        finally:
            container.pin_count -= 1

    def _register_container(self, record: ContainerRecord) -> Container:
        if record.id not in self._open_containers:
            self._cleanup.recover_orphan(record.id)
            self._open_containers[record.id] = Container(
                record,
                self.directory / record.id,
                self._sandboxes,
                self.store,
                self.hooks,
                self._snapshots,
            )
        return self._open_containers[record.id]

    async def _drop_stale_container(self, container: Container | None) -> None:
        """Close a container that another replica claimed while this one was unreachable."""
        if container and self._open_containers.get(container.id) is container:
            container.is_removed = True
            del self._open_containers[container.id]
            await container.stop_sandbox()
            await container.directory.close()

    # Use and eviction

    @asynccontextmanager
    async def pin_container(self, container: Container) -> AsyncIterator[Container]:
        """Prevent expiry and eviction during the block, and record the use afterwards."""
        container.pin_count += 1
        try:
            yield container
        finally:
            container.pin_count -= 1
            with suppress(FencedError):
                await self.record_use(container)
                await self._offload_if_provisional(container)
                if self._is_shutting_down:
                    await self._evict_if_idle(container)

    async def record_use(self, container: Container) -> None:
        """Update and save `last_active_at`, at most once per second."""
        if container.record.last_active_at < int(time.time()) and not container.is_removed:
            container.update_last_active()
            await container.save_if_possible()

    async def enforce_max_awake(self) -> None:
        """Stop the sandboxes of unleased containers until at most `containers.max_awake` are running."""
        if len(self._open_containers) > self._settings.max_awake:
            running = self.list_running()
            idle = [container for container in running if not container.lease_count]
            excess_count = max(0, len(running) - self._settings.max_awake)
            for container in sorted(idle, key=Container.get_eviction_rank)[:excess_count]:
                # A request may have leased it while the previous sandbox was stopping.
                if not container.lease_count:
                    await container.stop_sandbox("The server reached containers.max_awake.")

    async def evict_container(self, container: Container) -> None:
        """Stop the sandbox and release the container to other replicas. A concurrent lookup waits, and reopens it."""
        if self._is_open(container):
            del self._open_containers[container.id]
            with self._block_lookups(container.id):
                await container.stop_sandbox()
                await self._offload_if_provisional(container)
                await container.directory.close(is_evicted=True)
                if self._ownership:
                    await self._ownership.release_container(container.id)

    async def begin_shutdown(self) -> None:
        """Evict each container as soon as it is not in use, since other replicas may be waiting for it."""
        self._is_shutting_down = True
        await asyncio.gather(*map(self._evict_if_idle, list(self._open_containers.values())), return_exceptions=True)

    async def close(self) -> None:
        """Evict all containers, and close the sandbox backend."""
        await asyncio.gather(*map(self.evict_container, list(self._open_containers.values())), return_exceptions=True)
        await self._sandboxes.close()

    async def _offload_if_provisional(self, container: Container) -> None:
        """Remove the directories that an idle, provisional container needed for its attachments."""

        def is_idle() -> bool:
            return container.record.is_provisional and not (container.is_in_use or container.is_removed)

        if container.directory.is_checked_out and is_idle():
            await container.stop_sandbox()
            try:
                await container.directory.offload(lambda: is_idle() and not container.has_running_sandbox)
            except ApiError as error:
                logger.warning("Container %s keeps its directory, which could not be stored: %s", container.id, error)

    async def _evict_if_idle(self, container: Container) -> None:
        if not container.is_in_use:
            await self.evict_container(container)

    # Removal

    async def delete_by_id(self, project: str, id: str) -> None:
        """Remove a container, or raise a 404."""
        async with self._backup_lock.shared():
            if (container := await self._claim_container(project, id)) is None:
                raise build_not_found_error("Container", id)
            await self.remove_container(container)

    async def remove_container(self, container: Container, keeps_row: bool = False) -> None:
        """Delete a container. If its rows cannot be deleted, nothing changes. With `keeps_row`, it shows as expired."""
        async with self._backup_lock.shared():
            await self._wait_until_closed(container.id)
            if container.is_removed:
                return
            with self._block_lookups(container.id):
                async with container.files.guard_removal():
                    await self._removals.remove(container.record, keeps_row)
                container.is_removed = True
                try:
                    await container.stop_sandbox()
                    await container.directory.close()
                    await self._cleanup.remove_data(container.id)
                    await self._snapshots.collect_garbage(container.record.project)
                except ApiError as error:
                    logger.warning("The next sweep will finish removing container %s: %s", container.id, error)
                finally:
                    self._open_containers.pop(container.id, None)

    async def sweep_containers(self) -> None:
        """Evict idle containers, and delete those that have passed their expiry or their retention."""
        for container in list(self._open_containers.values()):
            with suppress(FencedError):
                has_job = self._has_live_job(container)
                if container.is_in_use or (has_job and not container.record.has_user_expiry):
                    await self.record_use(container)
                elif not has_job and _is_unused_for(container, self._settings.sleep_after_seconds):
                    await self.evict_container(container)
        await self._cleanup.finish_removals(self._open_containers.keys())
        now = int(time.time())
        due_rows = await self._removals.list_due(now)
        if removed_count := sum([await self._remove_if_due(row.project, row.id) for row in due_rows]):
            logger.info("Deleted %d containers that had passed their expiry or retention.", removed_count)
        if marked_count := await self._removals.update_marks(now):
            logger.info("Marked %d idle containers, which retention will delete unless they are used.", marked_count)

    async def remove_if_unneeded(self, project: str, id: str) -> None:
        """Remove a provisional container whose responses have all been deleted. The sweep removes another replica's."""
        if await self._removals.is_unneeded(id):
            await self._remove_if_due(project, id)

    async def remove_orphans(self) -> None:
        """Remove the directories of deleted containers, and quarantine those that have no database row."""
        await self._cleanup.reconcile_directories(self._open_containers.keys())

    async def _remove_if_due(self, project: str, id: str) -> bool:
        with suppress(NotOwnerError, FencedError):
            async with self._backup_lock.shared():
                # It may have been used since the query.
                container = await self._claim_container(project, id)
                if container and _can_remove(container):
                    # No client asks for the status of an automatic container.
                    await self.remove_container(container, keeps_row=not container.record.automatic)
                    return True
        return False

    def _has_live_job(self, container: Container) -> bool:
        idle_seconds = time.monotonic() - container.last_command_at
        return bool(container.running_jobs) and idle_seconds < self._settings.job_keepalive_seconds

    def _is_open(self, container: Container) -> bool:
        return self._open_containers.get(container.id) is container and container.id not in self._closing_events

    async def _wait_until_closed(self, id: str) -> None:
        """Wait for any eviction or removal of the container that is in progress."""
        while event := self._closing_events.get(id):
            await event.wait()

    @contextmanager
    def _block_lookups(self, id: str) -> Iterator[None]:
        self._closing_events[id] = event = asyncio.Event()
        try:
            yield
        finally:
            event.set()
            del self._closing_events[id]


def build_limit_error(project: str, max_count: int | None) -> ApiError:
    return create_quota_error(f"Project '{project}' has reached limits.containers ({max_count}). Delete one first.")


def _can_remove(container: Container) -> bool:
    """Return whether a container that the database reports as due is still unused."""
    if container.record.is_provisional and not container.record.is_temporary:
        return not container.is_in_use
    return _is_unused_for(container, container.record.idle_seconds)


def _is_unused_for(container: Container, seconds: int) -> bool:
    # `last_active_at` is rounded down to a whole second.
    return not container.is_in_use and time.time() - container.record.last_active_at >= seconds + 1

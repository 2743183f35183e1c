"""A container, the lease through which a request holds it, and the hooks that extend both.

The three classes refer to each other, so they share a module.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence, Set
from contextlib import AsyncExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from workshed.containers.blocked_requests import run_and_report_blocked
from workshed.containers.files.attribution import WriteTracker, WriteTrackers
from workshed.containers.files.disk_space import DiskReserve
from workshed.containers.files.paths import ContainerPaths, remove_staged
from workshed.containers.files.service import ContainerFiles, StagedFile
from workshed.containers.files.workspace import Workspace
from workshed.containers.working_directory import WorkingDirectory
from workshed.egress.endpoint import EgressEndpoint
from workshed.limits.quotas import ProjectQuotas
from workshed.sandbox.base import ExecRequest, ExecResult, OutputListener, Sandbox, SandboxBackend, SandboxSpec
from workshed.snapshots.store import SnapshotStore
from workshed.store.container_attachments import AttachmentRecord, build_attachment_insert, list_attachments
from workshed.store.container_files import FileRecord
from workshed.store.containers import ContainerRecord, ContainerStore, WriteCallback
from workshed.store.database import Change
from workshed.store.snapshot_objects import Digest
from workshed.wire.errors import ApiError
from workshed.wire.response import ResponseWarning
from workshed.wire.tools import ContainerSetup, MemoryLimit

DEFAULT_MEMORY_LIMIT: MemoryLimit = "1g"
SYNC_TIMEOUT_SECONDS = 10

# Stages a validated setup on a lease. It may still reject the request, so it must not change the container itself.
type SetupStep = Callable[[ContainerLease], Awaitable[None]]

logger = logging.getLogger(__name__)


class Container:
    """An open container: its record, its files, and a sandbox that is started on demand."""

    def __init__(
        self,
        record: ContainerRecord,
        directory: Path,
        sandboxes: SandboxBackend,
        store: ContainerStore,
        hooks: Sequence[ContainerHook],
        snapshots: SnapshotStore,
    ) -> None:
        host_uid = sandboxes.get_host_uid(record.id)
        self.id = record.id
        self.record = record
        self.paths = ContainerPaths(directory, host_uid)
        guard = store.build_guard(record.id)
        self.directory = WorkingDirectory(record, self.paths, snapshots, guard, self._list_process_ids)
        self.files = ContainerFiles(record, Workspace(self.paths.data, host_uid), self.directory, snapshots)
        self.write_trackers = WriteTrackers()
        # Requests that may run commands. A leased container is not stopped to free resources, evicted or expired.
        self.lease_count = 0
        # Requests that only use the directory: uploads, listings, and branches that start from it.
        self.pin_count = 0
        self.is_removed = False
        # As of the last lookup. It can be true before a sweep has removed the data and set `record.expired`.
        self.is_expired = record.expired
        # The conversation that this process last linked to the container, which avoids one write per turn.
        self.linked_conversation_id: str | None = None
        # A `time.monotonic()` value.
        self.last_command_at = 0.0
        # Counted against `limits.memory_gib` while the container is leased, even before its sandbox starts.
        self.reserved_memory_gib = 0
        self.upgrade_lock = asyncio.Lock()
        # Loaded on demand.
        self._attachments: list[AttachmentRecord] | None = None
        self._hooks = hooks
        self._snapshots = snapshots
        self._store = store
        self._sandboxes = sandboxes
        self._sandbox: Sandbox | None = None
        self._egress_endpoint: EgressEndpoint | None = None
        self._sandbox_lock = asyncio.Lock()
        # Serializes writes of the record, so that a lease's new values are not overwritten with the old ones.
        self._record_lock = asyncio.Lock()

    @property
    def sandbox(self) -> Sandbox | None:
        """The sandbox, or None if it is not running."""
        return self._sandbox if self._sandbox and self._sandbox.is_alive else None

    @property
    def has_running_sandbox(self) -> bool:
        return self.sandbox is not None

    @property
    def running_jobs(self) -> list[int]:
        return sandbox.running_job_numbers if (sandbox := self.sandbox) else []

    @property
    def is_in_use(self) -> bool:
        return bool(self.lease_count or self.pin_count)

    def get_eviction_rank(self) -> tuple[bool, int]:
        """Return the key by which idle sandboxes are stopped: those without jobs first, then least recently used."""
        return bool(self.running_jobs), self.record.last_active_at

    async def list_context_updates(self, announced_topics: Set[str], context_window: int | None) -> list[ContextUpdate]:
        """Return what the hooks have to tell a model that has already received `announced_topics`."""
        updates = [await hook.get_context_update(self, announced_topics, context_window) for hook in self._hooks]
        return [update for update in updates if update]

    # Persistence

    def update_last_active(self) -> None:
        self.record.last_active_at = int(time.time())

    def initialize_empty(self) -> None:
        """Skip the first queries, for a container that has just been created."""
        self._attachments = []
        self.files.initialize_empty()
        self.directory.initialize_empty()

    async def list_attachments(self) -> list[AttachmentRecord]:
        """Return the files that responses have attached, oldest first. A lease appends to the list on commit."""
        if self._attachments is None:
            attachments = await list_attachments(self._store.database, self.id)
            self._attachments = attachments if self._attachments is None else self._attachments
        return self._attachments

    async def save_if_possible(self) -> None:
        """Save the record, and ignore a full disk: recording a use must not fail a read or a deletion."""
        try:
            async with self._record_lock:
                await self._store.database.write(self._store.build_update(self.record))
        except ApiError as error:
            if error.code != "disk_full":
                raise

    async def update_record(
        self, field_updates: dict[str, Any], other_changes: Sequence[Change], write: WriteCallback | None
    ) -> None:
        """Save `field_updates` and `other_changes` in one write, or through `write`. Then update `record`."""
        async with self._record_lock:
            changes = list(other_changes)
            if field_updates:
                changes.insert(0, self._store.build_update(structs.replace(self.record, **field_updates)))
            await (write(changes) if write else self._store.database.write(*changes))
            for name, value in field_updates.items():
                setattr(self.record, name, value)

    async def check_out(self) -> None:
        """Make sure that the host directories have the container's files."""
        await self.directory.check_out()

    async def capture_files(self) -> Digest:
        """Return a snapshot of the present files, without a checkout. Raise a 507 if it cannot be stored."""
        return await self.directory.capture()

    async def save_snapshot(self) -> Digest | None:
        """Store the present files, also for other replicas. Return their snapshot, or None if none can be taken."""
        try:
            return await self.directory.save()
        except ApiError as error:
            # A job keeps moving directories, or there is no space.
            if error.status not in (409, 507):
                raise
            logger.warning("The files of container %s have no snapshot: %s", self.id, error)
            return None

    async def delete_file(self, id: str) -> None:
        """Delete a file of the workspace, and its stored content unless an earlier response's snapshot has that."""
        await self.files.delete_file(id)
        await self.save_snapshot()
        await self._snapshots.collect_garbage(self.record.project)

    async def edit_workspace(self, edit: Callable[[], None], undo: Callable[[], None]) -> None:
        """Change the files with `edit`, so that no command, listing, snapshot or backup sees a part of the change."""
        async with (
            self._store.database.backup_lock.guard_container(self.id),
            self.files.lock_workspace(),
            self._sandbox_lock,
            sandbox.pause() if (sandbox := self.sandbox) else nullcontext(),
        ):
            await self.directory.edit_atomically(edit, undo)

    async def wait_for_backup(self) -> None:
        """Wait until no backup is reading the container's directory."""
        await self._store.database.backup_lock.wait_for_container(self.id)

    # The sandbox

    async def run_commands(self, request: ExecRequest, listener: OutputListener | None = None) -> list[ExecResult]:
        """Run commands in the sandbox, starting it if necessary. With replicas, then save a snapshot."""
        sandbox = await self.start_sandbox()
        if self._egress_endpoint:
            results = await run_and_report_blocked(sandbox, request, listener, self._egress_endpoint.blocked_requests)
        else:
            results = await sandbox.run(request, listener)
        self.last_command_at = time.monotonic()
        if self._store.database.is_shared:
            await self.save_snapshot()
        return results

    async def start_sandbox(self) -> Sandbox:
        """Return the running sandbox, or start one."""
        await self.wait_for_backup()
        async with self._sandbox_lock:
            if self.is_removed:
                raise ApiError(f"Container '{self.id}' was deleted while it was in use.", status=404)
            if not (sandbox := self.sandbox):
                await self._discard_sandbox()
                if not await self.directory.check_out():
                    await asyncio.to_thread(self.paths.create_directories)
                memory_bytes = parse_memory_gib(self.record.memory_limit) * 2**30
                spec = SandboxSpec(owner=self.id, memory_bytes=memory_bytes, mounts=self.paths.list_mounts())
                for hook in self._hooks:
                    await hook.configure_sandbox(self, spec)
                sandbox = self._sandbox = await self._sandboxes.start(spec)
                self._egress_endpoint = spec.egress_endpoint
                self.record.killed_jobs = None
        # A backup may have begun while the sandbox was starting.
        await self.wait_for_backup()
        return sandbox

    async def stop_sandbox(self, reason: str = "") -> None:
        """Kill the container's processes. The files remain, and the next command starts a new sandbox."""
        async with self._sandbox_lock:
            job_numbers = ", ".join(map(str, self.running_jobs))
            await self._discard_sandbox(reason)
            if job_numbers and not self.is_removed:
                logger.warning("Stopping container %s killed its running jobs: %s. %s", self.id, job_numbers, reason)
                self.record.killed_jobs = job_numbers
                with suppress(ApiError):
                    await self.save_if_possible()

    async def wait_for_killed_commands(self) -> None:
        """Wait until cancelled commands have been killed, and a remote sandbox has sent the files that they wrote."""
        if sandbox := self.sandbox:
            # A backup may have paused it.
            with suppress(TimeoutError):
                await asyncio.wait_for(sandbox.run(ExecRequest(["true"])), SYNC_TIMEOUT_SECONDS)

    def _list_process_ids(self) -> list[int]:
        return sandbox.list_process_ids() if (sandbox := self.sandbox) else []

    async def _discard_sandbox(self, reason: str = "") -> None:
        if self._sandbox:
            await self._sandbox.stop(reason)
            self._sandbox = None


class ContainerLease:
    """One request's handle on a container, with the changes that the request has staged.

    `ContainerService` provides it as a context manager. Staged changes take effect together in `commit`, and are
    otherwise discarded on exit, so a rejected request changes nothing. That includes the creation of the container.
    """

    def __init__(
        self,
        container: Container,
        quotas: ProjectQuotas,
        disk_reserve: DiskReserve,
        is_new: bool = False,
        source: Container | None = None,
    ) -> None:
        self.container = container
        # The container was created for this request.
        self.is_new = is_new
        # For a branch: the container that its history last used.
        self.source = source
        # The response that the lease is for, and its files before its first command and when the lease ended.
        self.response_id = ""
        self.start_snapshot: Digest | None = None
        self.end_snapshot: Digest | None = None
        self.write_tracker = WriteTracker()
        self.warnings: list[ResponseWarning] = []
        # `commit` calls these first. They may reject the request, and must leave the container unchanged.
        self.prepare_callbacks: list[Callable[[], Awaitable[None]]] = []
        # `commit` then applies these: new values for the record's fields, new rows, and callbacks.
        self.field_updates: dict[str, Any] = {}
        self.attachments: list[AttachmentRecord] = []
        self.database_changes: list[Change] = []
        self.commit_callbacks: list[Callable[[], Awaitable[None]]] = []
        self._restart_reason = ""
        self.is_accepted = False
        self._quotas = quotas
        self._disk_reserve = disk_reserve
        self._reservations = AsyncExitStack()
        self._staged_files: list[StagedFile] = []
        self._staging_paths: list[Path] = []

    @property
    def has_changes(self) -> bool:
        """Whether `commit` would change the container's files, skills or processes."""
        return bool(self._staging_paths or self._restart_reason)

    @property
    def is_container_abandoned(self) -> bool:
        """Whether the container was created for a request that was not accepted, so that no client has its id."""
        return self.is_new and not self.is_accepted

    async def run_commands(self, request: ExecRequest, listener: OutputListener | None = None) -> list[ExecResult]:
        """Run commands whose files are attributed to this lease."""
        with self.write_tracker.track_commands(request.commands) as interval:
            results = await self.container.run_commands(request, listener)
            interval.has_job = any(result.job_number for result in results)
            return results

    def stage_restart(self, reason: str) -> None:
        """Make `commit` stop the sandbox, and report `reason` to its running commands."""
        self._restart_reason = reason

    def create_staging_path(self) -> Path:
        """Return an unused path outside the sandbox's mounts, which is removed with the staged changes."""
        self._staging_paths.append(self.container.paths.generate_staging_path())
        return self._staging_paths[-1]

    def move_staged(self, path: Path, target: Path) -> None:
        """Rename the staging path `path` to `target`, which is also removed with the staged changes."""
        self._staging_paths.append(path.rename(target))

    async def reserve_storage(self, size_bytes: int) -> None:
        """Count `size_bytes` against the project's storage limit until the changes are committed or discarded."""
        await self._reservations.enter_async_context(
            self._quotas.reserve_storage(self.container.record.project, size_bytes)
        )

    async def stage_file(self, source: Path, filename: str, origin: str | None = None) -> str:
        """Stage a copy of `source`, unless the container has a file from `origin`. Return its workspace path."""
        files = self.container.files
        if origin:
            staged_files = (file for file in self._staged_files if file.origin == origin)
            if existing_file := next(staged_files, None) or await files.find_attached(origin):
                return existing_file.path
        await self.container.check_out()
        try:
            size_bytes = source.stat().st_size
            await self.reserve_storage(size_bytes)
            async with self._disk_reserve.reserve_space(size_bytes):
                staged_file = await files.stage_file(source, self.create_staging_path(), filename, origin)
        except FileNotFoundError:
            message = f"Container '{self.container.id}' or file '{filename}' was deleted during the copy."
            raise ApiError(message, status=404) from None
        self._staged_files.append(staged_file)
        return staged_file.path

    async def find_attachment(self, key: str) -> str | None:
        """Return the path at which a file was last attached. It may have been moved or deleted since."""
        attachments = (*await self.container.list_attachments(), *self.attachments)
        return next((attachment.path for attachment in reversed(attachments) if attachment.key == key), None)

    def record_attachment(self, key: str, path: str, is_in_input: bool) -> None:
        """Stage that the lease's response has attached a file."""
        last_call_id = self.container.record.last_call_id
        self.attachments.append(AttachmentRecord(key, path, is_in_input, self.response_id, last_call_id))

    async def commit(self, write: WriteCallback | None = None) -> list[FileRecord]:
        """Apply the staged changes with one database write, or through `write`. Return the staged files' records."""
        if not self.has_changes:
            records = await self._apply_changes(write)
        else:
            # Cancellation, as when a WebSocket closes, must not separate the write from the changes that follow it.
            task = asyncio.create_task(self._apply_changes(write))
            try:
                records = await asyncio.shield(task)
            finally:
                if not task.done():
                    await asyncio.wait([task])
        self.is_accepted = True
        return records

    def reject(self) -> None:
        """Record that the request was rejected after `commit`. A container that was created for it is then deleted."""
        self.is_accepted = False

    async def discard_staged(self) -> None:
        """Remove the staging paths, and release the reserved names and storage."""
        self.container.files.unstage_files(self._staged_files)
        paths, self._staging_paths, self._staged_files = self._staging_paths, [], []
        try:
            await self._reservations.aclose()
        finally:
            if paths:
                await asyncio.to_thread(remove_staged, paths)

    async def _apply_changes(self, write: WriteCallback | None) -> list[FileRecord]:
        container, record = self.container, self.container.record
        updates = {name: value for name, value in self.field_updates.items() if getattr(record, name) != value}

        if self.attachments:
            previous_attachments = await container.list_attachments()
            self.database_changes.append(build_attachment_insert(container.id, self.attachments))

        async def write_all(file_changes: Sequence[Change]) -> None:
            await container.update_record(updates, [*self.database_changes, *file_changes], write)

        has_directory_changes = bool(self._staging_paths)
        if has_directory_changes:
            await container.wait_for_backup()
        for callback in self.prepare_callbacks:
            await callback()
        needs_write = write or updates or self.database_changes or self._staged_files
        records = await container.files.commit_files(self._staged_files, write_all) if needs_write else []
        if self.attachments:
            previous_attachments += self.attachments
        for callback in self.commit_callbacks:
            await callback()
        if self._restart_reason:
            await container.stop_sandbox(self._restart_reason)
        # The reserved storage is released only after the snapshot, which is what counts the new files.
        async with self._reservations.pop_all():
            await self.discard_staged()
            # A turn that has waited for others commits a second time.
            self.field_updates, self.attachments, self.database_changes = {}, [], []
            self.prepare_callbacks, self.commit_callbacks, self._restart_reason = [], [], ""
            if has_directory_changes:
                await container.save_snapshot()
        return records


class ContextUpdate(NamedTuple):
    """Text for the model. Later turns pass `topics` back as `announced_topics`, so that nothing is repeated."""

    text: str
    topics: list[str]


class ContainerHook:
    """Adds one concern, such as network access or skills, to every container. Each method is optional."""

    async def validate_setup(self, project: str, setup: ContainerSetup, param_prefix: str) -> SetupStep | None:
        """Reject an invalid `setup` before a container is created, and return the step that stages it.

        `param_prefix` is the path of `setup` in the request, with a trailing dot.
        """
        return None

    async def prepare_reference(self, lease: ContainerLease) -> None:
        """Do the work of a `SetupStep` for a request that names the container by id, and so has no setup."""

    async def configure_sandbox(self, container: Container, spec: SandboxSpec) -> None:
        """Extend the `spec` of the sandbox that is about to start."""

    async def get_context_update(
        self, container: Container, announced_topics: Set[str], context_window: int | None
    ) -> ContextUpdate | None:
        """Return what the model needs to know and `announced_topics` does not cover."""
        return None

    async def delete_container_data(self, container_id: str) -> None:
        """Delete what the hook stores for a container that is being removed."""


def parse_memory_gib(memory_limit: MemoryLimit) -> int:
    return int(memory_limit.removesuffix("g"))

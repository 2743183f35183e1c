"""The entry point of the package: which container a request gets, and for how long it holds it."""

import logging
import time
from collections.abc import AsyncIterator, Sequence, Set
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import UNSET, json, structs
from sqlalchemy.exc import IntegrityError

from workshed.containers.branches import BranchService, History, build_missing_template_error
from workshed.containers.container import DEFAULT_MEMORY_LIMIT, Container, ContainerLease, SetupStep
from workshed.containers.files.disk_space import DiskReserve
from workshed.containers.files.sources import FileSources
from workshed.containers.hooks.network import get_network_policy
from workshed.containers.hooks.skills import list_skills
from workshed.containers.registry import ContainerRegistry, build_limit_error
from workshed.containers.settings import ContainerSettings
from workshed.containers.working_directory import WorkingDirectory
from workshed.limits.quotas import ProjectQuotas
from workshed.store.container_files import FileRecord
from workshed.store.containers import ContainerRecord
from workshed.store.database import FencedError
from workshed.store.snapshot_objects import Digest
from workshed.store.snapshot_references import END, START
from workshed.wire.errors import ApiError, build_not_found_error
from workshed.wire.ids import generate_id
from workshed.wire.resources import (
    ContainerExpiry,
    ContainerObject,
    ContainerRequest,
    ContainersQuery,
    Page,
    build_page,
)
from workshed.wire.tools import ContainerSetup

logger = logging.getLogger(__name__)


class ContainerService:
    """Implements the containers API, and leases containers to runs.

    Each `lease_*` method is a context manager that holds the container until it exits. Its `param` is the request
    parameter that errors name. Any lookup may raise `NotOwnerError`.
    """

    def __init__(
        self,
        settings: ContainerSettings,
        registry: ContainerRegistry,
        branches: BranchService,
        files: FileSources,
        quotas: ProjectQuotas,
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._branches = branches
        self._store = registry.store
        self._hooks = registry.hooks
        self._files = files
        self._quotas = quotas
        self.disk_reserve = DiskReserve(registry.directory, settings.min_free_mib)

    # The containers API

    async def create_container(self, project: str, request: ContainerRequest) -> Container:
        steps = await self._validate_setup(project, request, "")
        async with AsyncExitStack() as stack:
            if template := await self._open_template(project, request, stack):
                steps.insert(0, template)
            expiry = request.expires_after
            container = await self._create_empty(
                project=project,
                name=request.name,
                automatic=False,
                memory_limit=request.memory_limit or DEFAULT_MEMORY_LIMIT,
                idle_seconds=expiry.minutes * 60 if expiry else self._settings.delete_after_seconds,
                has_user_expiry=expiry is not None,
                labels=json.encode(request.metadata) if request.metadata else None,
            )
            async with self._open_lease(container, steps, is_new=True) as lease:
                await lease.commit()
        return container

    async def get_container(self, project: str, id: str) -> ContainerObject:
        """Retrieve a container, which counts as use unless it has expired."""
        container = await self._require_container(project, id, None, allows_expired=True)
        if not container.is_expired:
            await self._registry.record_use(container)
        return build_container_object(container.record, container.is_expired)

    async def list_containers(self, project: str, query: ContainersQuery) -> Page[ContainerObject]:
        records = await self._store.list_page(project, query)
        return build_page([build_container_object(record, record.expired) for record in records], query.limit)

    async def promote_container(self, container: Container, is_saved: bool = True) -> None:
        """Make a provisional container an ordinary one, or raise a 429 at `limits.containers`.

        Without `is_saved`, the caller saves the record.
        """
        if (record := container.record).is_provisional:
            max_count = self._quotas.get_limits(record.project).containers
            if max_count is not None and not await self._store.promote(record, max_count):
                raise build_limit_error(record.project, max_count)
            record.is_provisional = False
            if is_saved:
                await container.update_record({"is_provisional": False}, [], None)

    async def delete_if_unneeded(self, project: str, id: str) -> None:
        """Delete a container that has run no command, if its last response has been deleted."""
        await self._registry.remove_if_unneeded(project, id)

    async def delete_container(self, project: str, id: str) -> None:
        await self._registry.delete_by_id(project, id)

    @asynccontextmanager
    async def pin_container(self, project: str, id: str, param: str | None = None) -> AsyncIterator[Container]:
        """Keep a container open while its files are accessed. Unlike a lease, a pin does not make other runs branch."""
        async with self._registry.pin_container(await self._require_container(project, id, param)) as container:
            yield container

    async def add_file(self, container: Container, source: Path, filename: str, origin: str | None) -> FileRecord:
        """Copy `source` into a pinned container, unless it has a file from `origin`."""
        if origin and (existing_file := await container.files.find_attached(origin)):
            return existing_file
        await self.promote_container(container)
        # The caller's pin holds the container, so this lease only stages the file.
        lease = ContainerLease(container, self._quotas, self.disk_reserve)
        try:
            await lease.stage_file(source, filename, origin)
            records = await lease.commit()
        finally:
            await lease.discard_staged()
        # Nothing was staged if another request attached the file first.
        return records[0] if records else await self.add_file(container, source, filename, origin)

    # Leases

    @asynccontextmanager
    async def lease_container(self, project: str, id: str, param: str) -> AsyncIterator[ContainerLease]:
        """Lease a container as it is."""
        async with self._open_lease(await self._require_container(project, id, param)) as lease:
            yield lease

    @asynccontextmanager
    async def lease_reference(
        self, project: str, id: str, param: str, response_id: str = ""
    ) -> AsyncIterator[ContainerLease]:
        """Lease the container of a `container_reference`."""
        steps = [hook.prepare_reference for hook in self._hooks]
        async with self._open_lease(await self._require_container(project, id, param), steps, response_id) as lease:
            yield lease

    @asynccontextmanager
    async def lease_automatic(
        self, project: str, setup: ContainerSetup, history: History, is_temporary: bool, param: str, response_id: str
    ) -> AsyncIterator[ContainerLease]:
        """Lease a container for `container_auto`: the one that `history` used, a branch of that one, or a new one."""
        steps = await self._validate_setup(project, setup, f"{param}.")
        async with AsyncExitStack() as source_pin:
            while True:
                previous = await self._find_previous(project, history, source_pin)
                if previous and await self._can_continue(previous, history):
                    steps[:0] = [
                        partial(self._branches.stage_continuation, history, not is_temporary),
                        partial(_stage_record_updates, setup, history.conversation_id),
                    ]
                    acquisition = self._open_lease(previous, steps, response_id)
                    break
                point = await self._branches.find_branch_point(previous, history, param) if previous else None
                try:
                    container = await self._create_automatic(project, setup, history, is_temporary, previous)
                except IntegrityError:
                    # Another turn has just created the conversation's container.
                    continue
                if point:
                    steps.insert(0, partial(self._branches.start_branch, point, param))
                acquisition = self._open_lease(container, steps, response_id, is_new=True, source=previous)
                break
            async with acquisition as lease:
                # The source is read only until the commit, and the lease may last much longer.
                lease.commit_callbacks.append(source_pin.aclose)
                yield lease

    @asynccontextmanager
    async def lease_for_resume(
        self, project: str, id: str, setup: ContainerSetup | None, param: str, response_id: str
    ) -> AsyncIterator[ContainerLease]:
        """Lease the container of an interrupted run. It keeps its files and skills, and gets only its secrets again."""
        network_setup = setup and ContainerSetup(network_policy=setup.network_policy)
        steps = await self._validate_setup(project, network_setup, f"{param}.") if network_setup else []
        async with self._open_lease(await self._require_container(project, id, param), steps, response_id) as lease:
            lease.start_snapshot = await self._branches.find_snapshot(project, response_id, START)
            yield lease

    async def reapply_setup(self, container: Container, setup: ContainerSetup, param: str) -> None:
        """Give a leased container the settings of `setup` again, since earlier turns may have changed them."""
        record = container.record
        steps = await self._validate_setup(record.project, structs.replace(setup, file_ids=None), f"{param}.")
        lease = ContainerLease(container, self._quotas, self.disk_reserve)
        try:
            await _stage_record_updates(setup, record.conversation_id, lease)
            for step in steps:
                await step(lease)
            await lease.commit()
        finally:
            await lease.discard_staged()

    def extend_retention(self, lease: ContainerLease, conversation_id: str | None) -> None:
        """Stage that a stored response or a conversation uses the container, so that it lasts as long as they do."""
        container = lease.container
        if container.record.automatic:
            idle_seconds = max(container.record.idle_seconds, self._settings.delete_after_seconds)
            lease.field_updates |= {"is_temporary": False, "idle_seconds": idle_seconds}
        if conversation_id and conversation_id != container.linked_conversation_id:

            async def cache_link() -> None:
                container.linked_conversation_id = conversation_id

            lease.database_changes += self._store.build_conversation_link(container.id, conversation_id)
            lease.commit_callbacks.append(cache_link)

    # Maintenance, which does not count as use

    def list_running(self) -> list[Container]:
        return self._registry.list_running()

    async def find_running(self, project: str, id: str) -> Container | None:
        """Return the container if its sandbox is running."""
        container = await self._registry.open_container(project, id, needs_files=False)
        return container if container and container.has_running_sandbox else None

    async def find_directory(self, project: str, id: str) -> WorkingDirectory | None:
        """Return the files of a container, unless they have been deleted."""
        container = await self._registry.open_container(project, id, needs_files=False)
        return container.directory if container and not container.record.expired else None

    async def save_after_crash(self, project: str, id: str, call_ids: Set[str]) -> tuple[Container, Digest] | None:
        """Return a snapshot of the files that an interrupted run left, unless a call of another run has followed."""
        # Another replica may own the container by now. The run must end even so.
        with suppress(ApiError):
            async with self.pin_container(project, id) as container:
                is_last_run = not call_ids or container.record.last_call_id in call_ids
                if is_last_run and (snapshot := await container.save_snapshot()) is not None:
                    return container, snapshot
        return None

    async def begin_shutdown(self) -> None:
        await self._registry.begin_shutdown()

    async def _require_container(
        self, project: str, id: str, param: str | None, allows_expired: bool = False
    ) -> Container:
        container = await self._registry.open_container(project, id, needs_files=not allows_expired)
        if container is None:
            raise build_not_found_error("Container", id, param)
        if container.is_expired and not allows_expired:
            raise ApiError("Container is expired.", param=param, code="container_expired")
        return container

    async def _find_previous(self, project: str, history: History, pins: AsyncExitStack) -> Container | None:
        """Return the container of the history's conversation, or else the one that it last used. Pin it in `pins`."""
        conversation_id = history.conversation_id
        id = await self._store.find_conversation_container(conversation_id) if conversation_id else None
        id = id or history.container_id
        return await self._pin_if_available(project, id, pins) if id else None

    async def _pin_if_available(self, project: str, id: str, pins: AsyncExitStack) -> Container | None:
        container = await self._registry.open_container(project, id)
        if container is None or container.is_expired:
            return None
        return await pins.enter_async_context(self._registry.pin_container(container))

    async def _can_continue(self, container: Container, history: History) -> bool:
        """Return whether `history` gets `container` itself, and not a branch."""
        if container.record.conversation_id:
            return container.record.conversation_id == history.conversation_id
        is_at_head = container.record.automatic and await self._branches.is_at_head(container, history)
        # These may have changed during the query.
        return is_at_head and not container.lease_count and container.record.last_call_id == history.last_call_id

    async def _open_template(self, project: str, request: ContainerRequest, pins: AsyncExitStack) -> SetupStep | None:
        """Return the step that gives a new container the files of `from_response` or `from_container`."""
        if request.from_response is not None:
            param = "from_response"
            source_id = await self._branches.find_response_container(project, request.from_response, param)
            source = await self._pin_if_available(project, source_id, pins)
            snapshot = await self._branches.find_snapshot(project, request.from_response, END)
        elif request.from_container is not None:
            param = "from_container"
            source = await pins.enter_async_context(self.pin_container(project, request.from_container, param))
            snapshot = await source.capture_files()
        else:
            return None
        if source is None or snapshot is None:
            raise build_missing_template_error(param)

        async def assign_files(lease: ContainerLease) -> None:
            if not await lease.container.directory.initialize_from(snapshot):
                raise build_missing_template_error(param)
            await lease.container.files.inherit_records(source.files)

        return assign_files

    @asynccontextmanager
    async def _open_lease(
        self,
        container: Container,
        steps: Sequence[SetupStep] = (),
        response_id: str = "",
        is_new: bool = False,
        source: Container | None = None,
    ) -> AsyncIterator[ContainerLease]:
        """Hold `container` during the block, with `steps` staged. This is the only way to hold one."""
        lease = ContainerLease(container, self._quotas, self.disk_reserve, is_new, source)
        lease.response_id = response_id
        container.lease_count += 1
        container.write_trackers.add_tracker(lease.write_tracker)
        try:
            if not (is_new or container.record.is_provisional):
                await container.check_out()
            for step in steps:
                await step(lease)
            yield lease
        finally:
            container.write_trackers.finish_tracker(lease.write_tracker, response_id)
            try:
                await lease.discard_staged()
                if not (lease.is_container_abandoned or container.is_removed):
                    await _save_end_snapshot(lease)
            finally:
                await self._release_container(container, lease.is_container_abandoned)

    async def _release_container(self, container: Container, is_abandoned: bool) -> None:
        container.lease_count -= 1
        if not container.lease_count:
            container.reserved_memory_gib = 0
        async with self._registry.pin_container(container):
            # A later turn of its conversation may have leased it.
            if is_abandoned and not container.lease_count:
                with suppress(FencedError):
                    await self._registry.remove_container(container)
        await self._registry.enforce_max_awake()

    async def _validate_setup(self, project: str, setup: ContainerSetup, param_prefix: str) -> list[SetupStep]:
        """Reject an invalid `setup` before any container is created, and return the steps that stage it."""

        async def stage_files(lease: ContainerLease) -> None:
            for id in setup.file_ids or ():
                # Clients send the same tools with every turn, also after the file or its upload has been deleted.
                if await lease.find_attachment(id) is None:
                    upload = await self._files.get(project, id, f"{param_prefix}file_ids")
                    async with self._files.open_path(project, upload) as source:
                        path = await lease.stage_file(source, upload.filename, id)
                    lease.record_attachment(id, path, is_in_input=False)

        hook_steps = [await hook.validate_setup(project, setup, param_prefix) for hook in self._hooks]
        return [*filter(None, hook_steps), stage_files]

    async def _create_automatic(
        self, project: str, setup: ContainerSetup, history: History, is_temporary: bool, source: Container | None
    ) -> Container:
        settings = self._settings
        return await self._create_empty(
            project=project,
            name="automatic",
            automatic=True,
            memory_limit=setup.memory_limit or (source.record.memory_limit if source else DEFAULT_MEMORY_LIMIT),
            idle_seconds=settings.delete_unstored_after_seconds if is_temporary else settings.delete_after_seconds,
            is_temporary=is_temporary,
            is_provisional=True,
            last_call_id=history.last_call_id,
            conversation_id=history.conversation_id,
        )

    async def _create_empty(self, **fields: Any) -> Container:
        now = int(time.time())
        record = ContainerRecord(id=generate_id("cntr_"), created_at=now, last_active_at=now, **fields)
        max_count = None if record.is_provisional else self._quotas.get_limits(record.project).containers
        return await self._registry.create_container(record, max_count)


async def _stage_record_updates(setup: ContainerSetup, conversation_id: str | None, lease: ContainerLease) -> None:
    """Stage what a later turn changes in the record of its container."""
    lease.field_updates["conversation_id"] = conversation_id
    if setup.memory_limit and setup.memory_limit != lease.container.record.memory_limit:
        lease.field_updates["memory_limit"] = setup.memory_limit
        lease.stage_restart("Its memory limit changed.")


async def _save_end_snapshot(lease: ContainerLease) -> None:
    """Set `lease.end_snapshot`, before another run can continue in the container. A failure leaves it None."""
    try:
        lease.end_snapshot = await lease.container.save_snapshot()
    except ApiError as error:
        logger.warning("The files of container %s have no snapshot: %s", lease.container.id, error)


def build_container_object(record: ContainerRecord, is_expired: bool = False) -> ContainerObject:
    return ContainerObject(
        id=record.id,
        name=record.name,
        status="expired" if is_expired else "running",
        created_at=record.created_at,
        last_active_at=record.last_active_at,
        expires_after=ContainerExpiry(max(1, record.idle_seconds // 60)),
        memory_limit=record.memory_limit,
        network_policy=get_network_policy(record),
        skills=list_skills(record),
        metadata=json.decode(record.labels) if record.labels else UNSET,
    )

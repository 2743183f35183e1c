"""The `memory_gib` limit: the total of the memory limits of a project's running sandboxes, on all replicas."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakSet

from workshed.containers.container import (
    DEFAULT_MEMORY_LIMIT,
    Container,
    ContainerHook,
    ContainerLease,
    SetupStep,
    parse_memory_gib,
)
from workshed.limits.quotas import ProjectQuotas, create_quota_error
from workshed.sandbox.base import SandboxSpec
from workshed.store.replicas import POLL_SECONDS
from workshed.store.reservations import MemoryReservations
from workshed.wire.errors import ApiError
from workshed.wire.tools import ContainerSetup

SYNC_INTERVAL_SECONDS = 0.5
REMOTE_TIMEOUT_SECONDS = 3


class MemoryQuotaHook(ContainerHook):
    """Enforces `limits.memory_gib`, stopping idle sandboxes if needed. `reservations` is None without replicas."""

    def __init__(self, quotas: ProjectQuotas, reservations: MemoryReservations | None) -> None:
        self._quotas = quotas
        self._reservations = reservations
        self._containers: WeakSet[Container] = WeakSet()

    async def validate_setup(self, project: str, setup: ContainerSetup, param_prefix: str) -> SetupStep:
        limit_gib = self._quotas.get_limits(project).memory_gib
        memory_limit = setup.memory_limit or DEFAULT_MEMORY_LIMIT
        if limit_gib is not None and parse_memory_gib(memory_limit) > limit_gib:
            message = f"The memory_limit '{memory_limit}' exceeds limits.memory_gib ({limit_gib} GiB) of '{project}'."
            raise ApiError(message, param=f"{param_prefix}memory_limit")
        return self.prepare_reference

    async def prepare_reference(self, lease: ContainerLease) -> None:
        """Reject the request now if its sandbox could not start, so that it does not change the container first."""
        container, record = lease.container, lease.container.record
        if lease.is_new or self._quotas.get_limits(record.project).memory_gib is None:
            return
        size_gib = parse_memory_gib(lease.field_updates.get("memory_limit", record.memory_limit))
        self._check_fits_beside_leased(container, size_gib)

        async def reserve_if_changed() -> None:
            if lease.has_changes:
                await self._reserve_memory(container, size_gib)

        lease.prepare_callbacks.append(reserve_if_changed)

    async def configure_sandbox(self, container: Container, spec: SandboxSpec) -> None:
        await self._reserve_memory(container, parse_memory_gib(container.record.memory_limit))

    async def _reserve_memory(self, container: Container, size_gib: int) -> None:
        """Reserve `size_gib` while `container` is leased or its sandbox is running, or raise a 429."""
        project = container.record.project
        if (limit_gib := self._quotas.get_limits(project).memory_gib) is None:
            return
        previous_gib = container.reserved_memory_gib
        if _get_size_gib(container) >= size_gib:
            container.reserved_memory_gib = max(previous_gib, size_gib)
            return
        while True:
            self._check_fits_beside_leased(container, size_gib)
            others = (other for other in self._list_running(project) if other is not container)
            if _sum_gib(others) + size_gib <= limit_gib:
                self._containers.add(container)
                container.reserved_memory_gib = size_gib
                is_reserved = False
                try:
                    if is_reserved := await self._save_reservations(project, limit_gib):
                        return
                finally:
                    if not is_reserved:
                        container.reserved_memory_gib = previous_gib
            if not (await self._stop_idle_sandbox(project) or await self._request_remote_stop(project)):
                raise _create_limit_error(project, limit_gib, size_gib)

    async def sync_reservations(self) -> None:
        """Release the reservations of stopped sandboxes, and answer the requests of other replicas."""
        assert self._reservations
        rows = await self._reservations.list_local()
        for project in {row.project for row in rows} | {container.record.project for container in self._containers}:
            is_requested = any(row.is_requested for row in rows if row.project == project)
            if is_requested:
                await self._stop_idle_sandbox(project)
            sizes_gib = {row.container_id: row.size_gib for row in rows if row.project == project}
            if is_requested or sizes_gib != self._get_sizes_gib(project):
                await self._save_reservations(project, None)

    def _list_running(self, project: str) -> list[Container]:
        in_project = (container for container in self._containers if container.record.project == project)
        return [container for container in in_project if _get_size_gib(container)]

    def _get_sizes_gib(self, project: str) -> dict[str, int]:
        return {container.id: _get_size_gib(container) for container in self._list_running(project)}

    def _check_fits_beside_leased(self, container: Container, size_gib: int) -> None:
        """Raise if `size_gib` does not fit beside the local sandboxes that requests are using."""
        project = container.record.project
        limit_gib = self._quotas.get_limits(project).memory_gib
        leased = (other for other in self._list_running(project) if other.lease_count and other is not container)
        if limit_gib is not None and _sum_gib(leased) + size_gib > limit_gib:
            raise _create_limit_error(project, limit_gib, size_gib)

    async def _save_reservations(self, project: str, limit_gib: int | None) -> bool:
        """Publish the local reservations to other replicas. Return False if the total would exceed `limit_gib`."""
        sizes_gib = self._get_sizes_gib(project)
        return not self._reservations or await self._reservations.replace_local(project, sizes_gib, limit_gib)

    async def _stop_idle_sandbox(self, project: str) -> bool:
        """Stop one idle local sandbox. Return False if there is none."""
        idle = [
            container
            for container in self._list_running(project)
            if container.has_running_sandbox and not container.lease_count
        ]
        if idle:
            await min(idle, key=Container.get_eviction_rank).stop_sandbox("Another container needed its memory.")
        return bool(idle)

    async def _request_remote_stop(self, project: str) -> bool:
        """Ask the other replicas to stop an idle sandbox. Return whether any memory was released."""
        if not (reservations := self._reservations):
            return False
        rows = await reservations.list_remote(project)
        reserved_ids = {row.container_id for row in rows}
        await reservations.request_remote_release(project)
        with suppress(TimeoutError):
            async with asyncio.timeout(REMOTE_TIMEOUT_SECONDS):
                while (rows := await reservations.list_remote(project)) and any(row.is_requested for row in rows):
                    await asyncio.sleep(POLL_SECONDS)
        return bool(reserved_ids - {row.container_id for row in rows})


def _get_size_gib(container: Container) -> int:
    return max(
        container.reserved_memory_gib,
        parse_memory_gib(container.record.memory_limit) if container.has_running_sandbox else 0,
    )


def _sum_gib(containers: Iterable[Container]) -> int:
    return sum(map(_get_size_gib, containers))


def _create_limit_error(project: str, limit_gib: int, size_gib: int) -> ApiError:
    return create_quota_error(
        f"Project '{project}' has reached limits.memory_gib ({limit_gib} GiB): its containers that are in use leave "
        f"less than the {size_gib} GiB that this one needs."
    )

"""The limits on a project's runs: `concurrent_runs`, and its share of the background slots and queue."""

import asyncio
import logging
from collections import Counter, deque
from contextlib import AsyncExitStack

from workshed.agent.settings import AgentSettings
from workshed.limits.quotas import ProjectQuotas
from workshed.limits.rate import build_limit_error
from workshed.store.limits import RunLeaseStore
from workshed.store.stores import Stores
from workshed.wire.errors import ApiError
from workshed.wire.ids import generate_id

RETRY_AFTER_SECONDS = 5
MAX_HEADROOM = 32

logger = logging.getLogger(__name__)


class FairPool:
    """A count of units that projects share. The more a project holds, the more it must leave free for the others.

    Of 64 units, successive projects can take 58, 3, 2 and 1. A pool of fewer than 5 keeps none free.
    """

    def __init__(self, size: int) -> None:
        self.free_count = size
        self.held_counts: Counter[str] = Counter()
        self._headroom = min((size + 5) // 10, MAX_HEADROOM)

    def can_take(self, project: str) -> bool:
        return self.free_count > min(self.held_counts[project], self._headroom)

    def add_units(self, project: str, count: int) -> None:
        self.held_counts[project] += count
        self.free_count -= count


class BackgroundSlots:
    """A semaphore over a `FairPool`. A released slot goes to the waiting project that holds the fewest."""

    def __init__(self, size: int) -> None:
        self._pool = FairPool(size)
        self._waiters: dict[str, deque[asyncio.Future[None]]] = {}

    async def acquire(self, project: str) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(project, deque()).append(waiter)
        self._grant_slots()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release(project)
            raise

    def release(self, project: str) -> None:
        self._pool.add_units(project, -1)
        self._grant_slots()

    def _grant_slots(self) -> None:
        while self._waiters:
            project = min(self._waiters, key=self._pool.held_counts.__getitem__)
            if not self._pool.can_take(project):
                return
            # Reinserting the project moves it to the end, so that ties are broken round-robin.
            waiters = self._waiters.pop(project)
            if not (waiter := waiters.popleft()).cancelled():
                self._pool.add_units(project, 1)
                waiter.set_result(None)
            if waiters:
                self._waiters[project] = waiters


class RunLimits:
    """Counts each project's runs. With a shared database, a lease row per run makes the limit span replicas."""

    def __init__(self, settings: AgentSettings, quotas: ProjectQuotas, stores: Stores) -> None:
        self.slots = BackgroundSlots(settings.max_background)
        self._settings = settings
        self._quotas = quotas
        self._background_runs = FairPool(settings.max_background + settings.max_queued)
        self._run_counts: Counter[str] = Counter()
        self._is_shared = stores.database.is_shared
        self._leases = RunLeaseStore(stores.database, stores.replicas)
        self._lease_ids: set[str] = set()
        # This replica's previous process may have left leases behind.
        self._has_stale_leases = self._is_shared

    async def reserve_run(
        self, resources: AsyncExitStack, project: str, is_background: bool, is_resumed: bool = False
    ) -> None:
        """Count a run until `resources` is closed, or raise a 429. No limit refuses a resumed run."""
        max_runs = self._quotas.get_limits(project).concurrent_runs
        if not is_resumed:
            self._check_local_limits(project, is_background, max_runs)
        self._count_run(project, is_background, 1)
        resources.callback(self._count_run, project, is_background, -1)
        if self._is_shared and max_runs is not None:
            self._lease_ids.add(lease_id := generate_id("lease_"))
            resources.push_async_callback(self._release_lease, lease_id)
            if not await self._leases.acquire_lease(project, lease_id, None if is_resumed else max_runs):
                self._lease_ids.remove(lease_id)
                raise _build_concurrency_error(project, max_runs)

    async def sweep_leases(self) -> None:
        """Delete this replica's leases that belong to none of its runs."""
        if not self._has_stale_leases:
            return
        if stale_ids := await self._leases.list_local_leases() - self._lease_ids:
            await self._leases.release_leases(stale_ids)
        else:
            self._has_stale_leases = False

    def _check_local_limits(self, project: str, is_background: bool, max_runs: int | None) -> None:
        if is_background and not self._background_runs.can_take(project):
            raise ApiError(
                f"Project '{project}' has {self._background_runs.held_counts[project]} unfinished background "
                f"responses, which is its share of agent.max_background ({self._settings.max_background}) and "
                f"agent.max_queued ({self._settings.max_queued}). Retry after {RETRY_AFTER_SECONDS} seconds.",
                code="rate_limit_exceeded",
                status=429,
                headers={"retry-after": str(RETRY_AFTER_SECONDS)},
            )
        if max_runs is not None and self._run_counts[project] >= max_runs:
            raise _build_concurrency_error(project, max_runs)

    async def _release_lease(self, lease_id: str) -> None:
        """Delete the lease, if it was granted. After an error, `sweep_leases` deletes it."""
        if lease_id not in self._lease_ids:
            return
        self._lease_ids.remove(lease_id)
        try:
            await self._leases.release_leases([lease_id])
        except Exception as error:
            self._has_stale_leases = True
            logger.error("Run lease %s could not be released: %s", lease_id, error)

    def _count_run(self, project: str, is_background: bool, change: int) -> None:
        self._run_counts[project] += change
        if is_background:
            self._background_runs.add_units(project, change)


def _build_concurrency_error(project: str, max_runs: int) -> ApiError:
    return build_limit_error(project, "limits.concurrent_runs", max_runs, RETRY_AFTER_SECONDS)

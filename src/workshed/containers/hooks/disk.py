"""Keeps containers from filling the disk. File system quotas need privileges, so this polls instead.

Free space is cheap to read and is polled often. Directories are expensive to measure, and are measured only when free
space has changed. Only growth stops a sandbox, so a container over its limit can still delete its files.
"""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

from workshed.containers.container import Container, ContainerHook
from workshed.containers.files.disk_space import get_free_bytes, measure_disk_usage
from workshed.containers.settings import ContainerSettings
from workshed.sandbox.base import SandboxSpec

MIB = 2**20
POLL_SECONDS = 0.1
# Smaller growth is ignored, since it may be only the spooled output of a command.
GROWTH_TOLERANCE_BYTES = MIB
MEASURE_INTERVAL_BYTES = 128 * MIB
MEASURE_BATCH_SIZE = 32
# Longer than the start of a sandbox can take.
START_TIMEOUT_SECONDS = 120

LIMIT_EXCEEDED_MESSAGE = "The container's files exceed its limit of {} MiB. Delete some before writing more."
DISK_NEARLY_FULL_MESSAGE = "The server's disk is nearly full. Delete files before writing more."

logger = logging.getLogger(__name__)


@dataclass
class _MonitoredContainer:
    container: Container
    started_at: float = field(default_factory=time.monotonic)
    usage_bytes: int | None = None


class DiskWatchdog(ContainerHook):
    """Monitors each container from the start of its sandbox. It does not poll while no sandbox is running."""

    def __init__(self, settings: ContainerSettings, directory: Path) -> None:
        self._limit_bytes = settings.max_disk_mib * MIB
        self._min_free_bytes = settings.min_free_mib * MIB
        self._directory = directory
        self._monitored: dict[str, _MonitoredContainer] = {}
        self._task: asyncio.Task[None] | None = None
        # One thread reads the free space and one measures. Requests cannot occupy either.
        self._threads = ThreadPoolExecutor(2, "disk-watchdog")
        self._stop_tasks: set[asyncio.Task[None]] = set()

    async def configure_sandbox(self, container: Container, spec: SandboxSpec) -> None:
        self._monitored[container.id] = _MonitoredContainer(container)
        if self._task is None or self._task.done():
            # The task outlives the request that starts it, and must not log under that request's id.
            self._task = asyncio.create_task(self._monitor_disk(), context=Context())

    async def close(self) -> None:
        self._monitored.clear()
        if self._task:
            await self._task
        await asyncio.gather(*self._stop_tasks, return_exceptions=True)
        self._threads.shutdown()

    async def _monitor_disk(self) -> None:
        loop = asyncio.get_running_loop()
        sample = await loop.run_in_executor(self._threads, get_free_bytes, self._directory)
        peak_free_bytes, changed_bytes = min(sample), 0
        measure_task: asyncio.Task[None] | None = None
        while self._monitored:
            await asyncio.sleep(POLL_SECONDS)
            previous_sample, sample = sample, await loop.run_in_executor(self._threads, get_free_bytes, self._directory)
            changed_bytes += max(abs(new - old) for new, old in zip(sample, previous_sample, strict=True))
            free_bytes = min(sample)
            peak_free_bytes = max(peak_free_bytes, free_bytes)
            is_disk_low = free_bytes < self._min_free_bytes
            threshold_bytes = (
                GROWTH_TOLERANCE_BYTES if is_disk_low else min(MEASURE_INTERVAL_BYTES, self._limit_bytes // 4)
            )
            if changed_bytes >= threshold_bytes and (measure_task is None or measure_task.done()):
                changed_bytes, measure_task = 0, asyncio.create_task(self._measure_containers(is_disk_low))
            # A fallback: `du` may be too slow, and misses deleted open files and unreadable directories.
            if free_bytes < min(self._min_free_bytes, peak_free_bytes) // 2:
                peak_free_bytes = free_bytes
                for entry in self._list_running():
                    self._schedule_stop(entry.container, DISK_NEARLY_FULL_MESSAGE)
            self._drop_stopped()
        if measure_task:
            await measure_task

    async def _measure_containers(self, is_disk_low: bool) -> None:
        loop = asyncio.get_running_loop()
        entries = sorted(self._list_running(), key=lambda entry: -entry.container.record.last_active_at)
        for group in batched(entries, MEASURE_BATCH_SIZE, strict=False):
            batch = {entry.container.paths.root: entry for entry in group}
            usage_by_directory = await loop.run_in_executor(self._threads, measure_disk_usage, list(batch))
            for directory, usage_bytes in usage_by_directory.items():
                self._check_usage(batch[directory], usage_bytes, is_disk_low)

    def _check_usage(self, entry: _MonitoredContainer, usage_bytes: int, is_disk_low: bool) -> None:
        """Stop the sandbox if its usage grew while it is over its limit or the disk is low."""
        if entry.usage_bytes is None or usage_bytes < entry.usage_bytes:
            entry.usage_bytes = usage_bytes
        elif usage_bytes > entry.usage_bytes + GROWTH_TOLERANCE_BYTES:
            entry.usage_bytes = usage_bytes
            if usage_bytes > self._limit_bytes:
                self._schedule_stop(entry.container, LIMIT_EXCEEDED_MESSAGE.format(self._limit_bytes // MIB))
            elif is_disk_low:
                self._schedule_stop(entry.container, DISK_NEARLY_FULL_MESSAGE)

    def _list_running(self) -> list[_MonitoredContainer]:
        return [entry for entry in self._monitored.values() if entry.container.has_running_sandbox]

    def _drop_stopped(self) -> None:
        cutoff = time.monotonic() - START_TIMEOUT_SECONDS
        for id, entry in list(self._monitored.items()):
            if entry.container.is_removed or (entry.started_at < cutoff and not entry.container.has_running_sandbox):
                del self._monitored[id]

    def _schedule_stop(self, container: Container, reason: str) -> None:
        """Stop a sandbox without waiting: its processes end at once, but its clean-up queues for a project's thread."""
        logger.warning("Stopping container %s: %s", container.id, reason)
        self._stop_tasks.add(task := asyncio.create_task(container.stop_sandbox(reason)))
        task.add_done_callback(self._stop_tasks.discard)

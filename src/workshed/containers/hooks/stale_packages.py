"""Tells the model which of its packages no longer load, after the container's Python version has changed."""

import asyncio
import os
import shlex
from collections.abc import Set
from contextlib import suppress
from weakref import WeakSet

from workshed.containers.container import Container, ContainerHook, ContextUpdate
from workshed.containers.files.paths import ContainerPaths
from workshed.containers.workspace_summary import escape_untrusted_text
from workshed.sandbox.base import GUEST_RUNNER, HOME, WORKSPACE, ExecRequest

SCAN_COMMAND = shlex.join([GUEST_RUNNER, "stale_packages", WORKSPACE, HOME])
SCAN_TIMEOUT_MS = 5000
MAX_REPORT_LENGTH = 3000
# In the container's root: the Python version under which a scan last found nothing.
CHECKED_VERSION_FILE = "python-version"


class StalePackagesHook(ContainerHook):
    """Scans a container for stale packages, at most once per Python version if it finds none."""

    def __init__(self) -> None:
        # The Python version that the first scan reported. It changes only with a restart.
        self._version: str | None = None
        self._checked_containers: WeakSet[Container] = WeakSet()

    async def get_context_update(
        self, container: Container, announced_topics: Set[str], context_window: int | None
    ) -> ContextUpdate | None:
        if container.record.is_provisional and not container.directory.is_checked_out:
            # A scan would check out a branch that may never run a command. Its next turn is scanned.
            return None
        if container in self._checked_containers or _format_topic(self._version) in announced_topics:
            return None
        if await self._needs_scan(container) and (report := await self._scan_packages(container)):
            topic = _format_topic(self._version)
            heading = f"python3 is now {self._version}, so these packages no longer load. Install those you need again."
            text = escape_untrusted_text(f"{heading}\n{report}")
            return None if topic in announced_topics else ContextUpdate(text, [topic])
        self._checked_containers.add(container)
        return None

    async def _needs_scan(self, container: Container) -> bool:
        # A container in which no model has run a command may still have been filled through `exec`.
        with suppress(OSError), os.scandir(container.paths.root / "home") as home_entries:
            if container.record.last_call_id is None and next(home_entries, None) is None:
                return False
        return self._version is None or await asyncio.to_thread(_read_version, container.paths) != self._version

    async def _scan_packages(self, container: Container) -> str:
        request = ExecRequest(
            [SCAN_COMMAND], name="packages", timeout_ms=SCAN_TIMEOUT_MS, max_output_length=MAX_REPORT_LENGTH
        )
        [result] = await container.run_commands(request)
        if result.exit_code != 0:
            return ""
        version, _, report = result.stdout.strip().partition("\n")
        self._version = version
        if not report:
            with suppress(OSError):
                await asyncio.to_thread((container.paths.root / CHECKED_VERSION_FILE).write_text, version)
        return report


def _read_version(paths: ContainerPaths) -> str | None:
    with suppress(OSError):
        return (paths.root / CHECKED_VERSION_FILE).read_text()
    return None


def _format_topic(version: str | None) -> str:
    return f"/python-{version}"

"""Helpers for tests that use a `SandboxBackend` directly, with no server."""

import asyncio
import itertools
import os
import shlex

from tests.support.server import CACHE
from workshed.containers.files.paths import ContainerPaths
from workshed.sandbox.backends.bubblewrap.backend import BubblewrapBackend
from workshed.sandbox.base import ExecRequest, SandboxSpec
from workshed.sandbox.settings import SandboxSettings

MAX_PROCESSES = 48
MAX_FILE_MIB = 200

_container_numbers = itertools.count()


def build_settings(**fields):
    return SandboxSettings(max_processes=MAX_PROCESSES, max_file_mib=MAX_FILE_MIB, **fields)


def create_bubblewrap_backend(use_cgroups):
    return BubblewrapBackend(build_settings(cgroups=use_cgroups), CACHE)


def build_python_command(code):
    return f"python3 -S -c {shlex.quote(code)}"


class RecordingListener:
    """An `OutputListener` that records the streamed stdout, and which commands have finished."""

    def __init__(self):
        self.stdout = ""
        self.result_indexes = []
        self.output_received = asyncio.Event()

    def on_output(self, index, stdout, stderr):
        self.stdout += stdout
        self.output_received.set()

    def on_result(self, index, result):
        self.result_indexes.append(index)


class SandboxHarness:
    """A container's directories, and the `Sandbox` that `start` sets as `instance`. Calling it runs one command."""

    def __init__(self, backend, parent_directory, **spec_fields):
        self.owner = f"test-{os.getpid()}-{next(_container_numbers)}"
        self.paths = ContainerPaths(parent_directory / self.owner, backend.get_host_uid(self.owner))
        self.paths.create_directories()
        self._backend = backend
        defaults = {"owner": self.owner, "memory_bytes": 2**30, "mounts": self.paths.list_mounts()}
        self._spec = SandboxSpec(**defaults | spec_fields)

    async def start(self):
        self.instance = await self._backend.start(self._spec)
        return self

    async def stop(self):
        await self.instance.stop()

    async def run(self, *commands, listener=None, **options):
        return await self.instance.run(ExecRequest(commands, **options), listener)

    async def __call__(self, command, **options):
        return (await self.run(command, **options))[0]

    async def check_output(self, command):
        """Assert that `command` succeeds, and return its stdout."""
        result = await self(command, timeout_ms=30_000)
        assert result.exit_code == 0, result
        return result.stdout

    async def list_process_names(self):
        """Return the names of all processes except PID 1 and the shell that lists them."""
        command = "for p in /proc/[0-9]*; do [[ $p == /proc/@(1|$$) ]] || cat $p/comm; done; true"
        return (await self.check_output(command)).split()

    async def wait_until(self, condition):
        """Poll until the shell command `condition` succeeds."""
        await self.check_output(f"until {condition}; do sleep 0.02; done")

    async def wait_until_idle(self):
        async with asyncio.timeout(20):
            while await self.list_process_names():
                await asyncio.sleep(0.02)

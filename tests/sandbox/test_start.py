"""Bubblewrap starts that are cancelled, fail or run concurrently."""

import asyncio
import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sandbox.support import SandboxHarness
from workshed.sandbox.backends.bubblewrap.launcher import Launcher
from workshed.sandbox.base import IsolationError, Mount

pytestmark = pytest.mark.exclude_backends("kubernetes")


def list_resources():
    """Return this process's descriptors, children and cgroups."""
    gc.collect()
    children = [pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()]
    groups = [*Path("/sys/fs/cgroup/pids").glob(f"workshed-{os.getpid()}-*")]
    return len(os.listdir("/proc/self/fd")), sorted(children), sorted(groups)


async def test_cancelled_sandbox_start_leaks_no_resources(sandbox, sandbox_backend, tmp_path, monkeypatch):
    initial_resources, launch = list_resources(), Launcher._launch
    loop, start_task = (
        asyncio.get_running_loop(),
        asyncio.ensure_future(SandboxHarness(sandbox_backend, tmp_path).start()),
    )

    def cancel_and_launch(*arguments):
        loop.call_soon_threadsafe(start_task.cancel)
        return launch(*arguments)

    monkeypatch.setattr(Launcher, "_launch", cancel_and_launch)
    with pytest.raises(asyncio.CancelledError):
        await start_task

    assert list_resources() == initial_resources


async def test_failed_start_names_the_cause_and_leaks_no_resources(sandbox, start_sandbox, tmp_path):
    initial_resources = list_resources()

    with pytest.raises((IsolationError, FileNotFoundError), match="absent"):
        await start_sandbox(mounts=[Mount(tmp_path / "absent", "/mnt/data")])

    assert list_resources() == initial_resources
    await (await start_sandbox()).check_output("true")


async def test_concurrent_starts_get_separate_directories_and_uids(start_sandbox, sandbox_backend):
    sandboxes = await asyncio.gather(*(start_sandbox() for _ in range(6)))

    for sandbox in sandboxes:
        await sandbox.check_output(f"touch {sandbox.owner}")
        assert os.listdir(sandbox.paths.data) == [sandbox.owner]
        if os.geteuid() == 0:
            status = Path(f"/proc/{sandbox.instance.pid}/status").read_text()
            ids = " ".join(re.findall(r"^(?:Uid|Gid|Groups):(.*)", status, re.MULTILINE)).split()
            assert set(ids) == {str(sandbox_backend.get_host_uid(sandbox.owner))}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root stages its mounts")
def test_root_server_needs_no_sysfs(tmp_path):
    without_sysfs = f'umount -l /sys && exec {sys.executable} -c "$0"'
    program = (
        "import asyncio, pathlib; from tests.sandbox.support import SandboxHarness, create_bubblewrap_backend\n"
        "async def main():\n"
        "    backend = create_bubblewrap_backend(use_cgroups=False)\n"
        f"    sandbox = await SandboxHarness(backend, pathlib.Path('{tmp_path}')).start()\n"
        "    print(await sandbox.check_output('echo ran'))\n"
        "    await sandbox.stop()\n"
        "asyncio.run(main())"
    )
    command = ["unshare", "--mount", "--propagation=private", "sh", "-c", without_sysfs, program]
    assert subprocess.check_output(command, text=True).strip() == "ran"

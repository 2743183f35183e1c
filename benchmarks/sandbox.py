"""The cost of a sandbox: a warm command, a cold start, idle memory, and the server's memory in large transfers."""

import argparse
import asyncio
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.processes import read_proc_field
from benchmarks.scripted_server import start_scripted_server
from tests.support.server import CACHE
from tests.support.strict import ResponseFactory, get_command_outputs
from workshed.containers.files.paths import ContainerPaths
from workshed.sandbox.backends.bubblewrap.backend import BubblewrapBackend
from workshed.sandbox.base import ExecRequest, SandboxSpec
from workshed.sandbox.settings import SandboxSettings

MIB = 2**20
ECHO_REQUEST = ExecRequest(["echo hi"])


async def start_sandbox(backend, directory, name):
    paths = ContainerPaths(directory / name, backend.get_host_uid(name))
    paths.create_directories()
    return await backend.start(SandboxSpec(owner=name, memory_bytes=2**30, mounts=paths.list_mounts()))


def time_bare_bash():
    """Return the seconds for `echo` without a sandbox, spawned as the supervisor does and with the same locale."""
    start_time = time.perf_counter()
    subprocess.run(["/bin/bash", "-c", "echo hi"], capture_output=True, env={"LANG": "C.UTF-8"}, close_fds=False)
    return time.perf_counter() - start_time


async def time_awaitable(awaitable):
    """Return the duration in seconds, and the result."""
    start_time = time.perf_counter()
    result = await awaitable
    return time.perf_counter() - start_time, result


async def start_and_run_echo(backend, directory, name):
    sandbox = await start_sandbox(backend, directory, name)
    assert (await sandbox.run(ECHO_REQUEST))[0].stdout == "hi\n"
    return sandbox


async def measure_warm_seconds(sandbox, request=ECHO_REQUEST, repeat_count=500):
    """Return the median durations of `request` and of bare bash, which are run alternately."""
    pairs = [((await time_awaitable(sandbox.run(request)))[0], time_bare_bash()) for _ in range(repeat_count)]
    return [statistics.median(durations) for durations in zip(*pairs, strict=True)]


async def measure_cold_seconds(backend, directory):
    await backend.list_installed_software()
    durations = []
    for index in range(30):
        # Back-to-back starts reuse the kernel's warm cgroup lock, which would understate their cost.
        await asyncio.sleep(0.1)
        seconds, sandbox = await time_awaitable(start_and_run_echo(backend, directory, f"cold-{index}"))
        durations.append(seconds)
        await sandbox.stop()
    return statistics.median(durations)


async def measure_latency(backend, directory):
    """Return the seconds for a cold start, a warm command and bare bash."""
    cold_seconds, sandbox = (
        await measure_cold_seconds(backend, directory),
        await start_sandbox(backend, directory, "warm"),
    )
    try:
        return cold_seconds, *await measure_warm_seconds(sandbox)
    finally:
        await sandbox.stop()


async def report_idle_memory(backend, directory, sandbox_count):
    sandboxes = [await start_and_run_echo(backend, directory, f"idle-{index}") for index in range(sandbox_count)]
    supervisor_pids = [sandbox.pid for sandbox in sandboxes]
    pids = [*supervisor_pids, *(read_proc_field(pid, "PPid") for pid in supervisor_pids)]
    mean_mib = sum(read_proc_field(pid, "Pss", "smaps_rollup") for pid in pids) / 1024 / sandbox_count
    print(f"idle container  {mean_mib:.2f} MiB of PSS each over {sandbox_count}, with its bubblewrap (target 4 MiB)")
    await asyncio.gather(*(sandbox.stop() for sandbox in sandboxes))


def report_transfer(server, name, size_bytes, action):
    pid = server.process.pid
    # Resets the peak to the current resident size.
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before_kib, start_time = read_proc_field(pid, "VmRSS"), time.perf_counter()
    result = action()
    seconds, peak_kib = time.perf_counter() - start_time, read_proc_field(pid, "VmHWM")
    growth = f"server's peak +{(peak_kib - before_kib) / 1024:.1f} MiB, {peak_kib / before_kib:.2f}x of its size before"
    print(f"{name:<15} {size_bytes / MIB / seconds:.0f} MiB/s, {growth}")
    return result


def measure_transfers():
    with start_scripted_server() as (server, model), tempfile.TemporaryFile() as large_file:
        files, create_response = server.client.files, ResponseFactory(server, model)
        create_response.run_commands("true")
        response = report_transfer(
            server, "1 GB of output", 10**9, lambda: create_response.run_commands("yes | head -c 1GB")
        )
        assert "999984000 chars truncated" in get_command_outputs(response)[0].stdout
        size_bytes = 512 * MIB
        large_file.truncate(size_bytes)
        upload = report_transfer(
            server, "512 MiB up", size_bytes, lambda: files.create(file=("large", large_file), purpose="user_data")
        )

        def download_file():
            with files.with_streaming_response.content(upload.id) as reply:
                return sum(map(len, reply.iter_bytes()))

        assert report_transfer(server, "512 MiB down", size_bytes, download_file) == size_bytes


async def measure_backend(directory, options):
    backend = BubblewrapBackend(SandboxSettings(cgroups=not options.no_cgroups), CACHE)
    print(f"limits by       {f'cgroups v{backend.cgroups.version}' if backend.cgroups else 'the watchdog'}")
    cold_ms, warm_ms, bash_ms = (seconds * 1000 for seconds in await measure_latency(backend, directory))
    print(f"warm command    {warm_ms:.2f} ms, {warm_ms / bash_ms:.2f}x of bare bash -c (target 1.3x)")
    print(f"cold container  {cold_ms:.1f} ms to first output, {cold_ms / bash_ms:.0f}x of bash -c (target 30 ms)")
    await report_idle_memory(backend, directory, options.idle)
    await backend.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--idle", type=int, default=500, help="how many idle containers to measure")
    parser.add_argument("--no-cgroups", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        uvloop.run(measure_backend(Path(directory), options))
    measure_transfers()

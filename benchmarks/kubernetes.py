"""The cost of a pod. Run `scripts/cluster up` first, and run this through `scripts/cluster run`."""

import asyncio
import statistics
import subprocess
import tempfile
from pathlib import Path

import uvloop

from benchmarks.sandbox import ECHO_REQUEST, MIB, measure_warm_seconds, start_and_run_echo, time_awaitable
from tests.long.cluster.support import create_backend
from workshed.sandbox.base import ExecRequest

WARM_POD_COUNT = 4
FILE_COUNT = 10_000
LARGE_FILE_MIB = 200


async def report_command(sandbox, label, request=ECHO_REQUEST):
    seconds, bash_seconds = await measure_warm_seconds(sandbox, request, 200)
    print(f"{label:32}{seconds * 1000:.2f} ms, {seconds / bash_seconds:.1f}x of bare bash -c (target 10 ms)")
    return seconds


def read_idle_mib():
    """Return the median anonymous memory of the pods' cgroups, which excludes the container runtime."""
    stats = Path("/sys/fs/cgroup/memory/kubepods/burstable").glob("pod*/memory.stat")
    sizes_bytes = [int(dict(line.split() for line in stat.read_text().splitlines())["total_rss"]) for stat in stats]
    return statistics.median(filter(None, sizes_bytes)) / MIB


async def main(directory):
    backend = create_backend(directory, warm_pods=WARM_POD_COUNT)
    await backend.list_installed_software()
    while backend.pool.ready_count < WARM_POD_COUNT:
        await asyncio.sleep(0.1)
    # Disable refilling, since replacement pods would compete for the CPU.
    backend.pool.fill = lambda: None
    # The last claim finds the pool empty.
    names = (f"benchmark-{index}" for index in range(WARM_POD_COUNT + 1))
    claims = [await time_awaitable(start_and_run_echo(backend, directory, name)) for name in names]
    *warm_durations, cold_ms = (seconds * 1000 for seconds, _ in claims)
    warm_ms = statistics.median(warm_durations)
    print(f"{'first output, warm pod':32}{warm_ms:.0f} ms (target 150 ms); cold, {cold_ms / warm_ms:.0f}x that")
    print(f"{'idle pod':32}{read_idle_mib():.1f} MiB")

    sandbox = claims[0][1]
    command_seconds = await report_command(sandbox, "warm command")
    kubectl_command = ["kubectl", "exec", sandbox.name, "-c", "workload", "--", "echo", "hi"]
    seconds, _ = await time_awaitable(asyncio.to_thread(subprocess.check_output, kubectl_command))
    print(f"{'kubectl exec':32}{seconds / command_seconds:.0f}x of that")
    await report_command(sandbox, "one that writes a file", ExecRequest(["echo $RANDOM > small"]))
    await sandbox.run(ExecRequest([f"mkdir ~/many; cd ~/many; seq {FILE_COUNT} | xargs touch"]))
    await report_command(sandbox, f"one beside {FILE_COUNT:,} files")
    seconds, _ = await time_awaitable(sandbox.run(ExecRequest([f"yes | head -c {LARGE_FILE_MIB}M > large"])))
    print(f"{'writing and fetching':32}{LARGE_FILE_MIB / seconds:.0f} MiB/s")

    await asyncio.gather(*(sandbox.stop() for _, sandbox in claims))
    await backend.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        uvloop.run(main(Path(directory)))

"""The limits on memory, processes, CPU and file size."""

import asyncio
import os

import pytest

from tests.sandbox.support import MAX_FILE_MIB, MAX_PROCESSES, RecordingListener, build_python_command

MEMORY_BYTES = 96 * 2**20
# Bounded, so that it is harmless if the limit is not enforced.
FORK_UNTIL_LIMIT = build_python_command(f"""
import os
for count in range({MAX_PROCESSES * 2}):
    try:
        os.posix_spawn("/bin/sleep", ["sleep", "600"], {{}})
    except BlockingIOError:
        break
print(count)
os.execv("/bin/sleep", ["sleep", "600"])
""")


def build_allocation_command(size_mib):
    return build_python_command(f"import time; data = b'x' * {size_mib * 2**20}; time.sleep(20)")


async def fill_with_processes(sandbox, **options):
    listener = RecordingListener()
    call = asyncio.create_task(sandbox(FORK_UNTIL_LIMIT, listener=listener, max_streamed_length=100, **options))
    await listener.output_received.wait()
    assert MAX_PROCESSES - 8 < int(listener.stdout) < MAX_PROCESSES
    return call


async def test_process_over_the_memory_limit_is_killed_with_an_explanation(start_sandbox):
    sandbox = await start_sandbox(memory_bytes=MEMORY_BYTES)
    await sandbox.check_output("sleep 600 &")
    result = await sandbox(build_allocation_command(128))
    assert result.exit_code == 137
    assert "ran out of memory" in result.stderr
    assert await sandbox.list_process_names() == ["sleep"]
    assert (await sandbox("kill -9 $$")).stderr == ""


async def test_memory_limit_applies_to_all_processes_together(start_sandbox):
    sandbox = await start_sandbox(memory_bytes=MEMORY_BYTES)
    assert (
        await sandbox(f"{build_allocation_command(55)} & {build_allocation_command(55)} & wait -n")
    ).exit_code == 137


async def test_shared_memory_fills_before_the_memory_limit(start_sandbox):
    sandbox = await start_sandbox(memory_bytes=MEMORY_BYTES)
    assert "No space left" in (await sandbox("head -c 128M /dev/zero > /dev/shm/big")).stderr
    await sandbox.check_output("rm /dev/shm/big")
    assert len(set((await sandbox.check_output("stat -c %d /tmp /mnt/data")).split())) == 1


async def test_process_limit_is_per_sandbox_and_forking_can_be_cancelled(start_sandbox):
    sandbox, other_sandbox = await start_sandbox(), await start_sandbox()
    call = await fill_with_processes(sandbox)
    await other_sandbox.check_output("for _ in {1..20}; do sleep 600 & done")
    call.cancel()
    await asyncio.wait([call])
    async with asyncio.timeout(20):
        while (await sandbox("true")).exit_code:
            await asyncio.sleep(0.02)
    await sandbox.wait_until_idle()


async def test_sandbox_at_the_process_limit_reports_it_and_recovers(sandbox):
    call = await fill_with_processes(sandbox)
    result = await sandbox("echo hello")
    assert result.exit_code == 126
    assert "process limit" in result.stderr
    assert "process limit" in (await call).stderr
    await sandbox.wait_until_idle()


async def test_many_busy_threads_get_the_lowest_priority(sandbox):
    process_count = 2 * len(os.sched_getaffinity(0)) + 1
    if process_count > MAX_PROCESSES - 8:
        pytest.skip("this machine has too many cores to oversubscribe within the process limit")
    # The idle class keeps them from slowing other tests.
    await sandbox.check_output(
        f"for _ in $(seq {process_count}); do chrt --idle 0 bash -c 'while :; do :; done' & done; echo $! > pid"
    )
    await sandbox.wait_until("[ $(cut -d' ' -f19 /proc/$(cat pid)/stat) = 19 ]")
    assert int(await sandbox.check_output("nice")) == os.nice(0)


async def test_file_size_is_limited_and_fallocate_is_denied(sandbox):
    assert (await sandbox(f"truncate -s {MAX_FILE_MIB + 1}M big")).exit_code != 0
    assert "not supported" in (await sandbox("fallocate -l 1M quick")).stderr
    await sandbox.check_output(
        build_python_command("import os; os.posix_fallocate(os.open('slow', os.O_RDWR | os.O_CREAT), 0, 8192)")
    )


async def test_timeout_kills_a_command_that_is_still_forking(sandbox):
    # The depth bounds it at 500 processes, in case the limit is not enforced.
    result = await sandbox(
        "f() { if (($1)); then f $(($1 - 1)) | f $(($1 - 1)); else sleep 600; fi; }; f 8", timeout_ms=400
    )
    assert result.exit_code is None
    assert await sandbox.list_process_names() == []

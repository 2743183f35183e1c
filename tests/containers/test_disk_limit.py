"""The disk watchdog. Each writing command is slow and bounded, so that a faulty watchdog cannot fill the disk."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from tests.support.processes import build_sleep_command, find_process_ids
from tests.support.strict import ResponseFactory, build_shell_tool, get_command_outputs, get_container_id
from workshed.containers.hooks.disk import MIB, DiskWatchdog
from workshed.containers.settings import ContainerSettings

DISK_FILL_COMMAND = "for n in {1..100}; do head -c 1M /dev/zero > %s/part$n; sleep 0.05; done; echo unhindered"


def test_container_over_disk_limit_is_stopped_and_can_delete_files(start_server, model):
    create_response = ResponseFactory(start_server("[containers]\nmax_disk_mib = 8"), model)
    sleep_command = build_sleep_command()
    create_response.run_commands(f"head -c 3M /dev/zero > modest; {sleep_command} &")

    for fill_command in (
        DISK_FILL_COMMAND % "/tmp",
        "for n in {1..100}; do touch /tmp/part$n-{1..50}; sleep 0.05; done; echo unhindered",
    ):
        stopped = create_response.run_commands(fill_command)
        assert "unhindered" not in get_command_outputs(stopped)[0].stdout
        assert "limit of 8 MiB" in model.tool_results[0]
        cleaned = create_response.run_commands(
            "sleep 0.3; rm /tmp/part* && echo clean", tools=[build_shell_tool(get_container_id(stopped))]
        )
        assert get_command_outputs(cleaned)[0].stdout == "clean\n"

    assert find_process_ids(sleep_command)


async def test_watchdog_works_while_default_thread_pool_is_blocked(tmp_path):
    loop, pool_gate, stopped_ids = asyncio.get_running_loop(), threading.Event(), set()
    loop.set_default_executor(ThreadPoolExecutor(1))
    loop.run_in_executor(None, pool_gate.wait)
    watchdog = DiskWatchdog(ContainerSettings(max_disk_mib=1, min_free_mib=0), tmp_path)
    for id in "ab":

        async def stop_sandbox(reason, id=id):
            stopped_ids.add(id)
            await asyncio.to_thread(int)

        (tmp_path / id).mkdir()
        state = {"has_running_sandbox": True, "is_removed": False, "record": SimpleNamespace(last_active_at=0)}
        container = SimpleNamespace(
            id=id, paths=SimpleNamespace(root=tmp_path / id), stop_sandbox=stop_sandbox, **state
        )
        await watchdog.configure_sandbox(container, None)
    try:
        for index in range(50):
            if len(stopped_ids) < 2:
                for id in "ab":
                    (tmp_path / id / str(index)).write_bytes(bytes(MIB))
                await asyncio.sleep(0.1)
        assert stopped_ids == {"a", "b"}
    finally:
        pool_gate.set()
        await watchdog.close()

"""What only pods do: file transfer, the warm pool, the isolation check and reaping.

The contract is in `tests/sandbox`. The last four tests here replace those that it excludes on pods.
"""

import asyncio
import json
import os
import shutil
import signal
import socket

import pytest

from tests.long.cluster.support import NODE, kill_container, list_pods, run_kubectl
from tests.sandbox.support import RecordingListener, SandboxHarness
from tests.support.processes import build_sleep_command, find_process_ids
from workshed.sandbox.backends.kubernetes import transfer
from workshed.sandbox.backends.kubernetes.manifest import SUPERVISOR_PORT, PodIdentity, PodShape, build_manifest
from workshed.sandbox.backends.kubernetes.settings import KubernetesSettings
from workshed.sandbox.base import IsolationError


async def wait_until(condition):
    async with asyncio.timeout(60):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.1)


def list_pod_names():
    return set(list_pods("default"))


async def test_files_are_pushed_before_a_run_and_pulled_before_its_result(sandbox):
    workspace = sandbox.paths.data
    (workspace / "upload").write_text("in")
    (sandbox.paths.provided / "notes").write_text("read me")
    contents_at_result = []
    listener = RecordingListener()
    listener.on_result = lambda *_: contents_at_result.append((workspace / "a/b").read_text())

    await sandbox("mkdir a; cat upload /opt/workshed/notes > a/b; rm upload; ln -s /etc/passwd link", listener=listener)

    assert contents_at_result == ["inread me"]
    assert not (workspace / "upload").exists()
    assert str((workspace / "link").readlink()) == "/etc/passwd"
    (workspace / "a/b").unlink()
    assert await sandbox.check_output("ls a; git init -q . && git status --short") == "?? link\n"


async def test_files_written_between_runs_are_pulled(sandbox):
    await sandbox.check_output(
        "(sleep 0.5; echo late > late; mkdir locked; touch locked/in; chmod 0 locked/in locked) &"
    )
    await wait_until((sandbox.paths.data / "locked/in").exists)
    assert (sandbox.paths.data / "late").read_text() == "late\n"


async def test_evicted_pod_transfers_its_files_first(sandbox):
    listener = RecordingListener()
    call = asyncio.create_task(
        sandbox("echo kept > kept; echo ready; sleep 600", listener=listener, max_streamed_length=100)
    )
    await listener.output_received.wait()
    await asyncio.to_thread(run_kubectl, "delete", "pod", sandbox.instance.name, "--wait=false")
    result = await call
    assert "took the container's pod away" in result.stderr and "lost" not in result.stderr
    assert not sandbox.instance.is_alive
    assert await (await sandbox.start()).check_output("cat kept") == "kept\n"


async def test_too_many_files_stop_the_container_with_an_explanation(open_backend, tmp_path):
    sandbox = await SandboxHarness(open_backend(max_files=50), tmp_path).start()
    await sandbox.check_output("echo kept > kept")
    assert "more than 50 of them" in (await sandbox("touch {1..1000}")).stderr
    await sandbox.stop()
    assert len(list(sandbox.paths.data.iterdir())) <= 151
    assert await (await sandbox.start()).check_output("rm -f {1..1000}; cat kept") == "kept\n"
    await sandbox.stop()


async def test_pod_cannot_fill_the_server_disk(sandbox, monkeypatch):
    monkeypatch.setattr(transfer, "MIN_FREE_BYTES", shutil.disk_usage(sandbox.paths.data).total)
    assert "no space left" in (await sandbox("head -c 1M /dev/urandom > large")).stderr
    assert not list(sandbox.paths.data.iterdir())


async def test_lost_pod_loses_only_the_current_calls_files(sandbox):
    await sandbox.check_output("echo kept > kept")
    listener = RecordingListener()
    call = asyncio.create_task(sandbox("touch lost; echo ready; sleep 600", listener=listener, max_streamed_length=100))
    await listener.output_received.wait()
    kill_container("default", sandbox.instance.name, "porter")
    assert "may be lost: its pod was lost" in (await call).stderr
    await sandbox.stop()
    assert await (await sandbox.start()).check_output("cat kept") == "kept\n"


async def test_pod_has_no_credentials_and_accepts_no_second_connection(sandbox):
    pod = list_pods("default")[sandbox.instance.name]
    assert "KUBERNETES" not in await sandbox.check_output("env")
    assert (await sandbox("ls /var/run/secrets")).exit_code != 0
    assert [volume["name"] for volume in pod["spec"]["volumes"]] == ["files"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((pod["status"]["podIP"], SUPERVISOR_PORT), 5)


async def test_pod_cannot_reach_its_node(sandbox):
    with socket.create_server((NODE, 0)) as listener:
        result = await sandbox(f"echo > /dev/tcp/{NODE}/{listener.getsockname()[1]}", timeout_ms=5000)
    assert result.exit_code != 0


async def test_cluster_without_network_isolation_is_rejected(open_backend):
    initial_names = list_pod_names()
    with pytest.raises(IsolationError, match=r"network is not isolated(?s:.*)firewall_image"):
        await open_backend(firewall_image=None).list_installed_software()
    await wait_until(lambda: list_pod_names() <= initial_names)


async def test_missing_image_is_named(open_backend):
    with pytest.raises(IsolationError, match=r"ErrImageNeverPull.*localhost/missing"):
        await open_backend(image="localhost/missing", image_pull_policy="Never").list_installed_software()


async def test_warm_pods_are_used_once_and_replaced(open_backend, tmp_path):
    backend = open_backend(warm_pods=1)
    await backend.list_installed_software()
    await wait_until(lambda: backend.pool.ready_count)
    [warm_pod] = list_pod_names()
    sandbox = await SandboxHarness(backend, tmp_path).start()
    assert sandbox.instance.name == warm_pod
    await wait_until(lambda: warm_pod in list_pods("default", f"workshed/container={sandbox.owner}"))
    await sandbox.stop()
    await wait_until(lambda: backend.pool.ready_count and warm_pod not in list_pod_names())

    [deleted_pod] = list_pod_names()
    await asyncio.to_thread(run_kubectl, "delete", "pod", deleted_pod, "--wait=false")
    await asyncio.sleep(2)
    assert await (await sandbox.start()).check_output("echo hi") == "hi\n"
    assert sandbox.instance.name not in (warm_pod, deleted_pod)
    await sandbox.stop()


async def test_orphaned_pod_is_reaped_and_live_pod_is_not(sandbox, open_backend):
    image = list_pods("default")[sandbox.instance.name]["spec"]["containers"][0]["image"]
    identity, no_paths = PodIdentity.generate(), frozenset()
    orphan = build_manifest(
        KubernetesSettings(image=image, start_seconds=1), identity, PodShape(2**28, *[no_paths] * 3), 1
    )
    orphan["spec"]["containers"][1].pop("workingDir")
    run_kubectl("create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "Pod", **orphan}))
    await wait_until(lambda: list_pods("default")[identity.name]["status"]["phase"] == "Failed")

    await open_backend().list_installed_software()

    await wait_until(lambda: identity.name not in list_pod_names())
    assert await sandbox.check_output("echo alive") == "alive\n"


async def test_host_files_are_not_visible(sandbox, tmp_path):
    """A pod sees its image, which has directories such as /root of its own."""
    assert (await sandbox(f"ls -d {tmp_path} {__file__} /pod /etc/kubernetes")).stdout == ""


async def test_host_loopback_is_unreachable(sandbox):
    """A pod has a route, which its firewall closes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "Connection refused" in (await sandbox(f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}")).stderr


async def test_killed_sandbox_fails_its_commands_and_restarts(sandbox):
    """As when the kernel kills the whole workload for memory."""
    sleep_command = build_sleep_command()
    call = asyncio.create_task(sandbox.run(f"echo kept > file; exec {sleep_command}", "echo never"))
    await sandbox.wait_until("grep -qsx sleep /proc/[0-9]*/comm")
    with open(f"/proc/{find_process_ids(sleep_command)[0]}/stat") as status:
        os.kill(int(status.read().split()[3]), signal.SIGKILL)
    for result in [*await call, await sandbox("echo late")]:
        assert (result.stdout, result.exit_code) == ("", 137)
        assert "container stopped" in result.stderr
    await sandbox.stop()
    assert await (await sandbox.start()).check_output("cat file") == "kept\n"


async def test_commands_are_unprivileged_and_not_host_root(start_sandbox):
    """The server owns its copies of a pod's files, so this compares the uids in the pods."""
    first, second = await start_sandbox(), await start_sandbox()
    assert await first.check_output(r"grep -cP '^(Seccomp:\t2|NoNewPrivs:\t1|CapBnd:\t0+)$' /proc/self/status") == "3\n"
    assert await first.check_output("whoami") == "user\n"
    assert len({await first.check_output("id -u"), await second.check_output("id -u"), "0\n"}) == 3

"""What is written to the cgroup file system, tested on plain directories. This does not test a kernel's v2."""

import os

import pytest

from workshed.sandbox.cgroups import CgroupManager


@pytest.fixture
def service_group(tmp_path):
    """A v2 group that was delegated to this process."""
    group = tmp_path / "root/system.slice/workshed.service"
    group.mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/system.slice/workshed.service\n")
    (group / "cgroup.controllers").write_text("cpuset cpu io memory pids\n")
    (group / "cgroup.procs").write_text(f"{os.getpid()}\n")
    return group


def create_group_and_read_files(cgroups, parent):
    initial_entries = set(parent.iterdir())
    group = cgroups.create_group(2**30, 64)
    group.add_process(4242)
    [directory] = set(parent.iterdir()) - initial_entries
    return group, directory, {file.name: file.read_text() for file in directory.iterdir()}


def test_v2_server_moves_to_a_leaf_and_limits_its_siblings(tmp_path, service_group):
    cgroups = CgroupManager.detect(tmp_path, tmp_path / "root")
    assert (service_group / "workshed-server/cgroup.procs").read_text() == str(os.getpid())
    assert (service_group / "cgroup.subtree_control").read_text() == "+memory +pids +cpu"

    group, directory, files = create_group_and_read_files(cgroups, service_group)

    assert files == {"memory.max": str(2**30), "pids.max": "64", "cpu.weight": "50", "cgroup.procs": "4242"}
    (directory / "memory.events").write_text("oom 1\noom_kill 1\n")
    assert [group.has_new_oom_kill(), group.has_new_oom_kill()] == [True, False]
    (directory / "memory.swap.max").write_text("max")
    group.set_limits(2**30, 64)
    assert (directory / "memory.swap.max").read_text() == "0"


def test_prepare_migration_keeps_the_server_in_its_leaf(tmp_path, service_group):
    cgroups = CgroupManager.detect(tmp_path, tmp_path / "root")
    for group in (service_group, service_group / "workshed-server"):
        (group / "cgroup.procs").write_text("")

    cgroups.prepare_migration()

    assert (service_group / "workshed-server/cgroup.procs").read_text() == str(os.getpid())
    assert (service_group / "cgroup.procs").read_text() == ""


def test_v2_cpu_controller_is_optional(tmp_path, service_group):
    (service_group / "cgroup.controllers").write_text("memory pids\n")
    assert (
        "cpu.weight"
        not in create_group_and_read_files(CgroupManager.detect(tmp_path, tmp_path / "root"), service_group)[2]
    )


def test_process_already_in_the_leaf_uses_its_parent(tmp_path, service_group):
    (tmp_path / "cgroup").write_text("0::/system.slice/workshed.service/workshed-server\n")
    (service_group / "cgroup.subtree_control").write_text("memory pids\n")
    assert (
        "memory.max" in create_group_and_read_files(CgroupManager.detect(tmp_path, tmp_path / "root"), service_group)[2]
    )


@pytest.mark.parametrize(
    ("file", "text"),
    [("cgroup.controllers", "hugetlb"), ("cgroup.procs", f"1\n{os.getpid()}\n")],
    ids=["no controllers", "shared"],
)
def test_undelegated_or_shared_group_is_not_modified(tmp_path, service_group, file, text):
    (service_group / file).write_text(text)
    assert CgroupManager.detect(tmp_path, tmp_path / "root") is None
    assert sorted(file.name for file in service_group.iterdir()) == ["cgroup.controllers", "cgroup.procs"]


def test_v1_controllers_can_share_a_mount_and_orphaned_groups_are_removed(tmp_path):
    (tmp_path / "cgroup").write_text("3:memory:/own\n2:pids:/\n1:cpu,cpuacct:/\n0::/\n")
    for directory in ("memory/own", "pids/workshed-99999999-1", "cpu,cpuacct"):
        (tmp_path / directory).mkdir(parents=True)
    cgroups = CgroupManager.detect(tmp_path, tmp_path)
    assert not (tmp_path / "pids/workshed-99999999-1").exists()
    assert create_group_and_read_files(cgroups, tmp_path / "cpu,cpuacct")[2] == {
        "cpu.shares": "512",
        "cgroup.procs": "4242",
    }

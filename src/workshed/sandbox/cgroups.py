"""Hard limits through cgroups v1 or v2, in groups below the server's own."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

GROUP_PREFIX = "workshed-"
SERVER_LEAF = f"{GROUP_PREFIX}server"
REQUIRED_CONTROLLERS = ("memory", "pids")
# However many processes a sandbox has, together they get half the CPU weight of one ordinary process.
CPU_WEIGHT = {1: ("cpu.shares", "512"), 2: ("cpu.weight", "50")}

_group_numbers = itertools.count(1)


class Cgroup:
    """One sandbox's group. It has a directory for each controller; under v2 they are all the same."""

    def __init__(self, directories: dict[str, Path], version: int) -> None:
        self.directories = directories
        self._version = version
        self._reported_kill_count = 0

    def set_limits(self, memory_bytes: int, max_processes: int) -> None:
        for directory in self.directories.values():
            directory.mkdir(exist_ok=True)
        memory = self.directories["memory"]
        (self.directories["pids"] / "pids.max").write_text(str(max_processes))
        (memory / ("memory.max" if self._version == 2 else "memory.limit_in_bytes")).write_text(str(memory_bytes))
        swap = memory / ("memory.swap.max" if self._version == 2 else "memory.memsw.limit_in_bytes")
        if swap.exists():
            swap.write_text("0" if self._version == 2 else str(memory_bytes))
        if "cpu" in self.directories:
            file, weight = CPU_WEIGHT[self._version]
            (self.directories["cpu"] / file).write_text(weight)

    def add_process(self, pid: int) -> None:
        for directory in set(self.directories.values()):
            (directory / "cgroup.procs").write_text(str(pid))

    def has_new_oom_kill(self) -> bool:
        """Return whether the OOM killer has killed a process in the group since the last call."""
        events = self.directories["memory"] / ("memory.events" if self._version == 2 else "memory.oom_control")
        try:
            kill_count = int(dict(line.split() for line in events.read_text().splitlines()).get("oom_kill", 0))
        except OSError:
            return False
        previous_count, self._reported_kill_count = self._reported_kill_count, kill_count
        return kill_count > previous_count

    def remove(self) -> None:
        for directory in set(self.directories.values()):
            with suppress(OSError):
                directory.rmdir()


class CgroupManager:
    """Creates groups below `parents`, which has a directory for each controller."""

    def __init__(self, parents: dict[str, Path], version: int) -> None:
        self.version = version
        self._parents = parents

    @classmethod
    def detect(cls, proc: Path = Path("/proc/self"), root: Path = Path("/sys/fs/cgroup")) -> CgroupManager | None:
        """Return a manager if the server can create groups that limit memory and processes. `cpu` is optional."""
        directories = {}
        try:
            for line in (proc / "cgroup").read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                directories.update(dict.fromkeys(controllers.split(","), root / controllers / path.lstrip("/")))
            version = 1 if all(name in directories for name in REQUIRED_CONTROLLERS) else 2
            if version == 2:
                directories = _enable_controllers(directories[""])
        except OSError, KeyError:
            return None
        for names in ((*REQUIRED_CONTROLLERS, "cpu"), REQUIRED_CONTROLLERS):
            with suppress(OSError, KeyError):
                manager = cls({name: directories[name] for name in names}, version)
                manager.create_group(2**30, 8).remove()
                manager._remove_orphaned_groups()
                return manager
        return None

    def create_group(self, memory_bytes: int, max_processes: int) -> Cgroup:
        name = f"{GROUP_PREFIX}{os.getpid()}-{next(_group_numbers)}"
        group = Cgroup({controller: parent / name for controller, parent in self._parents.items()}, self.version)
        try:
            group.set_limits(memory_bytes, max_processes)
        except OSError:
            group.remove()
            raise
        return group

    def prepare_migration(self) -> None:
        """Migrate the server to its current group, so that a sandbox's migration does not wait. This blocks.

        After an idle period, the first migration of any process waits about 15 ms in the kernel, and the next ones do
        not.
        """
        directory = self._parents["pids"] / (SERVER_LEAF if self.version == 2 else "")
        with suppress(OSError):
            (directory / "cgroup.procs").write_text(str(os.getpid()))

    def _remove_orphaned_groups(self) -> None:
        """Remove the empty groups of servers that were killed."""
        for parent in set(self._parents.values()):
            for directory in parent.glob(f"{GROUP_PREFIX}[0-9]*-[0-9]*"):
                if not Path("/proc", directory.name.split("-")[1]).exists():
                    with suppress(OSError):
                        directory.rmdir()


def _enable_controllers(current_directory: Path) -> dict[str, Path]:
    """Move the server into a leaf group, and return the parent directory for each available controller.

    Under v2, a group can have either processes or children with controllers, but not both.
    """
    if current_directory.name == SERVER_LEAF:
        # The server is already in its leaf.
        return dict.fromkeys(
            (current_directory.parent / "cgroup.subtree_control").read_text().split(), current_directory.parent
        )
    available_controllers = (current_directory / "cgroup.controllers").read_text().split()
    if not set(REQUIRED_CONTROLLERS) <= set(available_controllers):
        raise OSError("the memory and pids controllers are not delegated")
    if (current_directory / "cgroup.procs").read_text().split() != [str(os.getpid())]:
        raise OSError("the cgroup contains other processes")
    leaf = current_directory / SERVER_LEAF
    leaf.mkdir(exist_ok=True)
    (leaf / "cgroup.procs").write_text(str(os.getpid()))
    controllers = [name for name in (*REQUIRED_CONTROLLERS, "cpu") if name in available_controllers]
    (current_directory / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))
    return dict.fromkeys(controllers, current_directory)

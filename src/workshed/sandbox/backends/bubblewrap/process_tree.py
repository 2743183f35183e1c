"""Lists a sandbox's processes, and pauses them with signals.

This needs no cgroup. Unlike one in a frozen v1 cgroup, a stopped process still dies if the server is killed.
"""

import os
import signal
import time
from collections import defaultdict
from contextlib import suppress

# A process in a slow system call stops when that returns, and runs no more of its own code before then.
STOP_TIMEOUT_SECONDS = 5
# Stopped, traced, zombie and dead.
INACTIVE_STATES = ("T", "t", "Z", "X")
HAS_CHILDREN_FILES = os.path.exists("/proc/thread-self/children")


class ProcessTree:
    """A process and its descendants. Parents stop first and resume last, so that no shell sees a job stop."""

    def __init__(self, root_pid: int) -> None:
        self._root_pid = root_pid
        self._stopped_pids: list[int] = []

    def stop(self) -> None:
        """Block until no process is running. Those that were stopped already stay so after `resume`."""
        deadline, seen_pids = time.monotonic() + STOP_TIMEOUT_SECONDS, set[int]()
        # A process may fork between being listed and being stopped.
        while new_pids := [pid for pid in self._list_pids() if pid not in seen_pids]:
            seen_pids.update(new_pids)
            for pid in filter(_is_running, new_pids):
                _send_signal(pid, signal.SIGSTOP)
                self._stopped_pids.append(pid)
                while _is_running(pid) and time.monotonic() < deadline:
                    time.sleep(0.001)
            if time.monotonic() > deadline + STOP_TIMEOUT_SECONDS:
                return

    def resume(self) -> None:
        while self._stopped_pids:
            _send_signal(self._stopped_pids.pop(), signal.SIGCONT)

    def list_descendants(self) -> list[int]:
        """List the tree without its root. Where the kernel lists children, the cost follows the size of the tree."""
        if not HAS_CHILDREN_FILES:
            return self._list_pids()[1:]
        pids = [self._root_pid]
        for pid in pids:
            with suppress(OSError):
                for name in os.listdir(f"/proc/{pid}/task"):
                    with open(f"/proc/{pid}/task/{name}/children", "rb") as file:
                        pids.extend(map(int, file.read().split()))
        return pids[1:]

    def _list_pids(self) -> list[int]:
        """List the tree breadth first. The root is PID 1 of its namespace, so orphans are its children."""
        children = defaultdict(list)
        for name in os.listdir("/proc"):
            if name.isdigit() and (fields := _read_stat(f"/proc/{name}")):
                children[int(fields[1])].append(int(name))
        pids = [self._root_pid]
        for pid in pids:
            pids.extend(children.pop(pid, ()))
        return pids


def _is_running(pid: int) -> bool:
    """Return whether any thread of `pid` is neither stopped nor dead."""
    with suppress(OSError):
        threads = (_read_stat(f"/proc/{pid}/task/{name}") for name in os.listdir(f"/proc/{pid}/task"))
        return any(fields and fields[0] not in INACTIVE_STATES for fields in threads)
    return False


def _read_stat(directory: str) -> list[str]:
    """Return the state, the parent pid and the rest, or [] after exit. The name before them can hold any bytes."""
    try:
        with open(f"{directory}/stat", "rb", buffering=0) as file:
            return file.read(1024).rpartition(b")")[2].decode().split(maxsplit=2)
    except OSError:
        return []


def _send_signal(pid: int, signal_number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal_number)

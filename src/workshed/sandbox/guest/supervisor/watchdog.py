"""Limits the memory, CPU and process count of commands by polling /proc. It is idle while no process runs."""

import posix

from . import processes
from .reactor import Reactor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MEMORY_POLL_SECONDS = 0.1
CPU_POLL_SECONDS = 1.0
LOWEST_PRIORITY = 19


class Watchdog:
    """Enforces the limits. `warn` adds a message to the stderr of the command with a given label."""

    def __init__(
        self, reactor: Reactor, warn: "Callable[[int | None, str], None]", max_processes: int, max_memory_bytes: int
    ) -> None:
        self._reactor = reactor
        self._warn = warn
        self._max_processes = max_processes
        self._max_memory_bytes = max_memory_bytes

    def start(self) -> None:
        self._reactor.call_later(CPU_POLL_SECONDS, self._check_cpu)
        if self._max_memory_bytes:
            self._reactor.call_later(MEMORY_POLL_SECONDS, self._check_memory)

    def free_process_slots(self) -> str:
        """Kill a command that uses over half of the process limit, because at the limit not even `kill` can start.

        Return the explanation for the command that could not start.
        """
        thread_counts: dict[int | None, int] = {}
        for pid in processes.list_pids():
            label = processes.get_label(pid)
            thread_counts[label] = thread_counts.get(label, 0) + len(_list_thread_ids(pid))
        for label, thread_count in thread_counts.items():
            if label is not None and thread_count > self._max_processes // 2:
                self._warn(label, "Killed: the container reached its process limit.")
                processes.kill_by_label(label)
                return "an earlier one had used up the container's process limit, and has now been killed. Try again"
        return "the container has reached its process limit"

    def _check_memory(self) -> None:
        if pid := _select_oom_victim(self._max_memory_bytes):
            self._warn(processes.get_label(pid), "A process was killed: the container ran out of memory.")
            processes.kill_process(pid)
        if processes.list_pids():
            self._reactor.call_later(MEMORY_POLL_SECONDS, self._check_memory)

    def _check_cpu(self) -> None:
        """Deprioritise runnable threads if there are many. The kernel schedules threads, so they starve the server."""
        pids = processes.list_pids()
        busy_ids = [thread_id for pid in pids for thread_id in _list_thread_ids(pid) if _is_runnable(pid, thread_id)]
        if len(busy_ids) > 2 * len(posix.sched_getaffinity(0)):
            for thread_id in busy_ids:
                try:  # noqa: SIM105 (contextlib is slow to import)
                    posix.setpriority(posix.PRIO_PROCESS, thread_id, LOWEST_PRIORITY)
                except OSError:
                    pass
        if pids:
            self._reactor.call_later(CPU_POLL_SECONDS, self._check_cpu)


def _select_oom_victim(max_bytes: int) -> int | None:
    """Return the pid of the largest process, if all processes together use more than `max_bytes`."""
    rss_kib = {pid: _sum_fields(f"{pid}/status", (b"RssAnon:", b"RssShmem:")) for pid in processes.list_pids()}
    if sum(rss_kib.values()) * 1024 <= max_bytes:
        return None
    # RSS is cheap to read, but counts shared pages once for each forked worker. It stands in for an unreadable PSS.
    pss_kib = {
        pid: _sum_fields(f"{pid}/smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")) or rss for pid, rss in rss_kib.items()
    }
    return max(pss_kib, key=pss_kib.__getitem__) if sum(pss_kib.values()) * 1024 > max_bytes else None


def _sum_fields(proc_path: str, fields: tuple[bytes, ...]) -> int:
    # Not `splitlines`: a process name can contain a carriage return.
    return sum(int(line.split()[1]) for line in _read_proc_file(proc_path).split(b"\n") if line.startswith(fields))


def _is_runnable(pid: int, thread_id: int) -> bool:
    return _read_proc_file(f"{pid}/task/{thread_id}/stat").rpartition(b") ")[2].startswith(b"R")


def _list_thread_ids(pid: int) -> list[int]:
    try:
        return [int(name) for name in posix.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def _read_proc_file(proc_path: str) -> bytes:
    """Return the file's content, which is empty if the process has exited or denies access."""
    try:
        with open(f"/proc/{proc_path}", "rb") as file:
            return file.read()
    except OSError:
        return b""

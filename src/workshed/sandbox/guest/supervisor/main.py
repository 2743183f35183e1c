"""PID 1 of a sandbox: executes the server's requests, and sends it their results.

Output is truncated here and not in the server, so excessive output costs only its own container's CPU. Requests are
length-prefixed `marshal` tuples, which need no import. The server does not trust a sandbox, so replies are JSON lines.
"""

import _signal  # type: ignore[import-not-found]
import marshal
import posix
import resource
from _json import encode_basestring

from ..common import libc
from .execution import Call, Executor
from .job_server import JobServer
from .reactor import Reactor


class Supervisor:
    """The sandbox's end of the connection to the server's `SupervisorClient`."""

    def __init__(self, connection_fd: int, max_processes: int, watchdog_memory_bytes: int) -> None:
        self._connection_fd = connection_fd
        self._read_buffer = bytearray()
        self._pending_messages: list[str] = []
        self._reactor = Reactor()
        self._executor = Executor(self._reactor, self._send_message, max_processes, watchdog_memory_bytes)
        self._job_server = JobServer(self._executor)
        self._reactor.add_reader(connection_fd, self._read_requests)

    def serve_forever(self) -> None:
        self._send_message("ready")
        while True:
            if self._pending_messages:
                unsent = memoryview("".join(self._pending_messages).encode())
                self._pending_messages.clear()
                while unsent:
                    unsent = unsent[posix.write(self._connection_fd, unsent) :]
            self._reactor.run_once()

    def _send_message(self, *fields: str | int | None) -> None:
        self._pending_messages.append(f"[{','.join(map(_encode_json, fields))}]\n")

    def _read_requests(self) -> None:
        data = posix.read(self._connection_fd, 262144)
        if not data:
            posix._exit(0)
        self._read_buffer += data
        while len(self._read_buffer) >= (end := 4 + int.from_bytes(self._read_buffer[:4], "big")):
            request_type, call_id, *arguments = marshal.loads(self._read_buffer[4:end])
            del self._read_buffer[:end]
            if request_type == "run":
                call = self._executor.calls[call_id] = Call(self._executor, call_id, *arguments)
                call.start_next_commands()
            elif request_type == "cancel" and call_id in self._executor.calls:
                self._executor.calls[call_id].cancel()
            elif request_type == "paused":
                self._reactor.delay_timers(*arguments)


def _encode_json(value: str | int | None) -> str:
    if isinstance(value, str):
        return encode_basestring(value)
    return "null" if value is None else str(value)


def main(connection_fd: int, max_processes: int, max_file_bytes: int, watchdog_memory_bytes: int) -> None:
    """Run the supervisor. `watchdog_memory_bytes` is 0 if the kernel enforces the memory limit."""
    posix.set_inheritable(connection_fd, False)
    # The kernel delivers to PID 1 only signals that have a handler, and Python installs one for SIGINT.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    # When set inside the sandbox, RLIMIT_NPROC counts only its processes.
    for resource_id, value in (
        (resource.RLIMIT_NPROC, max_processes),
        (resource.RLIMIT_FSIZE, max_file_bytes),
        (resource.RLIMIT_CORE, 0),
    ):
        hard_limit = resource.getrlimit(resource_id)[1]
        resource.setrlimit(resource_id, (value if hard_limit < 0 else min(value, hard_limit),) * 2)
    supervisor = Supervisor(connection_fd, max_processes, watchdog_memory_bytes)
    libc.disable_tracing()
    supervisor.serve_forever()

"""A daemon that sends cells to the kernel one at a time, and interrupts a cell on timeout or disconnection.

It is a separate process, because a cell can hang or crash the kernel in ways that no kernel thread would survive.
"""

import os
import select
import signal
import socket
from contextlib import suppress
from typing import NoReturn

from ..common.cell import CRASHED, RAISED, TIMED_OUT

PYTHON = "/opt/python/bin/python3"
# How long an interrupted cell has to return.
GRACE_SECONDS = 2
POLL_SECONDS = 0.2
STATE_LOST_MESSAGE = "Its variables are lost; files are kept."


class KernelProcess:
    """A child process that runs `session`."""

    def __init__(self) -> None:
        self.connection, peer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        peer.set_inheritable(True)
        # The directory that contains the guest package.
        root = __file__.rsplit("/", 3)[0]
        module = f"{__spec__.parent}.session"
        program = f"import sys; sys.path.append({root!r}); from {module} import main; main({peer.fileno()})"
        # pandas hides the columns that would not fit a terminal.
        environment = dict(os.environ, COLUMNS="200")
        # -P: a file in the workspace must not shadow a module that the kernel needs.
        # A process group and not a session, which conda's and uv's builds of Python cannot spawn.
        self.pid = os.posix_spawn(PYTHON, [PYTHON, "-Pc", program], environment, setpgroup=0)
        peer.close()

    @property
    def is_dead(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def wait_for_cell(self, remaining_seconds: float, *clients: socket.socket) -> bool:
        """Return whether the cell finished, or the kernel died, before the timeout and before a client disconnected."""
        # Its children can keep its connection open after it has died, and not every kernel has `pidfd`.
        while remaining_seconds > 0 and not self.is_dead:
            timeout_seconds = min(remaining_seconds, POLL_SECONDS)
            if readable := select.select([self.connection, *clients], [], [], timeout_seconds)[0]:
                return self.connection in readable
            # Counted by polls and not by the clock, so that time for which the sandbox was paused is excluded.
            remaining_seconds -= timeout_seconds
        return self.is_dead

    def read_reply(self) -> bytes:
        """Return the byte of flags that ends a cell, or nothing if the kernel has not sent it."""
        try:
            return self.connection.recv(1, socket.MSG_DONTWAIT)
        except OSError:
            return b""

    def send_signal(self, signal_number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal_number)

    def terminate(self) -> str:
        """Kill and reap the kernel. Return the cause of its exit, for a message to the model."""
        self.send_signal(signal.SIGKILL)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.connection.close()
        if exit_code == -signal.SIGKILL:
            return "was killed, most likely for using too much memory"
        return f"exited with code {exit_code}" if exit_code >= 0 else f"crashed ({signal.strsignal(-exit_code)})"


class KernelManager:
    """Owns the kernel process, and replaces it after it dies."""

    def __init__(self) -> None:
        self._kernel: KernelProcess | None = None

    def handle_client(self, client: socket.socket) -> None:
        request, stdio_fds, _, _ = socket.recv_fds(client, 4096, 2)
        try:
            is_disconnected = select.select([client], [], [], 0)[0]
            if len(stdio_fds) == 2 and not is_disconnected:
                image_directory, timeout_seconds = request.split()
                client.send(bytes([self._run_cell(image_directory, float(timeout_seconds), stdio_fds, client)]))
        finally:
            for fd in stdio_fds:
                os.close(fd)

    def _run_cell(
        self, image_directory: bytes, timeout_seconds: float, stdio_fds: list[int], client: socket.socket
    ) -> int:
        """Run the cell that `stdio_fds[0]` contains, and return its flags."""

        def print_warning(text: str) -> None:
            os.write(stdio_fds[1], f"[{text}]\n".encode())

        for fd in stdio_fds:
            os.set_inheritable(fd, False)
        if self._kernel and self._kernel.is_dead:
            cause, self._kernel = self._kernel.terminate(), None
            print_warning(f"Python {cause} before this call. {STATE_LOST_MESSAGE}")
        kernel = self._kernel = self._kernel or KernelProcess()
        socket.send_fds(kernel.connection, [image_directory], stdio_fds)
        is_in_time = kernel.wait_for_cell(timeout_seconds, client)
        if not is_in_time:
            kernel.send_signal(signal.SIGINT)
            kernel.wait_for_cell(GRACE_SECONDS)
        if reply := kernel.read_reply():
            if not is_in_time:
                print_warning(f"Interrupted after {timeout_seconds:g} s. Variables are kept.")
            return reply[0] & RAISED if is_in_time else TIMED_OUT
        cause, self._kernel = kernel.terminate(), None
        cause = cause if is_in_time else f"was killed after {timeout_seconds:g} s"
        print_warning(f"Python {cause}. {STATE_LOST_MESSAGE}")
        return CRASHED if is_in_time else TIMED_OUT


def serve_forever(listener_fd: int) -> NoReturn:
    os.setsid()
    null_fd = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null_fd, fd)
    manager, listener = KernelManager(), socket.socket(fileno=listener_fd)
    while True:
        with listener.accept()[0] as client, suppress(OSError):
            manager.handle_client(client)

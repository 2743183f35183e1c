"""The supervisor's entry point in a pod. It completes its imports, and then waits for the pod to be claimed."""

import ctypes
import marshal
import os
import struct

from . import main as supervisor

PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2


def main(connection_fd: int, listener_fd: int, _token_digest: str) -> None:
    # No second connection is accepted.
    os.close(listener_fd)
    os.write(connection_fd, b".")
    length = int.from_bytes(_read_exactly(connection_fd, 4), "big")
    path, environment, seccomp_filters, limits = marshal.loads(_read_exactly(connection_fd, length))
    for name in [name for name in os.environ if name.startswith("KUBERNETES_")]:
        del os.environ[name]
    if image_python_path := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] += f":{image_python_path}"
    os.environ.update({"PATH": f"{path}:{os.environ.get('PATH', os.defpath)}", **environment})
    _install_seccomp_filter(seccomp_filters[os.uname().machine])
    supervisor.main(connection_fd, *limits)


def _install_seccomp_filter(instructions: bytes) -> None:
    """Add a seccomp filter to the container runtime's, which allows more system calls."""
    buffer = ctypes.create_string_buffer(instructions)
    program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(buffer))
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_SECCOMP) failed")


def _read_exactly(connection_fd: int, length: int) -> bytes:
    data = b""
    while len(data) < length:
        data += os.read(connection_fd, length - len(data)) or os._exit(0)
    return data

"""A seccomp filter that denies system calls which ordinary programs do not need."""

import errno
import functools
import platform
import struct

from workshed.sandbox.base import IsolationError

# System call numbers on x86_64 and aarch64.
DENIED_SYSCALLS = {
    "acct": (163, 89),
    "add_key": (248, 217),
    "bpf": (321, 280),
    "delete_module": (176, 106),
    "finit_module": (313, 273),
    "fsconfig": (431, 431),
    "fsmount": (432, 432),
    "fsopen": (430, 430),
    "fspick": (433, 433),
    "init_module": (175, 105),
    "io_uring_enter": (426, 426),
    "io_uring_register": (427, 427),
    "io_uring_setup": (425, 425),
    "kexec_file_load": (320, 294),
    "kexec_load": (246, 104),
    "keyctl": (250, 219),
    "mount": (165, 40),
    "mount_setattr": (442, 442),
    "move_mount": (429, 429),
    "open_by_handle_at": (304, 265),
    "open_tree": (428, 428),
    "perf_event_open": (298, 241),
    "pivot_root": (155, 41),
    "quotactl": (179, 60),
    "request_key": (249, 218),
    "setns": (308, 268),
    "swapoff": (168, 225),
    "swapon": (167, 224),
    "syslog": (103, 116),
    "umount2": (166, 39),
    "unshare": (272, 97),
    "userfaultfd": (323, 282),
}
# It allocates gigabytes faster than the disk watchdog can react. The C library then writes the blocks instead.
FALLOCATE = (285, 47)
SOCKET = (41, 198)
# Unix, IPv4, IPv6 and netlink. Others, such as vsock, can bypass the network namespace.
ALLOWED_SOCKET_FAMILIES = (1, 2, 10, 16)
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_X32_CALLS = 0x40000000


@functools.cache
def compile_filter(machine: str = platform.machine()) -> bytes:
    """Return the filter as a BPF program for the architecture `machine`."""
    if machine not in ARCHITECTURES:
        raise IsolationError(f"There is no seccomp table for {machine}.", "Use x86_64 or aarch64.")
    column, architecture = ARCHITECTURES[machine]
    allow, deny = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ERRNO | errno.EPERM)
    # Each instruction: operation, instructions to skip if true, and if false, operand.
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), deny]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), deny]
    for numbers in DENIED_SYSCALLS.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), deny]
    program += [(_IF_EQUAL, 0, 1, FALLOCATE[column]), (_RETURN, 0, 0, _ERRNO | errno.EOPNOTSUPP)]
    program += [(_IF_EQUAL, 1, 0, SOCKET[column]), allow, (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    for family in ALLOWED_SOCKET_FAMILIES:
        program += [(_IF_EQUAL, 0, 1, family), allow]
    program.append((_RETURN, 0, 0, _ERRNO | errno.EAFNOSUPPORT))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)

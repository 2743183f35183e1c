"""Lets a root server start sandboxes under other uids without changing any directory's permissions.

Bubblewrap resolves mount sources as the sandbox's uid, which cannot enter a data directory below a private home. So the
launcher thread has its own mount namespace, in which it binds each source to a path that any uid can access. No other
thread or process sees those mounts.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workshed.sandbox.base import Mount

# Never the source of a mount, so covering it hides nothing that is needed. It exists even without sysfs.
STAGING_DIRECTORY = Path("/sys")

_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_MNT_DETACH = 2

_libc = ctypes.CDLL(None, use_errno=True)


class MountStager:
    """A thread's private mount namespace. Only that thread can construct and use it, and it loses access to /sys."""

    def __init__(self) -> None:
        os.unshare(os.CLONE_NEWNS)
        # Unsharing also gave this thread its own umask.
        os.umask(0o022)
        _mount("", Path("/"), "", _MS_REC | _MS_SLAVE)
        # Only an optimisation, so it can fail: bubblewrap rereads the mount table after each of its mounts.
        _libc.umount2(bytes(STAGING_DIRECTORY), _MNT_DETACH)

    @contextmanager
    def stage_mounts(self, mounts: list[Mount]) -> Iterator[list[Mount]]:
        """Yield `mounts` with accessible sources. A namespace that is created in the block keeps its copy of them."""
        _mount("stage", STAGING_DIRECTORY, "tmpfs", 0, "mode=755")
        try:
            yield [_bind_source(mount, STAGING_DIRECTORY / str(index)) for index, mount in enumerate(mounts)]
        finally:
            _raise_on_error(_libc.umount2(bytes(STAGING_DIRECTORY), _MNT_DETACH))


def _bind_source(mount: Mount, staged_path: Path) -> Mount:
    if mount.source.is_dir():
        staged_path.mkdir()
    else:
        staged_path.touch()
    _mount(str(mount.source), staged_path, "", _MS_BIND | _MS_REC)
    return Mount(staged_path, mount.target, mount.is_writable)


def _mount(source: str, target: Path, filesystem_type: str, flags: int, options: str = "") -> None:
    result = _libc.mount(
        os.fsencode(source), bytes(target), filesystem_type.encode(), ctypes.c_ulong(flags), options.encode()
    )
    _raise_on_error(result, source or None)


def _raise_on_error(result: int, source: str | None = None) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), source)

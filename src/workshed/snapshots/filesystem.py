"""Walks untrusted directory trees by descriptor: no symlink is followed, and the depth is unlimited. It all blocks."""

import errno
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from workshed.wire.errors import ApiError

# Ancestors below this depth are closed, and reopened through "..".
MAX_OPEN_DEPTH = 32
# An entry was deleted or replaced since it was listed.
CHANGED_ERRNOS = frozenset({errno.ENOENT, errno.ELOOP, errno.EINVAL, errno.ENXIO})

_OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class TreeChangedError(ApiError):
    """A directory was moved while it was being read."""

    def __init__(self) -> None:
        super().__init__("A running command changed the container's directories while they were read.", status=409)


@dataclass(slots=True)
class OpenEntry:
    """A descriptor for reading. A directory that `is_unlocked` has more permissions than `status` until `close`."""

    descriptor: int
    status: os.stat_result
    is_unlocked: bool = False

    def close(self) -> None:
        if self.descriptor >= 0:
            try:
                if self.is_unlocked:
                    os.fchmod(self.descriptor, self.status.st_mode)
            finally:
                os.close(self.descriptor)
                self.descriptor = -1


class DirectoryStack:
    """The directories from a root down to the current one. It owns their descriptors."""

    def __init__(self, root: Path) -> None:
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        self._directories = [OpenEntry(descriptor, os.fstat(descriptor))]

    @property
    def descriptor(self) -> int:
        return self._directories[-1].descriptor

    def push(self, directory: OpenEntry) -> None:
        if len(self._directories) > MAX_OPEN_DEPTH:
            os.close(self.descriptor)
            self._directories[-1].descriptor = -1
        self._directories.append(directory)

    def pop(self) -> OpenEntry:
        """Go to the parent, and return the current directory for the caller to close. May raise `TreeChangedError`."""
        if len(self._directories) > 1 and (parent := self._directories[-2]).descriptor < 0:
            try:
                descriptor = os.open("..", _OPEN_FLAGS, dir_fd=self.descriptor)
            except FileNotFoundError, PermissionError:
                raise TreeChangedError from None
            if not os.path.samestat(os.fstat(descriptor), parent.status):
                os.close(descriptor)
                raise TreeChangedError
            parent.descriptor = descriptor
        return self._directories.pop()

    def close(self) -> None:
        while self._directories:
            self._directories.pop().close()


def open_entry(name: str | bytes | Path, parent_descriptor: int | None) -> OpenEntry:
    """Open a file or a directory, even if a command has removed its owner's permissions."""
    try:
        descriptor = os.open(name, _OPEN_FLAGS, dir_fd=parent_descriptor)
    except PermissionError:
        return _open_locked_entry(name, parent_descriptor)
    status = os.fstat(descriptor)
    if stat.S_ISDIR(status.st_mode) and not status.st_mode & stat.S_IXUSR and os.geteuid():
        os.close(descriptor)
        return _open_locked_entry(name, parent_descriptor)
    return OpenEntry(descriptor, status)


def find_extents(descriptor: int, size_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of each part of a file that is not a hole."""
    end = 0
    try:
        while end < size_bytes and (start := os.lseek(descriptor, end, os.SEEK_DATA)) < size_bytes:
            end = min(os.lseek(descriptor, start, os.SEEK_HOLE), size_bytes)
            yield start, end - start
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise


def create_link(spare_link: Path, name: str | bytes, parent_descriptor: int) -> None:
    """Create a hard link to the file of `spare_link`, which is a temporary link outside the tree."""
    try:
        os.link(spare_link, name, dst_dir_fd=parent_descriptor)
    except OSError as error:
        if error.errno != errno.EMLINK:
            raise
        # The file had as many links as the file system allows, so `spare_link` is the one too many.
        os.rename(spare_link, name, dst_dir_fd=parent_descriptor)


def _open_locked_entry(name: str | bytes | Path, parent_descriptor: int | None) -> OpenEntry:
    # The handle pins the inode, so that no symlink can redirect the change of mode.
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent_descriptor)
    try:
        if stat.S_ISLNK((status := os.fstat(handle)).st_mode):
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), name)
        path, is_directory = f"/proc/self/fd/{handle}", stat.S_ISDIR(status.st_mode)
        os.chmod(path, status.st_mode | stat.S_IRUSR | (stat.S_IXUSR if is_directory else 0))
        try:
            return OpenEntry(os.open(path, os.O_RDONLY | os.O_NONBLOCK), status, is_unlocked=is_directory)
        finally:
            if not is_directory:
                os.chmod(path, status.st_mode)
    finally:
        os.close(handle)

"""What is known about a working copy as of its last snapshot, so that the next capture reads only what has changed.

A file is unchanged if it has the size, mode and mtime of its entry, its directory has the same inode and path, and its
ctime, which no command can set, precedes the last capture. So the cache needs a record only for each directory.
"""

import hashlib
import time
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec import MsgspecError, Struct, msgpack

from workshed.sandbox.guest.common.change_tracker import ChangeTracker
from workshed.snapshots.temporary_names import NameLog, NameTracker
from workshed.store.snapshot_objects import EMPTY, Digest

# The clock of file timestamps.
CLOCK_REALTIME_COARSE = 5
# For one working copy. If it has more, each capture scans all of them.
MAX_WATCHED_DIRECTORIES = 20_000
WATCH_LIMIT_PATH = Path("/proc/sys/fs/inotify/max_user_watches")

_change_tracker = ChangeTracker()
_name_tracker = NameTracker()
_all_watch_keys: set[tuple[int, int]] = set()


class DirectoryLocation(NamedTuple):
    """Where a directory was. It has no name, since the cache outlives deleted files."""

    parent_inode: int
    path_hash: bytes


class ChangeCache(Struct):
    """The state of the directories that `snapshot` was captured from or restored to."""

    snapshot: Digest = EMPTY
    started_ns: int = 0
    directories: dict[int, DirectoryLocation] = {}
    # The directories that contain a hard link. A write through one link raises no event for the others.
    link_directories: set[int] = set()
    # The files that may have changed since without a new ctime.
    unstable_inodes: set[int] = set()

    def add_ancestors(self, inodes: Iterable[int]) -> set[int]:
        """Return these directories and all above them."""
        all_inodes = set()
        for inode in inodes:
            while inode in self.directories and inode not in all_inodes:
                all_inodes.add(inode)
                inode = self.directories[inode].parent_inode
        return all_inodes

    def save(self, path: Path) -> None:
        path.write_bytes(msgpack.encode(self))

    @classmethod
    def load(cls, path: Path) -> ChangeCache:
        """Read a saved cache. One that is missing or damaged is empty, and one that is outdated is still correct."""
        try:
            return msgpack.decode(path.read_bytes(), type=cls)
        except OSError, MsgspecError:
            return cls()


class DirectoryWatcher:
    """Watches each directory of one working copy with inotify: for its first change, and for temporary names."""

    def __init__(self) -> None:
        self._keys: set[tuple[int, int]] = set()
        self._untracked_inodes: set[int] = set()
        self._name_log = NameLog()
        self._name_watches: dict[int, int] = {}
        self._is_log_incomplete = False

    def list_changed(self) -> set[int]:
        """Return the inodes of the directories that may have changed since `watch`."""
        return {inode for _, inode in _change_tracker.select_changed(self._keys)} | self._untracked_inodes

    def watch(self, inode: int, descriptor: int) -> None:
        """Start to watch a directory, before it is listed."""
        key = id(self), inode
        is_full = len(self._keys) >= MAX_WATCHED_DIRECTORIES or len(_all_watch_keys) >= _read_max_directory_count()
        if is_full and key not in self._keys:
            self.invalidate(inode)
            return
        self._keys.add(key)
        _all_watch_keys.add(key)
        _change_tracker.begin_scan(key, should_watch=True)
        _change_tracker.watch_directory(key, descriptor)
        if (watch := _name_tracker.add_watch(descriptor, self._name_log)) is None:
            self.invalidate(inode)
        else:
            self._name_watches[inode] = watch

    def invalidate(self, inode: int) -> None:
        """Report a directory as changed."""
        self._untracked_inodes.add(inode)

    def begin_scan(self, has_processes: bool) -> set[int] | None:
        """Return the directories that the caller must scan, or None for all."""
        log = _name_tracker.take_entries(self._name_log)
        is_exact = not (log.may_have_temporary_name or self._is_log_incomplete or self._untracked_inodes)
        # A process may remove one of these names before the scan sees it, which the next log would not reveal.
        self._is_log_incomplete = has_processes and bool(log.names or log.may_have_temporary_name)
        changed_inodes, self._untracked_inodes = self.list_changed(), set()
        return changed_inodes if is_exact else None

    def unwatch(self, inodes: Collection[int] | None = None) -> None:
        """Stop watching these directories, or all."""
        keys = set(self._keys) if inodes is None else {(id(self), inode) for inode in inodes}
        for key in keys:
            _change_tracker.remove_watches(key)
            if watch := self._name_watches.pop(key[1], None):
                _name_tracker.remove_watch(watch, self._name_log)
        self._keys -= keys
        _all_watch_keys.difference_update(keys)


def read_file_clock() -> int:
    """Return a time in nanoseconds that no later change of a file precedes."""
    return time.clock_gettime_ns(CLOCK_REALTIME_COARSE)


@cache
def _read_max_directory_count() -> int:
    """Return how many directories, with two watches each, use half of a limit that commands may share."""
    try:
        return int(WATCH_LIMIT_PATH.read_text()) // 4
    except OSError:
        return MAX_WATCHED_DIRECTORIES


def hash_path(parent_hash: bytes, name: bytes) -> bytes:
    return hashlib.blake2b(parent_hash + name, digest_size=12).digest()

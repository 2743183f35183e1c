"""Walks a working copy, and encodes what has changed since its last snapshot."""

import errno
import heapq
import os
import stat
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import batched
from operator import attrgetter
from pathlib import Path

from msgspec import structs

from workshed.snapshots import manifest
from workshed.snapshots.change_cache import ChangeCache, DirectoryLocation, DirectoryWatcher, hash_path, read_file_clock
from workshed.snapshots.encoder import ObjectSink, encode_directory, encode_file
from workshed.snapshots.filesystem import CHANGED_ERRNOS, DirectoryStack, open_entry
from workshed.snapshots.manifest import MODE_MASK, UNSTORED, Entry
from workshed.snapshots.open_files import OpenFiles, find_open_files
from workshed.snapshots.reader import SnapshotReader
from workshed.snapshots.steps import Steps
from workshed.store.snapshot_objects import EMPTY, Digest

# A file that changes while it is read is read again, unless it is so large that it would change again.
MAX_READ_ATTEMPTS = 3
MAX_REREAD_BYTES = 16 * 2**20
# One sort holds the GIL, so a longer listing is sorted in parts.
MAX_SORTED_NAMES = 20_000
ROOT_MODE = stat.S_IFDIR | 0o755

# A running command can also lock an entry after it was unlocked, or hold a lease on it.
_SKIPPED_ERRNOS = CHANGED_ERRNOS | {errno.EACCES, errno.EPERM, errno.EWOULDBLOCK}


class _NewHardLinkError(Exception):
    """A partial scan has found a hard link whose other names it may have skipped."""


@dataclass(slots=True)
class _Directory:
    """A directory on the path that is being scanned. `entry` is complete but for its content."""

    entry: Entry
    inode: int
    path_hash: bytes
    old_digest: Digest
    old_entries: list[Entry]
    entries: list[Entry] = field(default_factory=list)
    # Those that remain to be scanned, last first, each with its digest in the last snapshot.
    subdirectories: list[tuple[bytes, Digest]] = field(default_factory=list)


class TreeScanner:
    """One scan of the roots in `directory`. Without a `watcher`, it reads no file's content."""

    def __init__(
        self,
        directory: Path,
        root_names: Sequence[str],
        cache: ChangeCache,
        reader: SnapshotReader,
        sink: ObjectSink,
        watcher: DirectoryWatcher | None,
    ) -> None:
        self._directory = directory
        self._root_names = sorted(map(os.fsencode, root_names))
        self._cache = cache
        self._reader = reader
        self._sink = sink
        self._watcher = watcher
        self._new_cache = ChangeCache()
        # The inodes of the directories to scan, or None for all.
        self._dirty_inodes: set[int] | None = None
        self._unstable_inodes: set[int] = set()
        self._linked_entries: dict[tuple[int, int], Entry] = {}

    def scan(self, process_ids: Sequence[int], is_watched: bool) -> Steps[tuple[Entry, ChangeCache]]:
        """Return the snapshot as a directory's entry, and its cache. If `is_watched`, inotify may limit the scan."""
        # In this order, each source covers the changes that the previous one was too early for.
        started_ns = read_file_clock()
        open_files = find_open_files(process_ids, self._directory.stat().st_dev) if process_ids else OpenFiles()
        self._unstable_inodes = self._cache.unstable_inodes | open_files.mapped_inodes
        if self._watcher:
            changed_inodes = self._watcher.begin_scan(has_processes=bool(process_ids))
            is_reliable = is_watched and not open_files.may_evade_inotify
            if is_reliable and changed_inodes is not None and not changed_inodes & self._cache.link_directories:
                self._dirty_inodes = self._cache.add_ancestors(changed_inodes)
        try:
            root = yield from self._scan_roots()
        except _NewHardLinkError:
            self._dirty_inodes = None
            root = yield from self._scan_roots()
        cache = self._new_cache
        cache.snapshot, cache.started_ns = root.digest, started_ns
        cache.unstable_inodes = open_files.mapped_inodes | open_files.written_inodes
        return root, cache

    def _scan_roots(self) -> Steps[Entry]:
        self._new_cache = ChangeCache()
        if self._dirty_inodes is not None:
            self._new_cache.directories = self._cache.directories.copy()
            self._new_cache.link_directories = self._cache.link_directories
            for inode in self._dirty_inodes:
                del self._new_cache.directories[inode]
        with closing(DirectoryStack(self._directory)) as stack:
            old_roots = yield from self._reader.list_directory_steps(self._cache.snapshot, ())
            path = [_Directory(Entry(b"", ROOT_MODE, 0), 0, b"", self._cache.snapshot, old_roots)]
            for name in self._root_names:
                # A missing root is an error, since a snapshot without it would replace the only copy of its files.
                os.lstat(name, dir_fd=stack.descriptor)
            yield from self._scan_entries(path[0], stack.descriptor, self._root_names, is_known=False)
            while True:
                if path[-1].subdirectories:
                    if subdirectory := (yield from self._enter_directory(path[-1], stack)):
                        path.append(subdirectory)
                    continue
                stack.pop().close()
                entry = yield from self._finish_directory(path.pop())
                if not path:
                    break
                if len(path) > 1:
                    path[-1].entries.append(entry)
                elif entry.digest:
                    path[-1].entries.append(structs.replace(entry, mode=ROOT_MODE, mtime_ns=0))
        if self._watcher:
            old_inodes = self._cache.directories.keys() if self._dirty_inodes is None else self._dirty_inodes
            self._watcher.unwatch([inode for inode in old_inodes if inode not in self._new_cache.directories])
        return entry

    def _enter_directory(self, parent: _Directory, stack: DirectoryStack) -> Steps[_Directory | None]:
        name, old_digest = parent.subdirectories.pop()
        try:
            opened = open_entry(name, stack.descriptor)
        except OSError as error:
            self._skip_entry(parent, error)
            return None
        if not stat.S_ISDIR(opened.status.st_mode):
            opened.close()
            return None
        stack.push(opened)
        inode, location = opened.status.st_ino, DirectoryLocation(parent.inode, hash_path(parent.path_hash, name))
        self._new_cache.directories[inode] = location
        if self._watcher:
            self._watcher.watch(inode, opened.descriptor)
        upcoming_digests = (digest for _, digest in reversed(parent.subdirectories))
        old_entries = yield from self._reader.list_directory_steps(old_digest, upcoming_digests)
        directory = _Directory(_build_entry(name, opened.status), inode, location.path_hash, old_digest, old_entries)
        try:
            names = _list_names(opened.descriptor)
        except OSError as error:
            self._skip_entry(directory, error)
            names = []
        yield from self._scan_entries(directory, opened.descriptor, names, self._is_known(inode, location.path_hash))
        return directory

    def _scan_entries(self, directory: _Directory, descriptor: int, names: list[bytes], is_known: bool) -> Steps[None]:
        """Add the entries of files, symlinks and clean subdirectories, and list the other subdirectories."""
        old_entries = {entry.name: entry for entry in directory.old_entries}
        for name in names:
            old = old_entries.get(name)
            try:
                status = os.lstat(name, dir_fd=descriptor)
                if stat.S_ISREG(status.st_mode):
                    entry = old if old and is_known and self._is_unchanged(old, status) else None
                    if status.st_nlink > 1:
                        entry = yield from self._scan_hard_link(directory, descriptor, name, status, entry)
                    if entry := entry or (yield from self._read_file(descriptor, name, status)):
                        directory.entries.append(entry)
                elif stat.S_ISLNK(status.st_mode):
                    target = os.readlink(name, dir_fd=descriptor)
                    entry = structs.replace(_build_entry(name, status), size_bytes=len(target), target=target)
                    directory.entries.append(entry)
                elif stat.S_ISDIR(status.st_mode):
                    old = old if old and old.is_directory else None
                    if old and self._is_clean(status.st_ino, directory, name):
                        directory.entries.append(old)
                    else:
                        directory.subdirectories.append((name, old.digest if old else EMPTY))
            except OSError as error:
                self._skip_entry(directory, error)
        directory.subdirectories.reverse()

    def _finish_directory(self, directory: _Directory) -> Steps[Entry]:
        entries, digest = sorted(directory.entries, key=attrgetter("name")), directory.old_digest
        if entries != directory.old_entries:
            digest = yield from encode_directory(self._sink, entries)
        data_bytes = sum(
            entry.data_bytes
            for entry in entries
            if not entry.link_id or entry.link_id == hash_path(directory.path_hash, entry.name)
        )
        return structs.replace(directory.entry, data_bytes=data_bytes, digest=digest)

    def _scan_hard_link(
        self, directory: _Directory, descriptor: int, name: bytes, status: os.stat_result, unchanged: Entry | None
    ) -> Steps[Entry | None]:
        """Return the entry of a file with several names. Its `link_id` derives from the first path that has it."""
        if self._dirty_inodes is not None:
            if not (unchanged and directory.inode in self._cache.link_directories):
                raise _NewHardLinkError
            return unchanged
        self._new_cache.link_directories.add(directory.inode)
        # With the mtime, since a command may free an inode and reuse it during the scan.
        key = status.st_ino, status.st_mtime_ns
        if key not in self._linked_entries:
            if not (entry := unchanged or (yield from self._read_file(descriptor, name, status))):
                return None
            self._linked_entries[key] = structs.replace(entry, link_id=hash_path(directory.path_hash, name))
        return structs.replace(self._linked_entries[key], name=name)

    def _read_file(self, parent_descriptor: int, name: bytes, status: os.stat_result) -> Steps[Entry | None]:
        if not self._watcher:
            version = b"%d %d %d" % (status.st_ino, status.st_ctime_ns, status.st_size)
            digest = manifest.compute_digest(UNSTORED, version) if status.st_size else EMPTY
            return structs.replace(_build_entry(name, status), size_bytes=status.st_size, digest=digest)
        with closing(open_entry(name, parent_descriptor)) as file:
            if not stat.S_ISREG(file.status.st_mode):
                return None
            latest_status = file.status
            for _ in range(MAX_READ_ATTEMPTS):
                status = latest_status
                content = yield from encode_file(self._sink, file.descriptor, status)
                latest_status = os.fstat(file.descriptor)
                is_stable = (latest_status.st_mtime_ns, latest_status.st_size) == (status.st_mtime_ns, status.st_size)
                if is_stable or status.st_size > MAX_REREAD_BYTES:
                    break
        return structs.replace(_build_entry(name, status), **content._asdict())

    def _is_unchanged(self, old: Entry, status: os.stat_result) -> bool:
        # A file system with coarse timestamps rounds down by up to two seconds.
        changed_ns = status.st_ctime_ns + (0 if status.st_ctime_ns % 10**9 else 2 * 10**9)
        return (
            changed_ns < self._cache.started_ns
            and old.mtime_ns == status.st_mtime_ns
            and old.size_bytes == status.st_size
            and old.mode == status.st_mode & MODE_MASK
            and status.st_ino not in self._unstable_inodes
        )

    def _is_known(self, inode: int, path_hash: bytes) -> bool:
        """Return whether the last snapshot had this directory at this path."""
        location = self._cache.directories.get(inode)
        return location is not None and location.path_hash == path_hash

    def _is_clean(self, inode: int, parent: _Directory, name: bytes) -> bool:
        """Return whether inotify proves that a subdirectory's tree is as in the last snapshot."""
        if self._dirty_inodes is None or inode in self._dirty_inodes:
            return False
        return self._cache.directories.get(inode) == (parent.inode, hash_path(parent.path_hash, name))

    def _skip_entry(self, directory: _Directory, error: OSError) -> None:
        """Leave out an entry that a running command has changed. The next capture scans all directories."""
        if error.errno not in _SKIPPED_ERRNOS or not directory.inode:
            raise error
        if self._watcher:
            self._watcher.invalidate(directory.inode)


def _list_names(descriptor: int) -> list[bytes]:
    parts = batched(map(os.fsencode, os.listdir(descriptor)), MAX_SORTED_NAMES, strict=False)
    return list(heapq.merge(*map(sorted, parts)))


def _build_entry(name: bytes, status: os.stat_result) -> Entry:
    # A command can set any time, and the format has 64 bits.
    return Entry(name, status.st_mode & MODE_MASK, max(-(2**63), min(status.st_mtime_ns, 2**64 - 1)))

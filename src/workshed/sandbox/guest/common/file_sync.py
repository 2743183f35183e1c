"""Synchronises directories between a pod and the server, by sending the changes since the last exchange.

The stream is a depth-first walk with one record for each entry. Stored container snapshots use the same format. Neither
the stream nor the directories are trusted, so every entry is opened relative to a descriptor, and no symlink is
followed. All functions block.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase

from .change_tracker import ChangeTracker

MAX_DEPTH = 64
CHUNK_BYTES = 2**18
MAX_LINK_BYTES = 4095
# Up to this many entries, a scan costs less than inotify watches.
MAX_UNWATCHED_ENTRIES = 100

ENTER, LEAVE, FILE, LINK, DELETE = range(5)
# The record type, the name's length, the mode, the mtime in nanoseconds and the content's length.
HEADER = struct.Struct("!BBHqQ")
END = HEADER.pack(LEAVE, 0, 0, 0, 0)

_CLOCK_REALTIME_COARSE = 5
_ZEROS = bytes(CHUNK_BYTES)

Fingerprint = tuple[int, int, int, int]


class SyncError(Exception):
    """The peer sent a malformed stream or exceeded a limit. The model reads the message."""


class TooLargeError(SyncError):
    """The peer sent more than `max_bytes`."""


class DirectoryState(dict[str, "DirectoryState | Fingerprint"]):
    """A directory's entries as of the last exchange."""

    mode = -1

    def count_entries(self) -> int:
        return len(self) + sum(entry.count_entries() for entry in self.values() if isinstance(entry, DirectoryState))


class SyncRoot:
    """A synchronised directory tree, which the stream identifies by `name`."""

    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self.path = path
        self.state = DirectoryState()
        self.is_large = False


class SyncSender:
    """Writes changes to `stream`. `preamble` precedes the first change, so nothing is written if there is none."""

    def __init__(self, stream: BufferedIOBase, change_tracker: ChangeTracker, preamble: bytes = b"") -> None:
        self._stream = stream
        self._change_tracker = change_tracker
        self._pending_records = [preamble]

    def send(self, roots: Iterable[SyncRoot], is_full_scan: bool = False) -> bool:
        """Send the changes in `roots`, and return whether there were any. The caller writes `END`.

        Only a full scan detects writes to memory-mapped files.
        """
        for root in roots:
            if is_full_scan or not self._change_tracker.is_unchanged(root):
                self._change_tracker.begin_scan(root, should_watch=root.is_large)
                with _open_entry(root.path, None, os.O_DIRECTORY) as directory_fd:
                    self._send_directory(root, root.name, directory_fd, root.state, 0)
                root.is_large = root.state.count_entries() > MAX_UNWATCHED_ENTRIES
        return not self._pending_records

    def _send_directory(self, root: SyncRoot, name: str, directory_fd: int, state: DirectoryState, depth: int) -> None:
        self._change_tracker.watch_directory(root, directory_fd)
        mode = os.fstat(directory_fd).st_mode & 0o777
        self._pending_records.append(_pack_record(ENTER, name, mode))
        if depth and mode != state.mode:
            state.mode = mode
            self._write_record(b"")
        if ~mode & 0o500 and os.geteuid():
            os.fchmod(directory_fd, mode | 0o500)
        entries = _list_entries(directory_fd)
        for deleted_name in state.keys() - entries.keys():
            del state[deleted_name]
            self._write_record(_pack_record(DELETE, deleted_name))
        for name, status in entries.items():
            try:
                if not stat.S_ISDIR(status.st_mode):
                    if state.get(name) != _get_fingerprint(status):
                        state[name] = self._send_file(name, directory_fd, status)
                elif depth < MAX_DEPTH:
                    with _open_entry(name, directory_fd, os.O_DIRECTORY) as subdirectory_fd:
                        self._send_directory(
                            root, name, subdirectory_fd, _get_subdirectory_state(state, name), depth + 1
                        )
            except _EntryChangedError:
                continue
        if self._pending_records:
            self._pending_records.pop()
        else:
            self._write_record(END)

    def _send_file(self, name: str, directory_fd: int, status: os.stat_result) -> Fingerprint:
        if stat.S_ISLNK(status.st_mode):
            try:
                target = os.fsencode(os.readlink(name, dir_fd=directory_fd))
            except OSError:
                raise _EntryChangedError from None
            self._write_record(_pack_record(LINK, name, size_bytes=len(target)) + target)
            return _get_fingerprint(status)
        with _open_entry(name, directory_fd) as file_fd:
            status = os.fstat(file_fd)
            if not stat.S_ISREG(status.st_mode):
                raise _EntryChangedError
            # A second write within one clock tick would not change the fingerprint, and would never be sent.
            if 0 <= status.st_ctime_ns - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < 10**8:
                time.sleep(time.clock_getres(_CLOCK_REALTIME_COARSE))
            remaining_bytes = status.st_size
            self._write_record(_pack_record(FILE, name, status.st_mode & 0o777, status.st_mtime_ns, remaining_bytes))
            while remaining_bytes:
                # A file that was truncated meanwhile is padded, and sent again in the next exchange.
                chunk = os.read(file_fd, min(remaining_bytes, CHUNK_BYTES)) or _ZEROS[:remaining_bytes]
                self._stream.write(chunk)
                remaining_bytes -= len(chunk)
        return _get_fingerprint(status)

    def _write_record(self, record: bytes) -> None:
        self._stream.write(b"".join(self._pending_records) + record)
        self._pending_records.clear()


class SyncReceiver:
    """Applies the changes that it reads from `stream`."""

    def __init__(self, stream: BufferedIOBase, max_bytes: int = 2**63, max_entries: int = 2**63) -> None:
        self._stream = stream
        self._max_bytes = self._remaining_bytes = max_bytes
        self._max_entries = max_entries
        # Each entry can be deleted and replaced by a new one, which takes two records if it is a directory.
        self._remaining_records = 3 * max_entries

    def receive(self, roots: Iterable[SyncRoot]) -> bool:
        """Apply changes to `roots` until `END`, and return whether there were any."""
        roots_by_name = {root.name: root for root in roots}
        has_changed = False
        for record_type, name, *_ in self._read_records():
            if record_type != ENTER or name not in roots_by_name:
                raise SyncError("the pod sent a folder that was not asked for")
            has_changed = True
            with _open_entry(roots_by_name[name].path, None, os.O_DIRECTORY) as directory_fd:
                self._receive_directory(directory_fd, roots_by_name[name].state, 0)
        if has_changed and sum(root.state.count_entries() for root in roots_by_name.values()) > self._max_entries:
            raise self._build_entry_limit_error()
        return has_changed

    def _read_records(self) -> Iterator[tuple[int, str, int, int, int]]:
        while True:
            record_type, length, mode, mtime_ns, size_bytes = HEADER.unpack(self._read_exactly(HEADER.size))
            if record_type == LEAVE:
                return
            name = os.fsdecode(self._read_exactly(length))
            if record_type > DELETE or name in ("", ".", "..") or "/" in name or "\0" in name:
                raise SyncError("the pod sent a malformed entry")
            self._remaining_records -= 1
            self._remaining_bytes -= size_bytes
            if self._remaining_records < 0:
                raise self._build_entry_limit_error()
            if self._remaining_bytes < 0:
                raise TooLargeError(f"they take more than {self._max_bytes >> 20:,} MiB")
            yield record_type, name, mode & 0o777, mtime_ns, size_bytes

    def _receive_directory(self, directory_fd: int, state: DirectoryState, depth: int) -> None:
        if ~os.fstat(directory_fd).st_mode & 0o700:
            os.fchmod(directory_fd, os.fstat(directory_fd).st_mode | 0o700)
        for record_type, name, mode, mtime_ns, size_bytes in self._read_records():
            if record_type == DELETE:
                _remove_entry(name, directory_fd)
                state.pop(name, None)
            elif record_type == FILE:
                state[name] = self._receive_file(name, directory_fd, mode, mtime_ns, size_bytes)
            elif record_type == LINK:
                target = self._read_exactly(size_bytes) if size_bytes <= MAX_LINK_BYTES else b""
                if not target or b"\0" in target:
                    raise SyncError("the pod sent a malformed link")
                _remove_entry(name, directory_fd)
                os.symlink(target, name, dir_fd=directory_fd)
                state[name] = _get_fingerprint(os.lstat(name, dir_fd=directory_fd))
            elif depth < MAX_DEPTH:
                if not _is_directory(name, directory_fd):
                    _remove_entry(name, directory_fd)
                    os.mkdir(name, 0o700, dir_fd=directory_fd)
                with _open_entry(name, directory_fd, os.O_DIRECTORY) as subdirectory_fd:
                    subdirectory_state = _get_subdirectory_state(state, name)
                    subdirectory_state.mode = mode | 0o700
                    os.fchmod(subdirectory_fd, subdirectory_state.mode)
                    self._receive_directory(subdirectory_fd, subdirectory_state, depth + 1)
            else:
                raise SyncError("the pod sent folders that are nested too deeply")

    def _receive_file(self, name: str, directory_fd: int, mode: int, mtime_ns: int, size_bytes: int) -> Fingerprint:
        """Replace the file atomically, so that an interrupted transfer keeps the old content."""
        temporary_name = f".incoming-{os.urandom(8).hex()}"
        with open(
            os.open(temporary_name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory_fd), "wb"
        ) as file:
            try:
                for start in range(0, size_bytes, CHUNK_BYTES):
                    chunk = self._read_exactly(min(size_bytes - start, CHUNK_BYTES))
                    # A sparse file stays sparse.
                    if chunk == _ZEROS:
                        file.seek(len(chunk), os.SEEK_CUR)
                    else:
                        file.write(chunk)
                file.truncate(size_bytes)
                os.fchmod(file.fileno(), mode | 0o400)
                os.utime(file.fileno(), ns=(mtime_ns, mtime_ns))
                if _is_directory(name, directory_fd):
                    _remove_entry(name, directory_fd)
                os.rename(temporary_name, name, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
            except BaseException:
                _remove_entry(temporary_name, directory_fd)
                raise
            return _get_fingerprint(os.fstat(file.fileno()))

    def _read_exactly(self, length: int) -> bytes:
        data = self._stream.read(length)
        if len(data) < length:
            raise ConnectionResetError("the connection closed")
        return data

    def _build_entry_limit_error(self) -> SyncError:
        return SyncError(f"there are more than {self._max_entries:,} of them")


class _EntryChangedError(OSError):
    """An entry was deleted or changed its type between being listed and being opened."""


@contextmanager
def _open_entry(name: str, directory_fd: int | None, flags: int = 0) -> Iterator[int]:
    flags |= os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        try:
            fd = os.open(name, flags, dir_fd=directory_fd)
        except PermissionError:
            # A file without the owner's read permission would otherwise be lost.
            required_mode = 0o500 if flags & os.O_DIRECTORY else 0o400
            os.chmod(name, os.lstat(name, dir_fd=directory_fd).st_mode | required_mode, dir_fd=directory_fd)
            fd = os.open(name, flags, dir_fd=directory_fd)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.EACCES):
            raise _EntryChangedError(error.errno, error.strerror) from None
        raise
    try:
        yield fd
    finally:
        os.close(fd)


def _list_entries(directory_fd: int) -> dict[str, os.stat_result]:
    """Return the files, directories and symlinks. Pipes, sockets and devices are useless without their processes."""
    entries = {}
    for name in os.listdir(directory_fd):
        with suppress(FileNotFoundError, PermissionError):
            status = os.lstat(name, dir_fd=directory_fd)
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                entries[name] = status
    return entries


def _get_subdirectory_state(state: DirectoryState, name: str) -> DirectoryState:
    entry = state.get(name)
    if not isinstance(entry, DirectoryState):
        entry = state[name] = DirectoryState()
    return entry


def _is_directory(name: str, directory_fd: int) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=directory_fd).st_mode)
    except FileNotFoundError:
        return False


def _remove_entry(name: str, directory_fd: int) -> None:
    if _is_directory(name, directory_fd):
        shutil.rmtree(name, dir_fd=directory_fd)
    else:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=directory_fd)


def _pack_record(record_type: int, name: str, mode: int = 0, mtime_ns: int = 0, size_bytes: int = 0) -> bytes:
    encoded_name = os.fsencode(name)
    return (
        HEADER.pack(record_type, len(encoded_name), mode, max(0, min(mtime_ns, 2**63 - 1)), size_bytes) + encoded_name
    )


def _get_fingerprint(status: os.stat_result) -> Fingerprint:
    return status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size

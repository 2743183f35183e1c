"""Writes directory trees to an archive. The trees are untrusted: no link is followed, and no path is resolved twice."""

import os
import stat
import tarfile
import time
from collections.abc import Callable
from compression import zstd
from contextlib import closing
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import NamedTuple

from workshed.backup.format import CHUNK_BYTES, LOCATION_HEADER, MAX_PATH_LENGTH, MODE_MASK
from workshed.snapshots.filesystem import CHANGED_ERRNOS, DirectoryStack, find_extents, open_entry


class _Directory(NamedTuple):
    # None if it is too long.
    path: str | None
    unread_names: list[str]


class ArchiveWriter:
    """Writes tar entries to a compressed stream."""

    def __init__(self, stream: zstd.ZstdFile) -> None:
        self._stream = stream
        # The member name of each file that has several hard links, by device, inode and time, since inodes are reused.
        self._link_targets: dict[tuple[int, int, int], str] = {}
        self._long_path_numbers = count()

    def add_bytes(self, name: str, content: bytes) -> None:
        member = tarfile.TarInfo(name)
        member.size, member.mode, member.mtime = len(content), 0o600, int(time.time())
        self._stream.write(member.tobuf() + content + _build_padding(len(content)))

    def add_file(self, source: Path, name: str) -> None:
        """Add a top-level file. It is the operator's, so it may be a symbolic link."""
        with source.open("rb") as file:
            self._write_file(self._build_member(name, 0, name, os.fstat(file.fileno())), file.fileno())

    def add_tree(self, root: Path, path: str, is_included: Callable[[str], bool]) -> None:
        """Add `root` as `path`, with those of its children whose name `is_included`. Its parent must have been added.

        The depth is unlimited. May raise `TreeChangedError`.
        """
        root_depth = path.count("/")
        with closing(DirectoryStack(root)) as stack:
            directories = [_Directory(path, list(filter(is_included, _list_names(stack.descriptor))))]
            self._write_header(self._build_member(path, root_depth, root.name, os.fstat(stack.descriptor)))
            while directories:
                if not directories[-1].unread_names:
                    directories.pop()
                    stack.pop().close()
                elif subdirectory := self._add_entry(stack, directories[-1], root_depth + len(directories)):
                    directories.append(subdirectory)

    def finish(self) -> None:
        self._stream.write(bytes(2 * tarfile.BLOCKSIZE))

    def _add_entry(self, stack: DirectoryStack, parent: _Directory, depth: int) -> _Directory | None:
        """Add the next entry of `parent`. Enter it if it is a directory, and return its listing."""
        name, parent_descriptor = parent.unread_names.pop(), stack.descriptor
        path = f"{parent.path}/{name}" if parent.path and len(parent.path) < MAX_PATH_LENGTH else None
        try:
            status = os.lstat(name, dir_fd=parent_descriptor)
            if stat.S_ISLNK(status.st_mode):
                member = self._build_member(path, depth, name, status)
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(name, dir_fd=parent_descriptor)
                self._write_header(member)
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
                # Pipes, sockets and devices contain no data.
                return None
            entry = open_entry(name, parent_descriptor)
        except OSError as error:
            if error.errno in CHANGED_ERRNOS:
                return None
            raise
        member = self._build_member(path, depth, name, entry.status)
        if member.isdir():
            stack.push(entry)
            self._write_header(member)
            return _Directory(path, _list_names(entry.descriptor))
        with closing(entry):
            if stat.S_ISREG(entry.status.st_mode):
                self._write_file_or_link(member, entry.descriptor, entry.status)
        return None

    def _build_member(self, path: str | None, depth: int, name: str, status: os.stat_result) -> tarfile.TarInfo:
        member = tarfile.TarInfo(path or f"long-paths/{next(self._long_path_numbers)}")
        member.type = tarfile.DIRTYPE if stat.S_ISDIR(status.st_mode) else tarfile.REGTYPE
        member.mode = status.st_mode & MODE_MASK
        # To the nanosecond: a workspace file with another time counts as changed.
        member.pax_headers = {"mtime": f"{Decimal(status.st_mtime_ns).scaleb(-9):f}"}
        if path is None:
            member.pax_headers = {**member.pax_headers, LOCATION_HEADER: f"{depth}/{name}"}
        return member

    def _write_file_or_link(self, member: tarfile.TarInfo, descriptor: int, status: os.stat_result) -> None:
        inode = status.st_dev, status.st_ino, status.st_mtime_ns
        if status.st_nlink > 1 and (target := self._link_targets.setdefault(inode, member.name)) != member.name:
            member.type, member.linkname = tarfile.LNKTYPE, target
            self._write_header(member)
        else:
            self._write_file(member, descriptor)

    def _write_file(self, member: tarfile.TarInfo, descriptor: int) -> None:
        size_bytes = os.fstat(descriptor).st_size
        extents = list(find_extents(descriptor, size_bytes))
        member.size, sparse_map = sum(length for _, length in extents), b""
        if member.size < size_bytes:
            # GNU tar's sparse format 1.0, in which the data starts with a map of the extents.
            extents.append((size_bytes, 0))
            sparse_map = b"%d\n" % len(extents) + b"".join(b"%d\n%d\n" % extent for extent in extents)
            sparse_map += _build_padding(len(sparse_map))
            member.size += len(sparse_map)
            headers = {"major": "1", "minor": "0", "name": member.name, "realsize": str(size_bytes)}
            member.pax_headers = {
                **member.pax_headers,
                **{f"GNU.sparse.{key}": value for key, value in headers.items()},
            }
        self._write_header(member)
        self._stream.write(sparse_map)
        for start, length in extents:
            for offset in range(start, start + length, CHUNK_BYTES):
                chunk_bytes = min(CHUNK_BYTES, start + length - offset)
                # Padded if the file has shrunk, since the header has its size.
                self._stream.write(os.pread(descriptor, chunk_bytes, offset).ljust(chunk_bytes, b"\0"))
        self._stream.write(_build_padding(member.size))

    def _write_header(self, member: tarfile.TarInfo) -> None:
        self._stream.write(member.tobuf(tarfile.PAX_FORMAT))


def _list_names(descriptor: int) -> list[str]:
    return sorted(os.listdir(descriptor), reverse=True)


def _build_padding(size_bytes: int) -> bytes:
    return bytes(-size_bytes % tarfile.BLOCKSIZE)

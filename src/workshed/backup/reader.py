"""Verifies and extracts an archive. Entries are created relative to descriptors, so none can escape the target."""

import os
import tarfile
from collections.abc import Iterator
from compression import zstd
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import msgspec

from workshed.backup.format import (
    CHUNK_BYTES,
    DATABASE,
    LOCATION_HEADER,
    MANIFEST,
    MODE_MASK,
    TOP_LEVEL_NAMES,
    BackupError,
    Manifest,
)
from workshed.snapshots.filesystem import create_link
from workshed.store.migrate import REVISION

_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class _Entry(NamedTuple):
    member: tarfile.TarInfo
    depth: int
    name: str
    modified_ns: int
    # Each chunk of a file's data, with its offset.
    chunks: Iterator[tuple[int, bytes]]


def verify_archive(archive_path: Path) -> set[str]:
    """Read the whole archive and write nothing. Return the names of the members that hard links refer to."""
    return {entry.member.linkname for entry in _read_entries(archive_path) if entry.member.islnk()}


def extract_archive(archive_path: Path, output_directory: Path, link_targets: set[str]) -> None:
    """Extract the archive into `output_directory`.

    `link_targets` comes from `verify_archive`. Each gets an extra link in `output_directory`, named by a number.
    """
    link_paths = {name: output_directory / str(index) for index, name in enumerate(link_targets)}
    open_directories: list[_Entry] = []
    descriptor = os.open(output_directory, _DIRECTORY_FLAGS)

    def leave_directories(depth: int) -> None:
        nonlocal descriptor
        while len(open_directories) > depth:
            child, descriptor = descriptor, os.open("..", _DIRECTORY_FLAGS, dir_fd=descriptor)
            _set_metadata(child, open_directories.pop())
            os.close(child)

    try:
        for entry in _read_entries(archive_path):
            leave_directories(entry.depth)
            if entry.member.isdir():
                os.mkdir(entry.name, 0o700, dir_fd=descriptor)
                parent, descriptor = descriptor, os.open(entry.name, _DIRECTORY_FLAGS, dir_fd=descriptor)
                os.close(parent)
                open_directories.append(entry)
            elif entry.member.issym():
                os.symlink(entry.member.linkname, entry.name, dir_fd=descriptor)
                os.utime(entry.name, ns=(entry.modified_ns,) * 2, dir_fd=descriptor, follow_symlinks=False)
            elif entry.member.islnk():
                create_link(link_paths[entry.member.linkname], entry.name, descriptor)
            else:
                _create_file(entry, descriptor)
                if link_path := link_paths.get(entry.member.name):
                    os.link(entry.name, link_path, src_dir_fd=descriptor, follow_symlinks=False)
        leave_directories(0)
    finally:
        os.close(descriptor)


def _create_file(entry: _Entry, parent_descriptor: int) -> None:
    with open(os.open(entry.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent_descriptor), "wb") as file:
        for offset, chunk in entry.chunks:
            file.seek(offset)
            file.write(chunk)
        file.truncate(entry.member.size)
        _set_metadata(file.fileno(), entry)


def _set_metadata(descriptor: int, entry: _Entry) -> None:
    os.fchmod(descriptor, entry.member.mode & MODE_MASK)
    os.utime(descriptor, ns=(entry.modified_ns,) * 2)


def _read_entries(archive_path: Path) -> Iterator[_Entry]:
    """Yield the entries, or raise `BackupError` for a damaged archive. Damaged data is detected only at the end."""
    max_depth, has_database = 0, False
    try:
        with zstd.ZstdFile(archive_path) as stream, tarfile.TarFile(fileobj=stream, stream=True) as archive:
            _check_manifest(archive.next(), stream)
            while member := archive.next():
                depth, name = _locate_member(member, max_depth)
                max_depth = depth + member.isdir()
                has_database |= (depth, name) == (0, DATABASE) and member.isreg()
                extents: list[tuple[int, int]] = member.sparse or [(0, member.size)]  # type: ignore[assignment]
                # `tarfile` gets the size and the next offset wrong for a sparse member with over 8 GiB of data.
                member.size = int(member.pax_headers.get("GNU.sparse.realsize", member.size))
                data_bytes = sum(length for _, length in extents)
                archive.offset = member.offset_data + data_bytes + -data_bytes % tarfile.BLOCKSIZE
                modified_ns = int(Decimal(member.pax_headers.get("mtime", member.mtime)).scaleb(9))
                yield _Entry(member, depth, name, modified_ns, _read_chunks(stream, extents))
            # The checksum is at the end of the frame.
            while stream.read(CHUNK_BYTES):
                pass
        if not has_database:
            raise ValueError(f"it has no {DATABASE}")
    except (zstd.ZstdError, tarfile.TarError, msgspec.DecodeError, EOFError, ValueError, ArithmeticError) as error:
        raise BackupError(f"{archive_path} is damaged, or is not a Workshed backup: {error}") from None


def _check_manifest(member: tarfile.TarInfo | None, stream: zstd.ZstdFile) -> None:
    if member is None or member.name != MANIFEST:
        raise ValueError(f"it does not start with {MANIFEST}")
    schema = msgspec.json.decode(stream.read(min(member.size, CHUNK_BYTES)), type=Manifest).schema
    if schema > REVISION:
        raise BackupError(f"The backup has schema {schema}, from a newer Workshed. Upgrade to restore it.")


def _locate_member(member: tarfile.TarInfo, max_depth: int) -> tuple[int, str]:
    """Return the member's depth and base name."""
    if location := member.pax_headers.get(LOCATION_HEADER):
        depth_text, _, name = location.partition("/")
        depth = int(depth_text)
    else:
        depth, name = member.name.count("/"), member.name.rpartition("/")[2]
    is_plain = member.isdir() or member.isreg()
    is_allowed = is_plain or member.issym() or member.islnk() if depth else is_plain and name in TOP_LEVEL_NAMES
    if not (is_allowed and 0 <= depth <= max_depth) or name in ("", ".", "..") or "/" in name or "\0" in name:
        raise ValueError(f"it has the unexpected entry {member.name[:200]!r}")
    return depth, name


def _read_chunks(stream: zstd.ZstdFile, extents: list[tuple[int, int]]) -> Iterator[tuple[int, bytes]]:
    for start, length in extents:
        for offset in range(start, start + length, CHUNK_BYTES):
            yield offset, stream.read(min(CHUNK_BYTES, start + length - offset))

"""Writes changes to a local directory.

A file is replaced or deleted only if it equals a version that the server has, so no local edit is lost. Applying a
change twice has no further effect, so an interrupted command can be repeated.
"""

import hashlib
import os
import stat
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path, PurePosixPath

from workshed.cli.changes import Change, Version, list_prefixes
from workshed.cli.directory.selection import PathFilter
from workshed.cli.output_files import save_version

# Of the file that gets the model's version in a conflict.
CONFLICT_SUFFIX = ".workshed"


class ConflictError(Exception):
    """A change was not applied. The message completes the sentence "Conflict: PATH ..."."""


class DirectoryWriter:
    """Applies `changes` below `root`. Deletions come first, since a file may replace a directory or the reverse."""

    def __init__(self, root: Path, path_filter: PathFilter, changes: list[Change]) -> None:
        self._root = root
        self._filter = path_filter
        self._link_targets = {change.path: change.version.target if change.version else None for change in changes}
        self._retained_paths = {
            root / prefix for change in changes if change.version for prefix in list_prefixes(change.path)
        }
        os.umask(umask := os.umask(0o077))
        self._allowed_mode = 0o777 & ~umask

    def apply_change(self, change: Change) -> None:
        """Apply `change`, or raise `ConflictError` and leave its path as it is."""
        path, version = self._root / change.path, change.version
        for parent in (self._root / prefix for prefix in list_prefixes(change.path)[:-1]):
            if parent.is_symlink():
                raise ConflictError(f"is below the symlink {parent.relative_to(self._root)}")
            if version and parent.exists() and not parent.is_dir():
                raise ConflictError(f"needs a directory in place of the file {parent.relative_to(self._root)}")
        if version and version.target and not self._is_link_allowed(change.path, version.target):
            raise ConflictError(f"is a symlink to {version.target}, which is absolute or may lead outside or into .git")
        status = _get_status(path)
        is_directory = bool(status and stat.S_ISDIR(status.st_mode))
        if is_directory and not version:
            self._remove_empty_directories(path)
        elif _has_version(path, status, version):
            if status and version and version.type == "file":
                path.chmod(self._select_mode(change, version, status))
        elif is_directory and not any(path.iterdir()):
            path.rmdir()
            self._write_version(change, None)
        elif not is_directory and any(_has_version(path, status, old) for old in change.previous_versions):
            self._write_version(change, status)
        else:
            raise self._build_conflict(change, "is a directory with other files" if is_directory else "changed locally")

    def _is_link_allowed(self, path: str, target: str) -> bool:
        """Check the link with and without the other changes, since any of those may end in a conflict."""
        # In `a/..`, a later turn could make `a` a symlink, and so lead this one outside.
        if ".." in dropwhile("..".__eq__, PurePosixPath(target).parts):
            return False
        return all(self._filter.is_link_allowed(path, targets) for targets in (self._link_targets, {path: target}))

    def _write_version(self, change: Change, status: os.stat_result | None) -> None:
        """Replace the path atomically, if it still has `status`."""
        path, version = self._root / change.path, change.version
        temporary_path = path.with_name(f".workshed-{os.urandom(8).hex()}")
        try:
            if version:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._create_entry(temporary_path, version, self._select_mode(change, version, status))
            if _get_fingerprint(_get_status(path)) != _get_fingerprint(status):
                raise self._build_conflict(change, "changed locally")
            if version and version.type != "directory":
                temporary_path.replace(path)
                return
        finally:
            temporary_path.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        if version:
            path.mkdir(version.mode | 0o700)
        else:
            self._remove_empty_directories(path.parent)

    def _create_entry(self, path: Path, version: Version, mode: int) -> None:
        if version.target is not None:
            path.symlink_to(version.target)
        elif version.type == "file":
            with path.open("xb") as file:
                os.fchmod(file.fileno(), mode)
                file.writelines(version.stream_content())

    def _select_mode(self, change: Change, version: Version, status: os.stat_result | None) -> int:
        """Return the local mode, with the bits that the model changed. The umask applies to those that it added."""
        if not (status and stat.S_ISREG(status.st_mode)):
            return version.mode & self._allowed_mode
        mode = stat.S_IMODE(status.st_mode)
        for old in change.previous_versions:
            changed_bits = old.mode ^ version.mode if old and old.type == "file" else 0
            mode = mode & ~changed_bits | version.mode & changed_bits & (self._allowed_mode | status.st_mode)
        return mode

    def _remove_empty_directories(self, directory: Path) -> None:
        with suppress(OSError):
            while directory != self._root and directory not in self._retained_paths:
                directory.rmdir()
                directory = directory.parent

    def _build_conflict(self, change: Change, reason: str) -> ConflictError:
        """Save the model's version of a file beside the local one, and return the error that says so."""
        if not (change.version and change.version.type == "file"):
            return ConflictError(f"{reason}, and was not {change.kind}")
        copy_path = self._root / (change.path + CONFLICT_SUFFIX)
        if not _has_version(copy_path, _get_status(copy_path), change.version):
            copy_path = save_version(change.version, self._root, change.path + CONFLICT_SUFFIX)
        return ConflictError(f"{reason}. The model's version is in {copy_path.relative_to(self._root)}")


def _get_status(path: Path) -> os.stat_result | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.lstat()
    return None


def _get_fingerprint(status: os.stat_result | None) -> tuple[int, ...] | None:
    return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _has_version(path: Path, status: os.stat_result | None, version: Version | None) -> bool:
    """Return whether `path`, which has `status`, has the type and the content of `version`."""
    if not (status and version):
        return not (status or version)
    if version.type == "directory":
        return stat.S_ISDIR(status.st_mode)
    if version.type == "symlink":
        return stat.S_ISLNK(status.st_mode) and os.readlink(path) == version.target
    if not stat.S_ISREG(status.st_mode) or status.st_size != version.size_bytes:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == version.compute_digest()

"""Finds the files that running processes can change without a trace.

A write to a memory mapping raises no inotify event, and sets the file's times only if the page was clean. A `write`
call sets them before it copies its data.
"""

import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

# Longer than one `write` call takes.
MAX_WRITE_NS = 5 * 10**9

_WRITABLE_SHARED_MAPPING = re.compile(rb"^\S+ .w.s \S+ \S+ (\d+)", re.MULTILINE)


@dataclass
class OpenFiles:
    """Files that are open for writing, by inode number."""

    mapped_inodes: set[int] = field(default_factory=set)
    # A `write` call may be in progress.
    written_inodes: set[int] = field(default_factory=set)
    # A file is mapped, or may have been since it was opened.
    may_evade_inotify: bool = False


def find_open_files(process_ids: Iterable[int], device: int) -> OpenFiles:
    """Inspect these processes for files on `device`. It blocks."""
    files = OpenFiles()
    for process_id in process_ids:
        try:
            with open(f"/proc/{process_id}/maps", "rb") as maps:
                files.mapped_inodes.update(map(int, _WRITABLE_SHARED_MAPPING.findall(maps.read())))
            for name in os.listdir(f"/proc/{process_id}/fd"):
                with suppress(FileNotFoundError):
                    _inspect_descriptor(f"/proc/{process_id}/fd/{name}", device, files)
        except PermissionError:
            files.may_evade_inotify = True
        except FileNotFoundError, ProcessLookupError:
            continue
    files.may_evade_inotify |= bool(files.mapped_inodes)
    return files


def _inspect_descriptor(path: str, device: int, files: OpenFiles) -> None:
    # The link's permissions show how the file was opened.
    access_mode = os.lstat(path).st_mode
    if access_mode & stat.S_IWUSR and stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_dev == device:
        files.may_evade_inotify |= bool(access_mode & stat.S_IRUSR and status.st_nlink)
        if status.st_ctime_ns > time.time_ns() - MAX_WRITE_NS:
            files.written_inodes.add(status.st_ino)

"""The workspace as one snapshot has it."""

import asyncio
import heapq
import os
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from itertools import batched

from workshed.snapshots.manifest import Entry
from workshed.snapshots.reader import ENTRIES_PER_SLICE, SnapshotReader
from workshed.store.snapshot_objects import Digest
from workshed.wire.errors import ApiError
from workshed.wire.ignored_paths import VIRTUALENV_MARKER, VIRTUALENV_NAMES, is_ignored_path, select_ignored_names

# The root of a snapshot that holds the workspace.
WORKSPACE_ROOT = "data"
MAX_DEPTH = 32
MAX_ENTRIES = 100_000


@dataclass(frozen=True)
class FileTree:
    """The regular files of the workspace, by relative path."""

    reader: SnapshotReader
    snapshot: Digest
    # Why the files could not be stored. `snapshot` is then a scan, which lacks the content of changed files.
    capture_error: ApiError | None = None

    async def find_file(self, path: str) -> Entry | None:
        entry = await self.reader.find_entry(self.snapshot, f"{WORKSPACE_ROOT}/{path}")
        return entry if entry and entry.is_file else None

    async def find_files(self, paths: Iterable[str]) -> dict[str, Entry]:
        """Return those of `paths` that are files."""
        files: dict[str, Entry] = {}
        async for batch in _iterate_batches(paths):
            files.update([(path, entry) for path in batch if (entry := await self.find_file(path))])
        return files

    async def list_files(self, directory: str = "") -> dict[str, Entry]:
        """List the files with UTF-8 paths below `directory`.

        Shallow ones come first and ignored ones last, so that `MAX_ENTRIES` omits the least useful.
        """
        prefix = directory and f"{directory}/"
        root = await self.reader.find_entry(self.snapshot, f"{WORKSPACE_ROOT}/{prefix}"[:-1])
        files: dict[str, Entry] = {}
        # A heap of directories: whether it is ignored, its depth, its path with a trailing slash, and its digest.
        pending_directories = [(False, 0, prefix, root.digest)] if root and root.is_directory else []
        remaining_count = MAX_ENTRIES
        while pending_directories and remaining_count:
            is_parent_ignored, depth, prefix, digest = heapq.heappop(pending_directories)
            entries = (await self.reader.list_directory(digest))[:remaining_count]
            remaining_count -= len(entries)
            names = [os.fsdecode(entry.name) for entry in entries]
            ignored_names = select_ignored_names(names)
            async for batch in _iterate_batches(zip(names, entries, strict=True)):
                for name, entry in batch:
                    if entry.is_file and is_utf8(name):
                        files[prefix + name] = entry
                    elif entry.is_directory and is_utf8(name) and depth < MAX_DEPTH:
                        is_ignored = is_parent_ignored or name in ignored_names
                        heapq.heappush(pending_directories, (is_ignored, depth + 1, f"{prefix}{name}/", entry.digest))
        return files

    async def list_changed_files(self, old_snapshot: Digest) -> dict[str, Entry]:
        """List the files whose content is not as in `old_snapshot`, except for by-products of tools."""
        files: dict[str, Entry] = {}
        differences = self.reader.diff(old_snapshot, self.snapshot, WORKSPACE_ROOT, _is_skipped)
        async for path, old, new in differences:
            if new and new.is_file and not (old and _has_same_content(old, new)) and not _is_skipped(path):
                files[path.removeprefix(f"{WORKSPACE_ROOT}/")] = new
        return await self._exclude_virtualenvs(files)

    async def _exclude_virtualenvs(self, files: dict[str, Entry]) -> dict[str, Entry]:
        def map_markers() -> dict[str, list[str]]:
            paths_by_marker: dict[str, list[str]] = {}
            for path in files:
                names = path.split("/")
                for index in (index for index, name in enumerate(names) if name in VIRTUALENV_NAMES):
                    paths_by_marker.setdefault("/".join([*names[:index], VIRTUALENV_MARKER]), []).append(path)
            return paths_by_marker

        paths_by_marker = await offload_if_large(len(files), map_markers)
        for marker in await self.find_files(paths_by_marker):
            for path in paths_by_marker[marker]:
                files.pop(path, None)
        return files


def is_utf8(path: str) -> bool:
    """Return whether JSON can represent `path`, which `os.fsdecode` returned."""
    return path.isascii() or os.fsencode(path).decode(errors="replace") == path


async def offload_if_large[T](file_count: int, function: Callable[[], T]) -> T:
    """Call `function`, which computes something for each of `file_count` files. If they are many, use a thread."""
    return await asyncio.to_thread(function) if file_count > ENTRIES_PER_SLICE else function()


def _has_same_content(old: Entry, new: Entry) -> bool:
    if not new.is_stored:
        return (old.size_bytes, old.mtime_ns) == (new.size_bytes, new.mtime_ns)
    return old.is_file and old.digest == new.digest


def _is_skipped(path: str) -> bool:
    """Return whether the last component of `path` is ignored or too deep. A walk has checked the others."""
    return is_ignored_path(path.rpartition("/")[2]) or path.count("/") > MAX_DEPTH + 1


async def _iterate_batches[T](items: Iterable[T]) -> AsyncIterator[tuple[T, ...]]:
    """Yield `items` in batches, and let other tasks run after each."""
    for batch in batched(items, ENTRIES_PER_SLICE, strict=False):
        yield batch
        await asyncio.sleep(0)

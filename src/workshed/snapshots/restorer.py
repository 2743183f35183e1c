"""Creates the files of a snapshot. One thread creates the entries, while others write the files' contents."""

import asyncio
import os
import shutil
import stat
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from workshed.snapshots.change_cache import ChangeCache, DirectoryLocation, hash_path
from workshed.snapshots.filesystem import DirectoryStack, create_link, open_entry
from workshed.snapshots.manifest import EXTENTS, Entry
from workshed.snapshots.reader import ChunkLoader, SnapshotReader
from workshed.snapshots.scanner import ROOT_MODE
from workshed.snapshots.steps import Steps, run_on_thread, run_steps
from workshed.store.snapshot_objects import Digest

# These bound the open descriptors, and the time that a cancellation waits.
FILES_PER_BATCH, BYTES_PER_BATCH, CHUNKS_PER_BATCH = 128, 32 * 2**20, 400
MAX_CONCURRENT_BATCHES = 2
# Beside the roots during a restore: one more link to each file that has several.
LINK_DIRECTORY = "restored-links"


class _File(NamedTuple):
    entry: Entry
    stream: FileIO


class _Write(NamedTuple):
    descriptor: int
    offset: int
    digest: Digest


class _Directory(NamedTuple):
    entry: Entry
    inode: int
    path_hash: bytes
    # Those that remain to be created, last first.
    subdirectories: list[Entry]


class TreeRestorer:
    """One restore into `directory`. The files belong to `uid`, or to the server's user if that is None."""

    def __init__(self, directory: Path, reader: SnapshotReader, uid: int | None) -> None:
        self._directory = directory
        self._link_directory = directory / LINK_DIRECTORY
        self._reader = reader
        self._uid = uid
        self._cache = ChangeCache()
        self._link_ids: set[bytes] = set()
        self._files: list[_File] = []
        self._batch_bytes = 0
        self._tasks: deque[asyncio.Task[None]] = deque()

    async def restore(self, roots: Sequence[Entry]) -> ChangeCache:
        """Create `roots`, which must be absent or empty. Return a cache of the directories."""
        try:
            await run_steps(self._create_tree(roots))
            await self._start_batch()
            await asyncio.gather(*self._tasks)
        finally:
            _close_files(self._files)
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._link_ids:
                await run_on_thread(shutil.rmtree, self._link_directory)
        return self._cache

    def _create_tree(self, roots: Sequence[Entry]) -> Steps[None]:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        shutil.rmtree(self._link_directory, ignore_errors=True)
        for root in roots:
            with suppress(FileNotFoundError):
                (self._directory / os.fsdecode(root.name)).rmdir()
        with closing(DirectoryStack(self._directory)) as stack:
            path = [_Directory(Entry(b"", ROOT_MODE, 0), 0, b"", list(roots))]
            while len(path) > 1 or path[0].subdirectories:
                if path[-1].subdirectories:
                    path.append((yield from self._create_directory(path[-1], stack)))
                else:
                    with closing(stack.pop()) as directory:
                        self._set_metadata(directory.descriptor, path.pop().entry)

    def _create_directory(self, parent: _Directory, stack: DirectoryStack) -> Steps[_Directory]:
        """Create the next subdirectory of `parent` with its files and symlinks, and enter it."""
        entry = parent.subdirectories.pop()
        os.mkdir(entry.name, 0o700, dir_fd=stack.descriptor)
        stack.push(opened := open_entry(entry.name, stack.descriptor))
        location = DirectoryLocation(parent.inode, hash_path(parent.path_hash, entry.name))
        self._cache.directories[opened.status.st_ino] = location
        upcoming_digests = (sibling.digest for sibling in reversed(parent.subdirectories))
        children = yield from self._reader.list_directory_steps(entry.digest, upcoming_digests)
        for child in children:
            if child.is_file:
                self._create_file(child, opened.descriptor)
                if len(self._files) >= FILES_PER_BATCH or self._batch_bytes >= BYTES_PER_BATCH:
                    yield self._start_batch
            elif child.is_symlink:
                self._create_symlink(child, opened.descriptor)
        subdirectories = [child for child in reversed(children) if child.is_directory]
        return _Directory(entry, opened.status.st_ino, location.path_hash, subdirectories)

    def _create_file(self, entry: Entry, parent_descriptor: int) -> None:
        if entry.link_id in self._link_ids:
            create_link(self._link_directory / entry.link_id.hex(), entry.name, parent_descriptor)
            return
        descriptor = os.open(entry.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent_descriptor)
        self._files.append(_File(entry, FileIO(descriptor, "w")))
        self._batch_bytes += entry.data_bytes
        if entry.link_id:
            self._link_directory.mkdir(exist_ok=True)
            self._link_ids.add(entry.link_id)
            spare_link = self._link_directory / entry.link_id.hex()
            os.link(entry.name, spare_link, src_dir_fd=parent_descriptor, follow_symlinks=False)

    def _create_symlink(self, entry: Entry, parent_descriptor: int) -> None:
        os.symlink(entry.target, entry.name, dir_fd=parent_descriptor)
        if self._uid is not None:
            os.chown(entry.name, self._uid, self._uid, dir_fd=parent_descriptor, follow_symlinks=False)
        os.utime(entry.name, ns=(entry.mtime_ns,) * 2, dir_fd=parent_descriptor, follow_symlinks=False)

    def _set_metadata(self, descriptor: int, entry: Entry) -> None:
        if self._uid is not None:
            os.fchown(descriptor, self._uid, self._uid)
        os.fchmod(descriptor, stat.S_IMODE(entry.mode))
        os.utime(descriptor, ns=(entry.mtime_ns,) * 2)

    async def _start_batch(self) -> None:
        """Start to fill the files that were created since the last call."""
        if len(self._tasks) >= MAX_CONCURRENT_BATCHES:
            await self._tasks[0]
            self._tasks.popleft()
        files, self._files, self._batch_bytes = self._files, [], 0
        self._tasks.append(task := asyncio.create_task(self._fill_files(files)))
        task.add_done_callback(lambda _: _close_files(files))

    async def _fill_files(self, files: list[_File]) -> None:
        await self._reader.load_nodes([entry.digest for entry, _ in files if entry.digest.startswith(EXTENTS)])
        writes: list[_Write] = []
        for entry, stream in files:
            offset = 0
            async for extent in self._reader.iterate_extents(entry.digest, entry.size_bytes):
                if extent.digest:
                    writes.append(_Write(stream.fileno(), offset, extent.digest))
                offset += extent.length
                if len(writes) >= CHUNKS_PER_BATCH:
                    await self._write_chunks(writes)
                    writes = []
        await self._write_chunks(writes)
        await run_on_thread(self._finish_files, files)

    async def _write_chunks(self, writes: list[_Write]) -> None:
        await self._reader.process_chunks({write.digest for write in writes}, partial(_write_chunks, writes))

    def _finish_files(self, files: list[_File]) -> None:
        for entry, stream in files:
            if entry.data_bytes < entry.size_bytes:
                stream.truncate(entry.size_bytes)
            self._set_metadata(stream.fileno(), entry)
            stream.close()


def _write_chunks(writes: list[_Write], load_chunk: ChunkLoader) -> None:
    for descriptor, offset, digest in writes:
        content = load_chunk(digest)
        written_bytes = os.pwrite(descriptor, content, offset)
        # After a short write, the next one reports the cause.
        while written_bytes < len(content):
            written_bytes += os.pwrite(descriptor, content[written_bytes:], offset + written_bytes)


def _close_files(files: list[_File]) -> None:
    for file in files:
        file.stream.close()

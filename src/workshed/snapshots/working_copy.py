"""A container's directories as the snapshot store sees them: captured, scanned and restored."""

import asyncio
import errno
import os
import stat
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager, closing, suppress
from pathlib import Path

from msgspec import structs

from workshed.limits.memory import MIB
from workshed.snapshots.change_cache import CLOCK_REALTIME_COARSE, ChangeCache, DirectoryWatcher, read_file_clock
from workshed.snapshots.encoder import encode_file
from workshed.snapshots.filesystem import TreeChangedError, open_entry
from workshed.snapshots.manifest import Entry
from workshed.snapshots.reader import SnapshotReader
from workshed.snapshots.restorer import TreeRestorer
from workshed.snapshots.scanner import ROOT_MODE, TreeScanner
from workshed.snapshots.steps import Steps, run_on_thread, run_steps
from workshed.snapshots.writer import ObjectWriter, WriterServices
from workshed.store.database import Change, build_disk_full_error
from workshed.store.snapshot_graph import ObjectBatch
from workshed.store.snapshot_objects import EMPTY, Digest, MissingObjectError
from workshed.store.snapshot_references import HEAD, Reference
from workshed.wire.errors import ApiError

CACHE_FILE = "snapshot-cache"
# Below this, reading all files again costs less than avoiding it.
MIN_CACHED_BYTES = MIB
MAX_CAPTURE_ATTEMPTS = 4


class WorkingCopy:
    """The roots in `directory`, whose latest snapshot `head` names. Calls run one at a time, and may be cancelled."""

    def __init__(
        self,
        services: WriterServices,
        open_reader: Callable[[], SnapshotReader],
        head: Reference,
        directory: Path,
        root_names: Sequence[str],
        guard: Change | None,
        is_new: bool,
    ) -> None:
        self._services = services
        self._open_reader = open_reader
        self._head = head
        self._directory = directory
        self._root_names = root_names
        self._guard = guard
        self._lock = asyncio.Lock()
        self._watcher = DirectoryWatcher()
        # None until it is loaded.
        self._cache = ChangeCache() if is_new else None
        self._should_save_cache = False
        # The watcher has seen every change since `_cache`.
        self._is_watched = False
        # What `head` names, or None if that is unknown. An unset head counts as `EMPTY`.
        self._head_digest = EMPTY if is_new else None

    async def capture(
        self, references: Collection[Reference] = (), list_process_ids: Callable[[], Iterable[int]] = tuple
    ) -> Digest:
        """Store the present files durably, and point the head and `references` at that snapshot.

        It writes nothing if the head is current and there are no `references`. `list_process_ids` returns the processes
        that may have the files open. Raise a 507, and keep the old head, if the snapshot does not fit.
        """
        async with self._lock:
            process_ids = list(list_process_ids())
            is_unchanged = self._is_watched and not process_ids and not self._watcher.list_changed()
            if is_unchanged and self._head_digest is not None and not references:
                return self._head_digest
            async with self._open_writer() as writer:
                for attempt in range(MAX_CAPTURE_ATTEMPTS):
                    try:
                        return await self._capture_once(writer, references, process_ids)
                    except MissingObjectError:
                        # Another container's chunk was collected before it was reused, or the cache is outdated.
                        if attempt or self._head_digest is None:
                            self._cache = ChangeCache()
                    except TreeChangedError:
                        continue
            raise TreeChangedError

    async def scan(self) -> tuple[SnapshotReader, Digest]:
        """Return the present files as a snapshot that only the returned reader has. It reads and stores no content."""
        reader = self._open_reader()

        async def scan_tree(cache: ChangeCache) -> Digest:
            scanner = TreeScanner(self._directory, self._root_names, cache, reader, _MemorySink(reader), None)
            return (await run_steps(scanner.scan((), is_watched=False)))[0].digest

        async with self._lock:
            with suppress(MissingObjectError):
                return reader, await scan_tree(await run_on_thread(self._load_cache))
            return reader, await scan_tree(ChangeCache())

    async def restore(self, snapshot: Digest, uid: int | None) -> None:
        """Create the files of `snapshot` for `uid`. The roots must be absent or empty. It is not atomic or durable."""
        async with self._lock:
            await self._reset_cache()
            reader = self._open_reader()
            entries = {entry.name: entry for entry in await reader.list_directory(snapshot)}
            roots = [
                structs.replace(entries.get(name, Entry(name, ROOT_MODE, 0)), mtime_ns=time.time_ns())
                for name in map(os.fsencode, self._root_names)
            ]
            if data_bytes := sum(root.data_bytes for root in roots):
                await self._services.evictor.check_free_space(data_bytes)
            async with self._services.restore_slots[self._head.project]:
                cache = await TreeRestorer(self._directory, reader, uid).restore(roots)
            if data_bytes >= MIN_CACHED_BYTES:
                # A file whose ctime is in the clock's current tick would be read again.
                await asyncio.sleep(2 * time.clock_getres(CLOCK_REALTIME_COARSE))
            cache.snapshot, cache.started_ns = snapshot, read_file_clock()
            self._cache, self._should_save_cache = cache, data_bytes >= MIN_CACHED_BYTES

    async def store_file(self, path: Path, reference: Reference) -> Digest:
        """Store the content of a file durably, and point `reference` at it. `path` must not end in a symlink."""

        def read_file(writer: ObjectWriter) -> Steps[tuple[ObjectBatch, Digest]]:
            with closing(open_entry(path, None)) as file:
                if not stat.S_ISREG(file.status.st_mode):
                    raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
                content = yield from encode_file(writer, file.descriptor, file.status)
            return (yield from writer.take_batch()), content.digest

        async with self._lock, self._open_writer() as writer:
            for _ in range(MAX_CAPTURE_ATTEMPTS):
                with suppress(MissingObjectError):
                    batch, digest = await run_steps(read_file(writer))
                    await writer.commit(batch, digest, [reference])
                    return digest
        raise MissingObjectError

    async def close(self) -> None:
        """Wait for the calls in progress, remove the watches, and save the cache."""
        async with self._lock:
            if self._cache and self._should_save_cache and self._head.name == HEAD:
                with suppress(OSError):
                    await run_on_thread(self._cache.save, self._directory / CACHE_FILE)
            await self._reset_cache()

    async def _capture_once(
        self, writer: ObjectWriter, references: Collection[Reference], process_ids: Sequence[int]
    ) -> Digest:
        is_watched, self._is_watched = self._is_watched, False
        root, cache, batch = await run_steps(self._encode_changes(writer, process_ids, is_watched))
        if root.digest != self._head_digest or references or writer.has_temporary_references:
            head_digest, self._head_digest = self._head_digest, None
            batch.workspace_bytes = root.data_bytes if self._head.name == HEAD else None
            try:
                await writer.commit(batch, root.digest, [self._head, *references])
            except ApiError as error:
                # After any other error, the transaction may have been committed.
                if isinstance(error, MissingObjectError) or error.code == "disk_full":
                    self._head_digest = head_digest
                raise
        self._head_digest, self._cache, self._is_watched = root.digest, cache, True
        self._should_save_cache = root.data_bytes >= MIN_CACHED_BYTES
        return root.digest

    def _encode_changes(
        self, writer: ObjectWriter, process_ids: Sequence[int], is_watched: bool
    ) -> Steps[tuple[Entry, ChangeCache, ObjectBatch]]:
        cache = self._load_cache()
        if not is_watched:
            self._watcher.unwatch()
        scanner = TreeScanner(self._directory, self._root_names, cache, self._open_reader(), writer, self._watcher)
        root, cache = yield from scanner.scan(process_ids, is_watched)
        return root, cache, (yield from writer.take_batch())

    @asynccontextmanager
    async def _open_writer(self) -> AsyncIterator[ObjectWriter]:
        try:
            async with aclosing(ObjectWriter(self._services, self._head, self._guard)) as writer:
                yield writer
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise build_disk_full_error() from None
            raise

    def _load_cache(self) -> ChangeCache:
        self._cache = self._cache or ChangeCache.load(self._directory / CACHE_FILE)
        return self._cache

    async def _reset_cache(self) -> None:
        self._cache = self._head_digest = None
        self._is_watched = self._should_save_cache = False
        await run_on_thread(self._watcher.unwatch)


class _MemorySink:
    """An `ObjectSink` that gives nodes to one reader, and stores nothing."""

    def __init__(self, reader: SnapshotReader) -> None:
        self._reader = reader

    def add_object(self, digest: Digest, content: bytes | memoryview) -> Steps[None]:
        self._reader.unstored_nodes[digest] = bytes(content)
        yield from ()

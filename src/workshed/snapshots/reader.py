"""Reads snapshots: lookups, listings, differences and file contents. A path starts with the name of a root."""

import asyncio
import os
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import batched, islice
from pathlib import Path
from typing import NamedTuple

from workshed.snapshots import manifest
from workshed.snapshots.compression import decompress_chunk
from workshed.snapshots.manifest import CHUNK, EXTENTS, INDEX, PAGE, Entry, Extent
from workshed.snapshots.packs import read_packed
from workshed.snapshots.steps import Steps, run_on_thread
from workshed.store.blobs import BlobStore
from workshed.store.snapshot_objects import EMPTY, Digest, MissingObjectError, ObjectStore, StoredObject

NODE_CACHE_BYTES = 32 * 2**20
NODES_PER_QUERY = 64
# The content that a download holds in memory.
READ_BATCH_BYTES = 2**20
# A walk yields to the event loop after this many entries.
ENTRIES_PER_SLICE = 500
# `walk` and `diff` enter no directory with a longer path: a tree's paths grow with the square of its depth.
MAX_PATH_LENGTH = 2**14
MAX_READ_ATTEMPTS = 5

type ChunkLoader = Callable[[Digest], bytes]


class Difference(NamedTuple):
    """The entries of one path in two snapshots."""

    path: str
    old: Entry | None
    new: Entry | None


class NodeCache:
    """The recently used nodes of all projects, in two generations. Threads may share it."""

    def __init__(self) -> None:
        self._recent: dict[tuple[str, Digest], bytes] = {}
        self._older: dict[tuple[str, Digest], bytes] = {}
        self._recent_bytes = 0

    def get(self, project: str, digest: Digest) -> bytes | None:
        content = self._recent.get((project, digest))
        if content is None and (content := self._older.get((project, digest))):
            self.put(project, digest, content)
        return content

    def put(self, project: str, digest: Digest, content: bytes) -> None:
        if self._recent_bytes > NODE_CACHE_BYTES // 2:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        self._recent[project, digest] = content
        self._recent_bytes += len(content) + 250


class SnapshotReader:
    """Reads one project's objects. Each method raises `MissingObjectError` if its data has been collected."""

    def __init__(self, project: str, objects: ObjectStore, blobs: BlobStore, node_cache: NodeCache) -> None:
        # The nodes of a scan, which are not in the store.
        self.unstored_nodes: dict[Digest, bytes] = {}
        self._project = project
        self._objects = objects
        self._blobs = blobs
        self._node_cache = node_cache

    # Directories

    async def find_entry(self, snapshot: Digest, path: str) -> Entry | None:
        """Return the entry at `path`, without following a symlink."""
        entry, directory = None, snapshot
        for name in os.fsencode(path).split(b"/"):
            if directory.startswith(INDEX):
                links = manifest.decode_index(await self._load_node(directory))
                directory = links[max(0, bisect_right(links, name, key=lambda link: link.first_name) - 1)].digest
            page = manifest.decode_page(await self._load_node(directory)) if directory else []
            if not (entry := next((entry for entry in page if entry.name == name), None)):
                return None
            directory = _get_directory_digest(entry)
        return entry

    async def list_directory(self, digest: Digest) -> list[Entry]:
        """Return a directory's entries, sorted by name."""
        return await self._load_entries(await self._list_pages(digest))

    def list_directory_steps(self, digest: Digest, upcoming_digests: Iterable[Digest]) -> Steps[list[Entry]]:
        """Like `list_directory`, for a thread. A query also fetches some of `upcoming_digests` into the cache."""
        if not digest:
            return []
        if digest.startswith(PAGE) and (content := self._get_cached_node(digest)):
            return manifest.decode_page(content)

        async def load_directory() -> list[Entry]:
            await self.load_nodes([digest, *filter(None, islice(upcoming_digests, NODES_PER_QUERY))])
            return await self.list_directory(digest)

        entries: list[Entry] = yield load_directory
        return entries

    async def walk(self, snapshot: Digest, path: str = "") -> AsyncIterator[tuple[str, Entry]]:
        """Yield everything below the directory `path`, in sorted pre-order."""
        async for entry_path, _, entry in self.compare_trees(EMPTY, snapshot, path, None):
            assert entry
            yield entry_path, entry

    async def diff(
        self,
        old_snapshot: Digest,
        new_snapshot: Digest,
        path: str = "",
        is_skipped: Callable[[str], bool] | None = None,
    ) -> AsyncIterator[Difference]:
        """Yield the files and symlinks below `path` that differ in content, type or mode.

        A directory counts as no entry. It is not entered if `is_skipped` is true of its path.
        """
        async for entry_path, *entries in self.compare_trees(old_snapshot, new_snapshot, path, is_skipped):
            old, new = (None if entry is None or entry.is_directory else entry for entry in entries)
            if (old and (old.mode, old.digest, old.target)) != (new and (new.mode, new.digest, new.target)):
                yield Difference(entry_path, old, new)

    async def compare_trees(
        self, old_snapshot: Digest, new_snapshot: Digest, path: str, is_skipped: Callable[[str], bool] | None
    ) -> AsyncIterator[Difference]:
        """Like `diff`, but yield every entry that differs in any field, including directories."""
        old_root, new_root = [
            _get_directory_digest(await self.find_entry(snapshot, path)) if path else snapshot
            for snapshot in (old_snapshot, new_snapshot)
        ]
        # One prefix is shared by all levels, since a copy for each would grow with the square of the depth.
        prefix = f"{path}/" if path else ""
        stack = [(len(prefix), await self._compare_directories(old_root, new_root))]
        entry_count = 0
        while stack:
            prefix_length, differences = stack[-1]
            if not differences:
                stack.pop()
                continue
            name, old, new = differences.pop()
            entry_path = prefix[:prefix_length] + os.fsdecode(name)
            yield Difference(entry_path, old, new)
            old_digest, new_digest = _get_directory_digest(old), _get_directory_digest(new)
            is_entered = old_digest != new_digest and len(entry_path) <= MAX_PATH_LENGTH
            if is_entered and not (is_skipped and is_skipped(entry_path)):
                if not all(self._get_cached_node(digest) for digest in (old_digest, new_digest) if digest):
                    upcoming = (entry for pair in differences[-NODES_PER_QUERY:] for entry in pair[1:])
                    await self.load_nodes({old_digest, new_digest, *map(_get_directory_digest, upcoming)} - {EMPTY})
                prefix = f"{entry_path}/"
                stack.append((len(prefix), await self._compare_directories(old_digest, new_digest)))
            if not (entry_count := entry_count + 1) % ENTRIES_PER_SLICE:
                await asyncio.sleep(0)

    async def _compare_directories(self, old: Digest, new: Digest) -> list[tuple[bytes, Entry | None, Entry | None]]:
        """Return the names whose entries differ, last first. The pages that both directories share are not read."""
        old_pages, new_pages = await self._list_pages(old), await self._list_pages(new)
        shared_pages = set(old_pages).intersection(new_pages)
        old_entries, new_entries = [
            await self._load_entries([page for page in pages if page not in shared_pages])
            for pages in (old_pages, new_pages)
        ]
        compare = partial(_compare_entries, old_entries, new_entries)
        return await run_on_thread(compare) if len(old_entries) + len(new_entries) > ENTRIES_PER_SLICE else compare()

    async def _list_pages(self, digest: Digest) -> list[Digest]:
        if digest.startswith(INDEX):
            return [link.digest for link in manifest.decode_index(await self._load_node(digest))]
        return [digest] if digest else []

    async def _load_entries(self, pages: Sequence[Digest]) -> list[Entry]:
        entries: list[Entry] = []
        for batch in batched(pages, NODES_PER_QUERY, strict=False):
            if entries:
                await asyncio.sleep(0)
            contents = await self.load_nodes(batch)
            entries += (entry for digest in batch for entry in manifest.decode_page(contents[digest]))
        return entries

    # File contents

    async def read_file(self, digest: Digest) -> AsyncIterator[bytes]:
        """Yield the content whose digest a file's entry has. Holes are zeros."""
        extents: list[Extent] = []
        batch_bytes = 0
        async for extent in self.iterate_extents(digest):
            for part in _split_hole(extent):
                extents.append(part)
                if (batch_bytes := batch_bytes + part.length) >= READ_BATCH_BYTES:
                    yield await self._read_extents(extents)
                    extents, batch_bytes = [], 0
        if extents:
            yield await self._read_extents(extents)

    async def iterate_extents(self, digest: Digest, size_bytes: int = 0) -> AsyncIterator[Extent]:
        """Yield a file's chunks and holes. A file that is a single chunk gets the length `size_bytes`."""
        if not digest.startswith(EXTENTS):
            if digest:
                yield Extent(size_bytes, digest)
            return
        for extent in manifest.decode_extents(await self._load_node(digest)):
            is_nested = extent.digest.startswith(EXTENTS)
            for part in manifest.decode_extents(await self._load_node(extent.digest)) if is_nested else [extent]:
                yield part

    async def process_chunks[T](self, digests: set[Digest], process: Callable[[ChunkLoader], T]) -> T:
        """Call `process` on a thread, with a function that returns any of these chunks. It may be called again."""
        for _ in range(MAX_READ_ATTEMPTS):
            objects = await self._objects.get_objects(self._project, digests)
            try:
                pack_keys = {item.pack_key for item in objects.values() if item.pack_key}
                pack_paths = {key: await self._blobs.get_path(key) for key in pack_keys}
                return await run_on_thread(_process_chunks, objects, pack_paths, process)
            except FileNotFoundError:
                # The garbage collector has moved the chunks to another pack.
                continue
        raise MissingObjectError

    async def _read_extents(self, extents: Sequence[Extent]) -> bytes:
        def join_extents(load_chunk: ChunkLoader) -> bytes:
            return b"".join(load_chunk(extent.digest) if extent.digest else bytes(extent.length) for extent in extents)

        return await self.process_chunks({extent.digest for extent in extents} - {EMPTY}, join_extents)

    # Nodes

    async def load_nodes(self, digests: Collection[Digest]) -> dict[Digest, bytes]:
        """Return these nodes by digest, from the cache or the database."""
        contents = {digest: content for digest in digests if (content := self._get_cached_node(digest))}
        objects = await self._objects.get_objects(self._project, set(digests).difference(contents))
        for digest, item in objects.items():
            assert item.content and not digest.startswith(CHUNK)
            contents[digest] = item.content
            self._node_cache.put(self._project, digest, item.content)
        return contents

    async def _load_node(self, digest: Digest) -> bytes:
        return (await self.load_nodes([digest]))[digest]

    def _get_cached_node(self, digest: Digest) -> bytes | None:
        return self.unstored_nodes.get(digest) or self._node_cache.get(self._project, digest)


def _get_directory_digest(entry: Entry | None) -> Digest:
    return entry.digest if entry and entry.is_directory else EMPTY


def _compare_entries(old: list[Entry], new: list[Entry]) -> list[tuple[bytes, Entry | None, Entry | None]]:
    old_by_name, new_by_name = ({entry.name: entry for entry in entries} for entries in (old, new))
    rows = ((name, old_by_name.get(name), new_by_name.get(name)) for name in sorted(old_by_name | new_by_name))
    return [row for row in rows if row[1] != row[2]][::-1]


def _split_hole(extent: Extent) -> Iterator[Extent]:
    """Yield a chunk as it is, and a hole in parts of at most `READ_BATCH_BYTES`."""
    if extent.digest:
        yield extent
    else:
        for offset in range(0, extent.length, READ_BATCH_BYTES):
            yield Extent(min(READ_BATCH_BYTES, extent.length - offset), EMPTY)


def _process_chunks[T](
    objects: dict[Digest, StoredObject], pack_paths: dict[str, Path], process: Callable[[ChunkLoader], T]
) -> T:
    with ExitStack() as stack:

        @cache
        def open_pack(key: str) -> int:
            return stack.enter_context(pack_paths[key].open("rb", buffering=0)).fileno()

        def load_chunk(digest: Digest) -> bytes:
            item = objects[digest]
            content = read_packed(open_pack(item.pack_key), item) if item.pack_key else item.content or b""
            return decompress_chunk(content, item.size_bytes)

        return process(load_chunk)

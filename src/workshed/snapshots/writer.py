"""Stores the objects of one capture, in batches of bounded size.

A small capture is one transaction, with its chunks in the database. A large one writes a pack for each batch, and
holds the objects that have no parent yet with temporary references.
"""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial

from workshed.snapshots import manifest
from workshed.snapshots.compression import compress_chunk
from workshed.snapshots.eviction import Evictor
from workshed.snapshots.manifest import CHUNK
from workshed.snapshots.packs import PackWriter
from workshed.snapshots.reader import NodeCache
from workshed.snapshots.steps import Steps
from workshed.store.database import Change, Database
from workshed.store.snapshot_graph import ObjectBatch, ObjectGraph
from workshed.store.snapshot_objects import EMPTY, Digest, ObjectStore, StoredObject
from workshed.store.snapshot_references import Reference, build_release, build_set_references
from workshed.wire.errors import ApiError

MAX_INLINE_BYTES = 2**17
MAX_BATCH_BYTES = 16 * 2**20
MAX_BATCH_OBJECTS = 1000
# Times the container's disk limit. A command that keeps moving or touching a file makes a scan read it again.
MAX_READ_FACTOR = 8


@dataclass(frozen=True)
class WriterServices:
    """What all working copies share."""

    database: Database
    objects: ObjectStore
    graph: ObjectGraph
    packs: PackWriter
    evictor: Evictor
    node_cache: NodeCache
    # By project.
    capture_slots: Mapping[str, asyncio.Semaphore]
    restore_slots: Mapping[str, asyncio.Semaphore]


class ObjectWriter:
    """An `ObjectSink` for the working copy whose head is `head`, which has one writer at a time."""

    def __init__(self, services: WriterServices, head: Reference, guard: Change | None) -> None:
        self.is_large = False
        self._services = services
        self._project = head.project
        self._container_id = head.container_id
        self._guard = guard
        # It is the same for each capture, which so releases the references that a crash has left.
        self._temporary_owner_id = f"{head.owner_id}/{head.name}"
        self.has_temporary_references = False
        self._contents: dict[Digest, bytes | memoryview] = {}
        self._added_bytes = self._committed_bytes = 0
        self._remaining_bytes = MAX_READ_FACTOR * services.evictor.max_container_bytes

    def add_object(self, digest: Digest, content: bytes | memoryview) -> Steps[None]:
        self._remaining_bytes -= len(content)
        if self._remaining_bytes < 0:
            raise self._services.evictor.build_container_full_error(self._container_id)
        self._contents[digest] = content
        self._added_bytes += len(content)
        if not self.is_large and self._added_bytes > MAX_INLINE_BYTES:
            yield self._acquire_slot
        if self._added_bytes >= MAX_BATCH_BYTES or len(self._contents) >= MAX_BATCH_OBJECTS:
            yield partial(self._commit_partial, (yield from self.take_batch()))

    def take_batch(self) -> Steps[ObjectBatch]:
        """Return the objects that were added since the last batch."""
        contents, self._contents, self._added_bytes = self._contents, {}, 0
        batch = ObjectBatch(self._container_id, guard=self._guard)
        if self.is_large:
            batch.required_digests = yield partial(self._services.objects.select_existing, self._project, contents)
        for digest, content in contents.items():
            if not (is_chunk := digest.startswith(CHUNK)):
                batch.children[digest] = manifest.list_children(digest, bytes(content))
                self._services.node_cache.put(self._project, digest, bytes(content))
            if digest not in batch.required_digests:
                stored_content = compress_chunk(content) if is_chunk else bytes(content)
                batch.objects.append(
                    StoredObject(digest, len(content), len(stored_content), None, None, stored_content)
                )
        return batch

    async def commit(self, batch: ObjectBatch, root: Digest, references: Collection[Reference]) -> None:
        """Commit the last batch, and point `references` at `root`. May raise `MissingObjectError`, or a 507."""
        if root != EMPTY and all(item.digest != root for item in batch.objects):
            batch.required_digests.add(root)
        batch.changes += build_set_references([(reference, root) for reference in references])
        batch.changes.append(build_release([self._temporary_owner_id]))
        stored_bytes = await self._commit_batch(batch)
        self.has_temporary_references = False
        await self._services.evictor.enforce_limits(self._project, self._container_id, stored_bytes)

    async def aclose(self) -> None:
        """Release what an unfinished capture has stored."""
        if self.is_large:
            self._services.capture_slots[self._project].release()
        if self.has_temporary_references:
            with suppress(ApiError):
                await self._services.database.erase(build_release([self._temporary_owner_id]))

    async def _acquire_slot(self) -> None:
        await self._services.capture_slots[self._project].acquire()
        self.is_large = True

    async def _commit_partial(self, batch: ObjectBatch) -> None:
        digests = batch.required_digests.union(item.digest for item in batch.objects)
        build_reference = partial(Reference, self._project, self._container_id, self._temporary_owner_id)
        parentless_digests = digests.difference(*batch.children.values())
        batch.changes += build_set_references([(build_reference(item.hex()), item) for item in parentless_digests])
        self.has_temporary_references = True
        await self._commit_batch(batch)

    async def _commit_batch(self, batch: ObjectBatch) -> int:
        services, project = self._services, self._project
        if self.is_large and (size_bytes := sum(item.stored_bytes for item in batch.objects)):
            await services.evictor.make_room(project, self._container_id, size_bytes, self._committed_bytes)
            self._committed_bytes += size_bytes
        chunks = [item for item in batch.objects if item.digest.startswith(CHUNK)]
        async with AsyncExitStack() as stack:
            if sum(item.stored_bytes for item in chunks) > MAX_INLINE_BYTES:
                pack = await stack.enter_async_context(services.packs.write_pack(project, chunks))
                nodes = [item for item in batch.objects if not item.digest.startswith(CHUNK)]
                batch.pack_key, batch.objects = pack.key, pack.objects + nodes
            return await services.graph.add_objects(project, batch)

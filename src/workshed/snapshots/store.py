"""The entry point of the package."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from workshed.limits.quotas import ProjectQuotas
from workshed.snapshots.collector import GarbageCollector
from workshed.snapshots.eviction import Evictor
from workshed.snapshots.packs import PackWriter
from workshed.snapshots.reader import NodeCache, SnapshotReader
from workshed.snapshots.working_copy import WorkingCopy
from workshed.snapshots.writer import WriterServices
from workshed.store.blobs import BlobStore
from workshed.store.database import Change, Database
from workshed.store.replicas import ReplicaRegistry
from workshed.store.snapshot_graph import ObjectGraph
from workshed.store.snapshot_objects import Digest, ObjectStore
from workshed.store.snapshot_packs import PackStore
from workshed.store.snapshot_references import HEAD, ReferenceStore, build_head_reference

# For each project. They bound the memory of its captures, and the open descriptors of its restores.
MAX_LARGE_CAPTURES, MAX_RESTORES = 2, 4


class SnapshotStore:
    """The snapshots of all projects. A server has one."""

    def __init__(
        self,
        database: Database,
        blobs: BlobStore,
        replicas: ReplicaRegistry,
        quotas: ProjectQuotas,
        max_container_bytes: int,
        min_free_mib: int,
    ) -> None:
        pack_store = PackStore(database, replicas)
        pack_writer = PackWriter(pack_store, blobs)
        self.database = database
        self._blobs = blobs
        self._references = ReferenceStore(database)
        self._collector = GarbageCollector(database, blobs, pack_store, pack_writer)
        evictor = Evictor(database, self._collector, quotas, blobs.directory, max_container_bytes, min_free_mib)
        quotas.reclaim_storage = evictor.reclaim_storage
        self._services = WriterServices(
            database=database,
            objects=ObjectStore(database),
            graph=ObjectGraph(database),
            packs=pack_writer,
            evictor=evictor,
            node_cache=NodeCache(),
            capture_slots=defaultdict(partial(asyncio.Semaphore, MAX_LARGE_CAPTURES)),
            restore_slots=defaultdict(partial(asyncio.Semaphore, MAX_RESTORES)),
        )

    def open_reader(self, project: str) -> SnapshotReader:
        return SnapshotReader(project, self._services.objects, self._blobs, self._services.node_cache)

    def open_working_copy(
        self,
        project: str,
        container_id: str,
        directory: Path,
        root_names: Sequence[str] = ("data", "home"),
        guard: Change | None = None,
        is_new: bool = False,
        head_name: str = HEAD,
    ) -> WorkingCopy:
        """Return the one object through which a container's roots are captured. It must be closed.

        Each of its transactions raises `FencedError` unless `guard` matches a row. `is_new` means that no head is set.
        """
        head = build_head_reference(project, container_id, head_name)
        open_reader = partial(self.open_reader, project)
        return WorkingCopy(self._services, open_reader, head, directory, root_names, guard, is_new)

    async def find_reference(self, project: str, owner_id: str, name: str) -> Digest | None:
        """Return the reference's digest, or None if it was never set, or was released or evicted."""
        return await self._references.find_digest(project, owner_id, name)

    async def list_references(self, project: str, owner_id: str) -> dict[str, Digest]:
        """Return the digest of each of an owner's references, by its name."""
        return await self._references.list_digests(project, owner_id)

    async def collect_garbage(self, project: str) -> None:
        """Remove from the disk what only the project's released references held. A failure is left to `sweep`."""
        await self._collector.collect_garbage(project)

    async def sweep(self) -> None:
        """Collect the garbage of all projects, including what a crash has left."""
        await self._collector.sweep()

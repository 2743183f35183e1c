"""Gives a container from data format 1 or 2 its first snapshot, when it is first used.

With replicas, those formats stored its directories as `layers`: a chain of file sync streams in the blob store.
"""

import asyncio
from pathlib import Path

from workshed.containers.container import Container
from workshed.containers.files.paths import ContainerPaths
from workshed.containers.server_files import save_server_files
from workshed.sandbox.guest.common.file_sync import SyncReceiver, SyncRoot
from workshed.snapshots.store import SnapshotStore
from workshed.store.blobs import BlobStore
from workshed.store.responses import list_container_response_ids
from workshed.store.snapshot_references import END, Reference, build_set_references

LAYER_DIRECTORIES = ("data", "home", "output", "provided")


async def upgrade_container(container: Container, snapshots: SnapshotStore, blobs: BlobStore) -> None:
    """Make the present files the last snapshot of each of the container's responses. It can be repeated."""
    record = container.record
    layer_keys = [f"containers/{record.id}/layer-{layer}" for layer in record.layers.split()]
    if layer_keys:
        await asyncio.to_thread(_unpack_layers, container.paths, [await blobs.get_path(key) for key in layer_keys])
        await save_server_files(snapshots, record.project, record.id, container.paths)
    # Without space, a single server goes on with the directory, which a user may be about to delete files from.
    if (snapshot := await (container.capture_files() if layer_keys else container.save_snapshot())) is None:
        return
    targets = [
        (Reference(record.project, record.id, response_id, END, is_evictable=True), snapshot)
        for response_id in await list_container_response_ids(snapshots.database, record.project, record.id)
    ]
    await container.update_record({"predates_snapshots": False, "layers": ""}, build_set_references(targets), None)
    for key in layer_keys:
        await blobs.delete(key)


def _unpack_layers(paths: ContainerPaths, layer_paths: list[Path]) -> None:
    paths.remove_directories()
    paths.create_provided_directory()
    roots = [SyncRoot(name, str(paths.root / name)) for name in LAYER_DIRECTORIES]
    for root in roots:
        Path(root.path).mkdir(exist_ok=True)
    for layer_path in layer_paths:
        with layer_path.open("rb") as stream:
            SyncReceiver(stream).receive(roots)

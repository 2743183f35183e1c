"""Copies a single server's data directory to the database and blob store that replicas share."""

import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from msgspec import structs
from sqlalchemy import Connection, Engine, delete, insert, select

from workshed.containers.files.paths import ContainerPaths
from workshed.containers.server_files import save_server_files
from workshed.data_directory import DataDirectory
from workshed.limits.quotas import ProjectLimits, ProjectQuotas
from workshed.server.storage import open_database, open_engine, open_remote_blob_store
from workshed.settings import Settings, SettingsError
from workshed.snapshots.store import SnapshotStore
from workshed.store.blobs import BlobStore
from workshed.store.containers import containers
from workshed.store.database import Database
from workshed.store.installation import installation
from workshed.store.migrate import load_tables
from workshed.store.replicas import ReplicaRegistry
from workshed.store.reservations import UsageStore
from workshed.store.schema import metadata

BATCH_ROW_COUNT = 500


async def transfer_data(
    settings: Settings, database_url: str, blobs_url: str | None, report_progress: Callable[[str], None]
) -> None:
    """Copy the blobs and then the rows. The rows are one transaction, so a failed copy can be rerun."""
    data_directory = DataDirectory(settings.data_dir)
    if not data_directory.database.exists():
        raise SettingsError(f"There is no database in {data_directory.path}.")
    if not data_directory.acquire_lock():
        raise SettingsError(f"A server is using {data_directory.path}. Stop it first.")
    load_tables()
    async with AsyncExitStack() as stack:
        source = open_database(structs.replace(settings, database=None))
        stack.push_async_callback(source.close)
        target = Database(open_engine(database_url, is_command=True))
        stack.push_async_callback(target.close)
        if not target.is_shared:
            raise SettingsError("--database must be a postgresql:// URL.")
        for table in _list_tables():
            if table is not installation and await target.fetch_one(select(table).limit(1)):
                raise SettingsError(f"The database is not empty: the table '{table.name}' has rows.")
        blob_backend = await open_remote_blob_store(blobs_url, target)
        report_progress("Saving the containers' files in snapshots")
        await _save_containers(data_directory, source)
        blob_paths = [path for path in data_directory.blobs.glob("[a-z]*/**/*") if path.is_file()]
        report_progress(f"Copying {len(blob_paths)} files")
        for path in blob_paths:
            await blob_backend.put(path.relative_to(data_directory.blobs).as_posix(), path)
        report_progress("Copying the database")
        await target.transact(lambda connection: _copy_rows(source.engine, connection))


def _list_tables() -> list[Any]:
    return [table for table in metadata.sorted_tables if table.name not in ("replicas", "blob_pieces")]


async def _save_containers(data_directory: DataDirectory, database: Database) -> None:
    """Put the files of every container in the source's snapshot store, from which a replica restores them."""
    blobs, quotas = BlobStore(data_directory.blobs), ProjectQuotas(ProjectLimits(), {}, UsageStore(database))
    snapshots = SnapshotStore(database, blobs, ReplicaRegistry(database), quotas, sys.maxsize, min_free_mib=0)
    query = select(containers.c.id, containers.c.project).where(~containers.c.expired)
    for row in await database.fetch_all(query):
        paths = ContainerPaths(data_directory.containers / row.id, None)
        await save_server_files(snapshots, row.project, row.id, paths)
        if paths.has_files():
            working_copy = snapshots.open_working_copy(row.project, row.id, paths.root)
            await working_copy.capture()
            await working_copy.close()


def _copy_rows(source: Engine, target: Connection) -> None:
    # The target takes the source's id, even if a replica has started on it and given it one.
    target.execute(delete(installation))
    with source.connect() as source_connection:
        for table in _list_tables():
            for batch in source_connection.execute(select(table)).mappings().partitions(BATCH_ROW_COUNT):
                target.execute(insert(table), [dict(row) for row in batch])

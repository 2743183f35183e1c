"""Creates a consistent backup of a data directory, whether or not its server is running."""

import os
import sqlite3
from collections.abc import Callable
from compression import zstd
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from workshed.backup import format
from workshed.backup.format import BackupError, Manifest
from workshed.backup.session import BackupSession, lock_data_directory
from workshed.backup.writer import ArchiveWriter
from workshed.data_directory import DataDirectory
from workshed.settings import Settings
from workshed.snapshots.filesystem import TreeChangedError
from workshed.store import scrubbing, sqlite_file
from workshed.store.blobs import sync_path


def require_local_storage(settings: Settings) -> None:
    # A blob cache means that the server was given `--database` or `--blobs` as a flag.
    if settings.database or settings.blobs or DataDirectory(settings.data_dir).blob_cache.exists():
        raise BackupError(
            f"The data of {settings.data_dir} is in PostgreSQL or a bucket, which their own tools back up and restore. "
            "docs/operations/data.md gives the order."
        )


def create_backup(settings: Settings, archive_path: Path, warn: Callable[[str], None]) -> None:
    """Write the archive to `archive_path` atomically. `warn` is called for each container that is incomplete."""
    require_local_storage(settings)
    data_directory = DataDirectory(settings.data_dir)
    if not data_directory.database.exists():
        raise BackupError(f"There is no database in {data_directory.path}.")
    if archive_path == Path("-"):
        raise BackupError("A backup cannot be written to standard output. Give a file path.")
    archive_path = archive_path.resolve()
    _check_archive_path(archive_path, data_directory)
    # This sets the umask, and so the mode of every file that is created below.
    data_directory.create()
    with TemporaryDirectory(prefix=".workshed-backup-", dir=archive_path.parent) as temporary_directory:
        partial_path = Path(temporary_directory, "archive")
        with (
            zstd.ZstdFile(partial_path, "w", options=format.ZSTD_OPTIONS) as stream,
            lock_data_directory(data_directory) as session,
        ):
            _write_archive(
                ArchiveWriter(stream), data_directory, session, partial_path.with_name(format.DATABASE), warn
            )
        sync_path(partial_path)
        partial_path.rename(archive_path)
        sync_path(archive_path.parent)


def _check_archive_path(archive_path: Path, data_directory: DataDirectory) -> None:
    if archive_path.exists() and not archive_path.is_file():
        raise BackupError(f"{archive_path} is not a regular file.")
    if not (archive_path.parent.is_dir() and os.access(archive_path.parent, os.W_OK)):
        raise BackupError(f"{archive_path.parent} is not a writable directory.")
    with suppress(ValueError):
        name = archive_path.relative_to(data_directory.path.resolve()).parts[0]
        if name in format.TOP_LEVEL_NAMES or name.startswith(f"{format.DATABASE}-"):
            raise BackupError(f"{archive_path} is among the files to be backed up. Choose another path.")


def _write_archive(
    writer: ArchiveWriter,
    data_directory: DataDirectory,
    session: BackupSession,
    database_copy: Path,
    warn: Callable[[str], None],
) -> None:
    """Write all entries. Containers come first, since each is blocked until it has been read."""

    def add_container(container_id: str) -> None:
        if container_id in unread_ids:
            unread_ids.remove(container_id)
            root, path = data_directory.containers / container_id, f"{format.CONTAINERS}/{container_id}"
            try:
                writer.add_tree(root, path, lambda name: not name.startswith("incoming-"))
            except TreeChangedError:
                warn(f"Container {container_id} moved a directory during its pause, so some of its files are missing.")
        session.send(container_id)

    with closing(sqlite3.connect(data_directory.database, timeout=10)) as database:
        # This read fixes the snapshot. A call is stored before it starts, so the snapshot has all that have started.
        database.execute("BEGIN")
        [schema] = database.execute("SELECT version_num FROM alembic_version").fetchone()
        unread_ids = {path.name for path in data_directory.containers.glob("cntr_*")}
        session.send(list(unread_ids))
        writer.add_bytes(format.MANIFEST, msgspec.json.encode(Manifest(schema)))
        if unread_ids:
            writer.add_tree(data_directory.containers, format.CONTAINERS, lambda _: False)
        for container_id in session.paused_ids:
            add_container(container_id)
        with closing(sqlite3.connect(database_copy)) as copy:
            copy.execute("PRAGMA synchronous=OFF")
            database.backup(copy)
    for container_id in sorted(unread_ids):
        while requested_id := session.poll_requested_id():
            add_container(requested_id)
        add_container(container_id)
    if data_directory.blobs.exists():
        writer.add_tree(data_directory.blobs, format.BLOBS, lambda name: not name.startswith("."))
    for name in format.SMALL_FILES:
        if (data_directory.path / name).exists():
            writer.add_file(data_directory.path / name, name)
    _scrub_database(database_copy)
    writer.add_file(database_copy, format.DATABASE)
    writer.finish()


def _scrub_database(path: Path) -> None:
    """Remove from a private copy whatever the server had yet to overwrite of deleted rows."""
    with path.open("r+b") as file, closing(sqlite3.connect(path)) as connection:
        # An exclusive lock needs no shared memory, which a network file system may lack.
        connection.executescript("PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL")
        sqlite_file.purge_deleted_data(connection, timeout_ms=0)
        page_index: int | None = 0
        while page_index is not None:
            page_index = scrubbing.scrub_batch(connection, file.fileno(), page_index)

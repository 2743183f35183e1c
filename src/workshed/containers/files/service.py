"""The files of one container, addressed by id as in the API."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec import structs

from workshed.containers.files.index import FileIndex, assign_new_id, is_same_version
from workshed.containers.files.tree import FileTree
from workshed.containers.files.workspace import Workspace
from workshed.limits.threads import read_chunks, run_transfer
from workshed.sandbox.base import WORKSPACE
from workshed.snapshots.manifest import Entry
from workshed.snapshots.store import SnapshotStore
from workshed.store.container_files import ContainerFileStore, FileRecord
from workshed.store.containers import ContainerRecord, WriteCallback
from workshed.store.snapshot_references import Reference, build_set_references
from workshed.wire.errors import ApiError, build_not_found_error
from workshed.wire.resources import ContainerFileObject, Page, PageQuery, build_page


class Directory(Protocol):
    """What `ContainerFiles` uses of `WorkingDirectory`."""

    async def load_tree(self) -> FileTree: ...

    async def check_out(self) -> bool: ...


class Download(NamedTuple):
    """The content of a file."""

    chunks: AsyncIterator[bytes]
    size_bytes: int
    filename: str


class StagedFile(NamedTuple):
    """A copy that is not in the workspace yet, and the relative path that is reserved for it there."""

    staging_path: Path
    path: str
    origin: str | None


class ContainerFiles:
    """Reads a container's files from its snapshots, and changes them in its workspace."""

    def __init__(
        self, container: ContainerRecord, workspace: Workspace, directory: Directory, snapshots: SnapshotStore
    ) -> None:
        self.workspace = workspace
        self._container = container
        self._directory = directory
        self._snapshots = snapshots
        self._store = ContainerFileStore(snapshots.database)
        self._index = FileIndex(container, self._store)
        self._lock = asyncio.Lock()
        self._staged_files: set[StagedFile] = set()
        self._is_closed = False

    def initialize_empty(self) -> None:
        self._index.initialize_empty()

    # Reading

    async def list_files(self) -> list[FileRecord]:
        """Return the present files, oldest first."""
        async with self._lock_existing():
            return (await self._index.load_listing(await self._directory.load_tree())).records

    async def list_page(self, query: PageQuery) -> Page[ContainerFileObject]:
        async with self._lock_existing():
            listing = self._index.find_paged_listing(query.after)
            listing = listing or await self._index.load_listing(await self._directory.load_tree())
        page = build_page([build_file_object(record) for record in listing.select_page(query)], query.limit)
        if page.has_more:
            listing.open_cursors.add(page.last_id)
        return page

    async def list_upload_rows(self) -> list[FileRecord]:
        """Return the files as they were uploaded, oldest first. Commands may have changed or deleted them since."""
        async with self._lock:
            return [row for row in (await self._index.load_rows()).values() if row.source == "user" or row.origin]

    async def list_uploads(self, excluded_paths: Collection[str] = ()) -> list[FileRecord]:
        """Return the uploaded files that no command has changed, oldest first."""
        paths = dict.fromkeys(row.path for row in await self.list_upload_rows() if row.path not in excluded_paths)
        async with self._lock:
            return [record for record in await self._find_present(paths) if record.source == "user"]

    async def find_attached(self, origin: str) -> FileRecord | None:
        """Return the file that came from `origin`, if the workspace still has it."""
        async with self._lock_existing():
            return await self._find_attached(origin)

    async def get_file(self, id: str) -> FileRecord:
        return (await self._resolve_id(id))[0]

    async def open_file(self, id: str) -> Download:
        record, digest = await self._resolve_id(id)
        if digest is not None:
            chunks = self._snapshots.open_reader(record.project).read_file(digest)
            return Download(chunks, record.size, record.filename)
        try:
            file = await asyncio.to_thread(self.workspace.open_file, record.path)
        except PermissionError:
            raise ApiError(f"A command has made {WORKSPACE}/{record.path} unreadable.", status=409) from None
        except OSError:
            raise build_not_found_error("Container file", id) from None
        return Download(read_chunks(file, record.size), record.size, record.filename)

    # Changing

    async def stage_file(self, source: Path, staging_path: Path, filename: str, origin: str | None) -> StagedFile:
        """Copy `source` to `staging_path`, and reserve a name in the workspace for it until `unstage_files`."""
        await run_transfer(self.workspace.stage_file, source, staging_path)
        async with self._lock_existing():
            same_paths = (other.path for other in self._staged_files if origin and other.origin == origin)
            reserved_names = {other.path for other in self._staged_files}
            path = next(same_paths, None) or await asyncio.to_thread(
                self.workspace.find_free_name, filename, reserved_names
            )
            self._staged_files.add(staged_file := StagedFile(staging_path, path, origin))
            return staged_file

    def unstage_files(self, staged_files: Iterable[StagedFile]) -> None:
        self._staged_files.difference_update(staged_files)

    async def commit_files(self, staged_files: Sequence[StagedFile], write: WriteCallback) -> list[FileRecord]:
        """Add the files to the workspace and save their records through `write`. On an error, do neither."""
        async with self._lock_existing():
            # Another request may have attached the same upload since it was staged.
            duplicates = [await self._find_attached(file.origin) if file.origin else None for file in staged_files]
            added: list[FileRecord] = []
            try:
                for file, duplicate in zip(staged_files, duplicates, strict=True):
                    if not duplicate:
                        path, status = await asyncio.to_thread(self.workspace.link_file, file.staging_path, file.path)
                        added.append(self._index.build_upload(path, status.st_size, status.st_mtime_ns, file.origin))
                await self._index.save_uploads(added, write)
            except Exception:
                for record in added:
                    await asyncio.to_thread(self.workspace.remove_file, record.path)
                raise
            return [*added, *filter(None, duplicates)]

    @asynccontextmanager
    async def lock_workspace(self) -> AsyncIterator[None]:
        """Check the workspace out, and keep other requests from adding or deleting files during the block."""
        await self._directory.check_out()
        async with self._lock_existing():
            yield

    async def record_uploads(self, paths: Sequence[str]) -> list[FileRecord]:
        """Record that the client has put the files at `paths`, and all below them, into the workspace."""
        async with self._lock_existing():
            tree = await self._directory.load_tree()
            files = await tree.find_files(paths)
            for directory in [path for path in paths if path not in files]:
                files |= await tree.list_files(directory)
            records = await asyncio.to_thread(
                lambda: [self._index.build_upload(path, file.size_bytes, file.mtime_ns) for path, file in files.items()]
            )
            await self._index.save_uploads(records)
            return records

    async def delete_file(self, id: str) -> None:
        """Delete a file from the workspace. For a cited version that the workspace no longer has, delete only that."""
        async with self._store.database.backup_lock.shared():
            record = await self.get_file(id)
            async with self.lock_workspace():
                entry = await (await self._directory.load_tree()).find_file(record.path)
                if entry and (not record.frozen or is_same_version(record, entry)):
                    try:
                        await asyncio.to_thread(self.workspace.remove_file, record.path)
                    except PermissionError:
                        message = f"A command has locked the directory of {WORKSPACE}/{record.path}."
                        raise ApiError(message, status=409) from None
                await self._index.erase_row(id)

    @asynccontextmanager
    async def guard_removal(self) -> AsyncIterator[None]:
        """Wrap the deletion of the container's rows. If that succeeds, no row is written for it again."""
        async with self._lock:
            yield
            self._is_closed = True

    async def retain_files(self, files: dict[str, Entry], response_id: str | None) -> dict[str, FileRecord]:
        """Give each file an id that serves its present content for as long as the response, or else the container.

        If no snapshot has that content, the id serves it only until the file changes.
        """
        async with self._lock:
            if self._is_closed or not files:
                return {}
            rows, records = await self._index.load_rows(), {}
            for record in await self._index.build_records(files):
                digest = entry.digest if (entry := files[record.path]).is_stored else None
                # A derived id follows later versions, and a cited id must not get other content.
                is_reusable = record.id in rows and (not record.frozen or record.digest == digest)
                cited_record = structs.replace(record, frozen=True, digest=digest)
                records[record.path] = cited_record if is_reusable else assign_new_id(cited_record)
            references = [
                (Reference(row.project, row.container_id, response_id or row.id, row.id), files[path].digest)
                for path, row in records.items()
                if files[path].is_stored
            ]
            await self._index.save_rows(list(records.values()), other_changes=build_set_references(references))
            return records

    async def inherit_records(self, other: ContainerFiles) -> None:
        """Give a branch of `other` the records of the uploads that its snapshot has, under new ids."""
        rows = await other.list_upload_rows()
        if rows:
            async with self._lock_existing():
                files = await (await self._directory.load_tree()).list_files()
                await self._index.save_rows(
                    [
                        assign_new_id(structs.replace(row, container_id=self._container.id, frozen=False))
                        for row in rows
                        if row.path in files
                    ]
                )

    @asynccontextmanager
    async def _lock_existing(self) -> AsyncIterator[None]:
        """Hold the lock, or raise a 404 if the container has been removed."""
        async with self._lock:
            if self._is_closed:
                raise build_not_found_error("Container", self._container.id)
            yield

    async def _find_attached(self, origin: str) -> FileRecord | None:
        paths = [row.path for row in (await self._index.load_rows()).values() if row.origin == origin]
        return next(iter(await self._find_present(paths)), None)

    async def _find_present(self, paths: Collection[str]) -> list[FileRecord]:
        """Return the records of those `paths` that are files. The caller holds the lock."""
        return (
            await self._index.build_records(await (await self._directory.load_tree()).find_files(paths))
            if paths
            else []
        )

    async def _resolve_id(self, id: str) -> tuple[FileRecord, bytes | None]:
        """Return a file's record, and the digest of its content unless only the workspace has that.

        A cited id denotes one version. Any other id denotes whichever version its path has now.
        """
        async with self._lock_existing():
            row = (await self._index.load_rows()).get(id)
            if row and (digest := await self._store.find_cited_content(row)) is not None:
                return row, digest
            tree = await self._directory.load_tree()
            path = row.path if row else await self._index.find_path(id, tree)
            entry = await tree.find_file(path) if path else None
            if not (path and entry) or (row and row.frozen and not is_same_version(row, entry)):
                raise build_not_found_error("Container file", id)
            record = row if row and is_same_version(row, entry) else self._index.derive_record(path, entry)
            return structs.replace(record, id=id), entry.digest if entry.is_stored else None


def build_file_object(record: FileRecord) -> ContainerFileObject:
    path = f"{WORKSPACE}/{record.path}"
    return ContainerFileObject(record.id, record.container_id, record.created_at, record.size, path, record.source)

"""The files that a request can name by id alone: uploads, and container files that an answer has cited."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from workshed.containers.files.disk_space import DiskReserve
from workshed.containers.files.service import Download
from workshed.limits.threads import read_chunks, run_transfer
from workshed.snapshots.store import SnapshotStore
from workshed.store.blobs import BlobStore
from workshed.store.container_files import ID_PREFIX, ContainerFileStore
from workshed.store.files import MAX_FILE_BYTES, FileStore
from workshed.wire.errors import ApiError, build_not_found_error
from workshed.wire.resources import FileObject


class FileSources:
    """Gives a cited file the interface of an upload. It opens no container, so it works on any replica."""

    def __init__(self, uploads: FileStore, snapshots: SnapshotStore, blobs: BlobStore, min_free_mib: int) -> None:
        self._uploads = uploads
        self._snapshots = snapshots
        self._blobs = blobs
        self._store = ContainerFileStore(snapshots.database)
        self._disk_reserve = DiskReserve(blobs.directory, min_free_mib)

    async def get(self, project: str, id: str, param: str | None = None) -> FileObject:
        if id.startswith(ID_PREFIX) and (cited := await self._store.find_cited_file(project, id)):
            record, _ = cited
            return FileObject(id, record.size, record.created_at, record.filename, "assistants_output")
        return await self._uploads.get(project, id, param)

    async def open_file(self, project: str, file: FileObject) -> Download:
        if file.id.startswith(ID_PREFIX):
            if not (cited := await self._store.find_cited_file(project, file.id)):
                raise build_not_found_error("File", file.id)
            return Download(self._snapshots.open_reader(project).read_file(cited[1]), file.bytes, file.filename)
        path = await self._uploads.get_content_path(file)
        try:
            return Download(read_chunks(await run_transfer(path.open, "rb"), file.bytes), file.bytes, file.filename)
        except FileNotFoundError:
            raise build_not_found_error("File", file.id) from None

    @asynccontextmanager
    async def open_path(self, project: str, file: FileObject) -> AsyncIterator[Path]:
        """Yield the path of a local file with the content. It must not be modified."""
        if not file.id.startswith(ID_PREFIX):
            yield await self._uploads.get_content_path(file)
            return
        if file.bytes > MAX_FILE_BYTES:
            message = f"File '{file.id}' has {file.bytes} bytes; the maximum for an attachment is {MAX_FILE_BYTES}."
            raise ApiError(message, code="too_large", status=413)
        with self._blobs.create_temporary_path() as path:
            async with self._disk_reserve.reserve_space(file.bytes):
                with await run_transfer(path.open, "wb") as target:
                    async for chunk in (await self.open_file(project, file)).chunks:
                        await run_transfer(target.write, chunk)
            yield path

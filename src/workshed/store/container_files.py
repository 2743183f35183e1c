"""The uploaded and the cited files of containers."""

import asyncio
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, structs
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    LargeBinary,
    String,
    Table,
    bindparam,
    delete,
    insert,
    select,
)

from workshed.store.database import Change, Database
from workshed.store.schema import build_project_column, metadata
from workshed.store.snapshot_objects import Digest
from workshed.store.snapshot_references import RELEASE, snapshot_references

ID_PREFIX = "cfile_"

container_files = Table(
    "container_files",
    metadata,
    Column("id", String, primary_key=True),
    build_project_column(),
    Column("container_id", String, nullable=False, index=True),
    Column("path", String, nullable=False),
    Column("source", String, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("modified_ns", BigInteger, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("origin", String),
    Column("frozen", Boolean, nullable=False),
    Column("digest", LargeBinary),
)

_INSERT_FILE = insert(container_files)
_DELETE_FILE = delete(container_files).where(container_files.c.id == bindparam("key"))


class FileRecord(Struct, kw_only=True, gc=False):
    """One version of a file in a workspace."""

    id: str
    project: str
    container_id: str
    path: str
    source: Literal["user", "assistant"]
    size: int
    modified_ns: int
    created_at: int
    # The upload that it came from, so that attaching it again changes nothing.
    origin: str | None = None
    # It was cited, so its id never denotes another version. A reference holds its content.
    frozen: bool = False
    # None for an upload, and for a file that was cited without a snapshot.
    digest: bytes | None = None

    @property
    def filename(self) -> str:
        return self.path.rpartition("/")[2]


class ContainerFileStore:
    """Queries on the table `container_files`."""

    def __init__(self, database: Database) -> None:
        self.database = database

    async def list_files(self, container_id: str) -> list[FileRecord]:
        query = select(container_files).where(container_files.c.container_id == container_id)
        rows = await self.database.fetch_all(query.order_by(container_files.c.id))
        # On a thread, since there may be 100,000 rows.
        return await asyncio.to_thread(lambda: [FileRecord(**row._mapping) for row in rows]) if rows else []

    async def find_cited_file(self, project: str, id: str) -> tuple[FileRecord, Digest] | None:
        """Return a cited file of any container, and the digest of its content."""
        query = select(container_files).where(container_files.c.id == id, container_files.c.project == project)
        if row := await self.database.fetch_one(query):
            record = FileRecord(**row._mapping)
            if (digest := await self.find_cited_content(record)) is not None:
                return record, digest
        return None

    async def find_cited_content(self, record: FileRecord) -> Digest | None:
        """Return the digest of a cited file, unless all responses that cited it have been deleted."""
        query = select(snapshot_references.c.digest).where(_is_reference_to(record.container_id, record.id)).limit(1)
        row = await self.database.fetch_one(query) if record.frozen else None
        return row.digest if row else None

    def build_changes(self, deleted_ids: Sequence[str], added: Sequence[FileRecord]) -> list[Change]:
        return [
            Change(_DELETE_FILE, [{"key": id} for id in deleted_ids]),
            Change(_INSERT_FILE, [structs.asdict(record) for record in added]),
        ]

    async def erase_file(self, container_id: str, id: str) -> None:
        """Delete a row, and release its content."""
        release = Change(RELEASE.where(_is_reference_to(container_id, id)))
        await self.database.erase(Change(_DELETE_FILE, [{"key": id}]), release)


def _is_reference_to(container_id: str, file_id: str) -> ColumnElement[bool]:
    """Match the references of a cited file. Its id is the name of those that responses own, or else the owner."""
    references = snapshot_references.c
    return (references.container_id == container_id) & ((references.name == file_id) | (references.owner_id == file_id))

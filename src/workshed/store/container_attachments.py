"""The files that requests have attached to containers. A row outlives its file, so that none is attached twice."""

from collections.abc import Iterable

from msgspec import Struct, structs
from sqlalchemy import Boolean, Column, String, Table, insert, select

from workshed.store.database import Change, Database
from workshed.store.schema import metadata
from workshed.wire.ids import generate_id

container_attachments = Table(
    "container_attachments",
    metadata,
    Column("id", String, primary_key=True),
    Column("container_id", String, nullable=False, index=True),
    Column("key", String, nullable=False),
    Column("path", String, nullable=False),
    Column("is_in_input", Boolean, nullable=False),
    Column("response_id", String, nullable=False),
    Column("last_call_id", String),
)

_INSERT = insert(container_attachments)


class AttachmentRecord(Struct, frozen=True):
    """A row of the table `container_attachments`."""

    # The upload's id, or a hash of the `input_file` part.
    key: str
    # Where it was put, relative to the workspace.
    path: str
    # It came from an `input_file` part, and not from a tool's `file_ids`.
    is_in_input: bool
    # The response that attached it, and the container's last call at that time.
    response_id: str
    last_call_id: str | None


def build_attachment_insert(container_id: str, records: Iterable[AttachmentRecord]) -> Change:
    rows = [structs.asdict(record) | {"id": generate_id(""), "container_id": container_id} for record in records]
    return Change(_INSERT, rows)


async def list_attachments(database: Database, container_id: str) -> list[AttachmentRecord]:
    """Return a container's attachments, oldest first."""
    table = container_attachments
    query = select(*(table.c[name] for name in AttachmentRecord.__struct_fields__))
    rows = await database.fetch_all(query.where(table.c.container_id == container_id).order_by(table.c.id))
    return [AttachmentRecord(**row._mapping) for row in rows]

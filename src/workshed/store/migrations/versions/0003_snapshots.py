"""Adds the snapshot store, and adopts the copies of cited files into it."""

import hashlib

import sqlalchemy as sa
from alembic import op
from msgspec import msgpack

revision = "0003"
down_revision = "0002"

BATCH_ROWS = 1000
SLICE_BYTES = 2**20


def upgrade() -> None:
    _create_snapshot_tables()
    _adopt_cited_files()
    _extend_containers()
    _update_container_files()


def _create_snapshot_tables() -> None:
    op.create_table(
        "snapshot_objects",
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("parent_count", sa.BigInteger(), nullable=False),
        sa.Column("container_id", sa.String(), nullable=False),
        sa.Column("size_bytes", sa.Integer(), nullable=False),
        sa.Column("stored_bytes", sa.Integer(), nullable=False),
        sa.Column("pack_key", sa.String()),
        sa.Column("pack_offset", sa.BigInteger()),
        sa.Column("content", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("project", "digest", name="pk_snapshot_objects"),
    )
    op.create_index(
        "ix_snapshot_objects_pack_key",
        "snapshot_objects",
        ["pack_key"],
        sqlite_where=sa.text("pack_key IS NOT NULL"),
        postgresql_where=sa.text("pack_key IS NOT NULL"),
    )
    op.create_table(
        "snapshot_packs",
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("writer_id", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="pk_snapshot_packs"),
    )
    op.create_index("ix_snapshot_packs_state", "snapshot_packs", ["state"])
    op.create_table(
        "snapshot_references",
        sa.Column("owner_id", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("container_id", sa.String(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("is_evictable", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("owner_id", "name", name="pk_snapshot_references"),
    )
    op.create_index("ix_snapshot_references_container_id", "snapshot_references", ["container_id"])
    op.create_index("ix_snapshot_references_digest", "snapshot_references", ["digest"])
    op.create_table(
        "snapshot_usage",
        sa.Column("container_id", sa.String(), nullable=False),
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("stored_bytes", sa.BigInteger(), nullable=False),
        sa.Column("workspace_bytes", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("container_id", name="pk_snapshot_usage"),
    )
    op.create_index("ix_snapshot_usage_project", "snapshot_usage", ["project"])


def _adopt_cited_files() -> None:
    """Make the blob of each cited file a pack, which copies nothing and so commits with the schema."""
    connection, last_id = op.get_bind(), ""
    query = sa.text(
        "SELECT id, project, container_id, size FROM container_files WHERE frozen AND id > :after"
        " ORDER BY id LIMIT :limit"
    )
    while files := connection.execute(query, {"after": last_id, "limit": BATCH_ROWS}).all():
        for file in files:
            digest = _adopt_blob(connection, *file) if file.size else b""
            owner = {"project": file.project, "container_id": file.container_id, "owner_id": file.id}
            reference = {"name": "content", "id": file.id.removeprefix("cfile_"), "is_evictable": False}
            _insert(connection, "snapshot_references", [owner | reference | {"digest": digest}])
        last_id = files[-1].id
    # A container counts with its indexed files until its first capture.
    op.execute(
        "INSERT INTO snapshot_usage (container_id, project, stored_bytes, workspace_bytes)"
        " SELECT container_id, project, 0, sum(CASE WHEN present THEN size ELSE 0 END) FROM container_files"
        " GROUP BY container_id, project"
    )
    op.execute(
        "UPDATE snapshot_usage SET stored_bytes = totals.size_bytes FROM"
        " (SELECT container_id, sum(stored_bytes) AS size_bytes FROM snapshot_objects GROUP BY container_id) AS totals"
        " WHERE totals.container_id = snapshot_usage.container_id"
    )


def _adopt_blob(connection: sa.Connection, file_id: str, project: str, container_id: str, size_bytes: int) -> bytes:
    """Add a chunk for each slice of the blob, and return the digest of their list.

    The chunks' digests derive from the file's id, so no other file shares them, and the blob ends with its container.
    """
    key = f"containers/{container_id}/{file_id}"
    _insert(connection, "snapshot_packs", [{"key": key, "project": project, "state": "clean", "writer_id": ""}])
    owner = {"project": project, "container_id": container_id}
    chunks, extents = [], []
    for offset in range(0, size_bytes, SLICE_BYTES):
        length = min(SLICE_BYTES, size_bytes - offset)
        digest = b"C" + hashlib.blake2b(f"{key}@{offset}".encode(), digest_size=31).digest()
        location = {"size_bytes": length, "stored_bytes": length, "pack_key": key, "pack_offset": offset}
        chunks.append(owner | location | {"digest": digest, "parent_count": 1})
        extents.append((length, digest))
    content = msgpack.encode(extents)
    digest = b"E" + hashlib.sha256(content).digest()[:31]
    node = {"digest": digest, "parent_count": 0, "size_bytes": len(content), "stored_bytes": len(content)}
    _insert(connection, "snapshot_objects", chunks)
    _insert(connection, "snapshot_objects", [owner | node | {"content": content}])
    return digest


def _extend_containers() -> None:
    """Add what branches need. Each existing container gets its first snapshot when it is next used."""
    for name in ("is_provisional", "predates_snapshots"):
        op.add_column("containers", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.execute("UPDATE containers SET predates_snapshots = true")
    op.add_column("containers", sa.Column("conversation_id", sa.String()))
    has_conversation = sa.text("conversation_id IS NOT NULL")
    op.create_index(
        "ix_containers_conversation_id",
        "containers",
        ["conversation_id"],
        unique=True,
        sqlite_where=has_conversation,
        postgresql_where=has_conversation,
    )
    op.create_table(
        "container_attachments",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("container_id", sa.String(), nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("path", sa.String(), nullable=False),
        sa.Column("is_in_input", sa.Boolean(), nullable=False),
        sa.Column("response_id", sa.String(), nullable=False),
        sa.Column("last_call_id", sa.String()),
        sa.PrimaryKeyConstraint("id", name="pk_container_attachments"),
    )
    op.create_index("ix_container_attachments_container_id", "container_attachments", ["container_id"])


def _update_container_files() -> None:
    """Snapshots now say which files are present and which are new."""
    op.execute("UPDATE container_files SET origin = NULL WHERE NOT present")
    op.drop_column("container_files", "present")
    op.drop_column("container_files", "reported")
    op.add_column("container_files", sa.Column("digest", sa.LargeBinary()))


def _insert(connection: sa.Connection, table_name: str, rows: list[dict[str, object]]) -> None:
    connection.execute(sa.table(table_name, *map(sa.column, rows[0])).insert(), rows)

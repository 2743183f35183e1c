"""Adds retention marks, the index of files that hold a response's text, and state that replicas share."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

BATCH_ROWS = 1000


def upgrade() -> None:
    _change_schema()
    _fill_containers()
    _fill_calls()
    _fill_responses()
    _link_containers_to_conversations()


def _change_schema() -> None:
    op.create_table(
        "container_conversations",
        sa.Column("container_id", sa.String(), nullable=False),
        sa.Column("conversation_id", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("container_id", "conversation_id", name="pk_container_conversations"),
    )
    op.create_table(
        "container_removals",
        sa.Column("container_id", sa.String(), nullable=False),
        sa.Column("completed_at", sa.BigInteger()),
        sa.PrimaryKeyConstraint("container_id", name="pk_container_removals"),
    )
    op.create_index("ix_container_removals_completed_at", "container_removals", ["completed_at"])
    op.create_table(
        "installation",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("value", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_installation"),
    )
    op.create_table(
        "memory_reservations",
        sa.Column("container_id", sa.String(), nullable=False),
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("replica_id", sa.String(), nullable=False),
        sa.Column("size_gib", sa.Integer(), nullable=False),
        sa.Column("is_requested", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("container_id", name="pk_memory_reservations"),
    )
    op.create_table(
        "request_rates",
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("full_at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("project", name="pk_request_rates"),
    )
    op.create_table(
        "response_files",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("container_id", sa.String(), nullable=False),
        sa.Column("response_id", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_response_files"),
    )
    op.create_index("ix_response_files_container_id", "response_files", ["container_id"])
    op.create_index("ix_response_files_response_id", "response_files", ["response_id"])
    op.create_index("ix_response_files_state", "response_files", ["state"])
    op.create_table(
        "run_leases",
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("slot", sa.Integer(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("owner", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("project", "slot", name="pk_run_leases"),
    )
    op.create_table(
        "storage_reservations",
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("replica_id", sa.String(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("project", "replica_id", name="pk_storage_reservations"),
    )
    op.drop_index("ix_calls_fingerprint", table_name="calls")
    op.drop_column("calls", "fingerprint")
    op.add_column("containers", sa.Column("has_user_expiry", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.add_column("containers", sa.Column("is_temporary", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.add_column("containers", sa.Column("marked_at", sa.BigInteger()))
    op.add_column("containers", sa.Column("labels", sa.LargeBinary()))
    op.add_column("containers", sa.Column("killed_jobs", sa.String()))
    op.add_column("conversations", sa.Column("erased_version", sa.Integer()))
    op.add_column("files", sa.Column("used_at", sa.BigInteger()))
    op.add_column("files", sa.Column("marked_at", sa.BigInteger()))
    op.add_column("idempotency", sa.Column("has_side_effects", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.create_index("ix_idempotency_fingerprint", "idempotency", ["fingerprint"])
    op.add_column("keys", sa.Column("role", sa.String()))
    op.add_column("responses", sa.Column("container_id", sa.String()))
    op.add_column("responses", sa.Column("conversation_id", sa.String()))
    op.add_column("responses", sa.Column("used_at", sa.BigInteger()))
    op.add_column("responses", sa.Column("marked_at", sa.BigInteger()))
    op.add_column("responses", sa.Column("erasure_count", sa.Integer()))
    op.create_index(
        "ix_responses_container_id",
        "responses",
        ["container_id"],
        sqlite_where=sa.text("container_id IS NOT NULL"),
        postgresql_where=sa.text("container_id IS NOT NULL"),
    )
    op.create_index(
        "ix_responses_conversation_id",
        "responses",
        ["conversation_id"],
        sqlite_where=sa.text("compacted = 1"),
        postgresql_where=sa.text("compacted"),
    )
    op.add_column("unfinished", sa.Column("conversation_version", sa.Integer()))


def _fill_containers() -> None:
    # Format 1 did not record who chose an idle period. Anything that a request could have set, other than the default
    # of 30 days, is taken as the user's.
    op.execute(
        "UPDATE containers SET is_temporary = (automatic AND idle_seconds <= 1200), has_user_expiry = (NOT automatic"
        " AND idle_seconds / 60 * 60 = idle_seconds AND idle_seconds <= 31536000 AND idle_seconds <> 2592000)"
    )
    # A sweep replaces each of these rows by one for each of the container's files.
    op.execute(
        "INSERT INTO response_files (id, project, container_id, response_id, name, state)"
        " SELECT id, project, id, '', '', 'unindexed' FROM containers WHERE automatic AND NOT expired"
    )


def _fill_calls() -> None:
    op.execute("UPDATE idempotency SET has_side_effects = true WHERE response_id IN (SELECT response_id FROM calls)")
    # These hold the plain text of responses that were not stored.
    op.execute("UPDATE calls SET notices = NULL WHERE NOT EXISTS (SELECT 1 FROM responses WHERE id = response_id)")


def _fill_responses() -> None:
    update = sa.text("UPDATE responses SET container_id = :container, conversation_id = :conversation WHERE id = :id")
    for rows in _read_batches("SELECT id, body FROM responses WHERE id > :after ORDER BY id LIMIT :limit"):
        changes = []
        for row in rows:
            body = json.loads(row.body)
            container_id = next(filter(None, map(_get_container_id, body.get("tools") or ())), None)
            conversation_id = (body.get("conversation") or {}).get("id")
            if container_id or conversation_id:
                changes.append({"id": row.id, "container": container_id, "conversation": conversation_id})
        if changes:
            op.get_bind().execute(update, changes)


def _link_containers_to_conversations() -> None:
    select_notices = sa.text("SELECT item FROM conversation_items WHERE conversation_id = :id AND item_id IS NULL")
    link = sa.text(
        "INSERT INTO container_conversations (container_id, conversation_id)"
        " SELECT id, :conversation FROM containers WHERE id = :container"
    )
    connection = op.get_bind()
    for rows in _read_batches("SELECT id FROM conversations WHERE id > :after ORDER BY id LIMIT :limit"):
        for row in rows:
            notices = map(json.loads, connection.scalars(select_notices, {"id": row.id}))
            for container_id in {notice.get("container_id") for notice in notices} - {None}:
                connection.execute(link, {"conversation": row.id, "container": container_id})


def _get_container_id(tool: dict[str, Any]) -> str | None:
    container_id = tool.get("container") or (tool.get("environment") or {}).get("container_id")
    return container_id if isinstance(container_id, str) else None


def _read_batches(query: str) -> Iterator[Sequence[sa.Row[Any]]]:
    """Page through `query`, which selects `id` and takes the parameters `after` and `limit`."""
    last_id = ""
    while rows := op.get_bind().execute(sa.text(query), {"after": last_id, "limit": BATCH_ROWS}).all():
        yield rows
        last_id = rows[-1].id

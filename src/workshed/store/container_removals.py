"""The queries that delete containers: expiry, two-step retention, and tombstones."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, bindparam, delete, insert, select, update

from workshed.store.calls import calls
from workshed.store.container_attachments import container_attachments
from workshed.store.container_files import container_files
from workshed.store.containers import (
    ContainerRecord,
    ContainerStore,
    container_conversations,
    container_removals,
    containers,
)
from workshed.store.conversations import conversations
from workshed.store.database import Change
from workshed.store.egress import egress
from workshed.store.marks import MarkRule
from workshed.store.response_files import response_files
from workshed.store.responses import responses
from workshed.store.snapshot_references import build_container_release

# A replica that was down for this long may still find a deleted container's directory, and would treat it as unknown.
TOMBSTONE_SECONDS = 90 * 86400
# How long a provisional container outlasts its last use if nothing refers to it. Its response may not be saved yet.
PROVISIONAL_SECONDS = 600

# A deleted response leaves a row without a project, until retention removes it.
_RESPONSES = select(responses.c.id).where(
    responses.c.container_id == containers.c.id, responses.c.project == containers.c.project
)
_HAS_UNFINISHED_RUN = _RESPONSES.where(responses.c.running).exists()
_HAS_CONVERSATION = (
    select(conversations.c.id)
    .join(container_conversations, container_conversations.c.conversation_id == conversations.c.id)
    .where(container_conversations.c.container_id == containers.c.id)
    .exists()
)
_IS_UNREFERENCED = ~_RESPONSES.exists() & ~_HAS_CONVERSATION
_IS_UNDER_RETENTION = ~containers.c.expired & ~containers.c.has_user_expiry
_IS_UNNEEDED = containers.c.is_provisional & ~containers.c.is_temporary & _IS_UNREFERENCED
_DEPENDENT_TABLES = (
    container_attachments,
    container_files,
    container_conversations,
    container_removals,
    calls,
    response_files,
    egress,
)
_SET_MARK = update(containers).where(containers.c.id == bindparam("key"))


class RemovalStore:
    """Finds the containers that are due for deletion, and deletes their rows."""

    def __init__(self, store: ContainerStore) -> None:
        self.backup_lock = store.database.backup_lock
        self._database = store.database
        self._store = store

    async def update_marks(self, now: int) -> int:
        """Mark the containers that retention will soon delete, unmark the others, and return how many were marked."""
        rule = _create_rule(now)
        needs_unmark = rule.needs_unmark | (containers.c.marked_at.is_not(None) & ~_IS_UNREFERENCED)
        newly_marked = await self._select(_IS_UNDER_RETENTION & rule.needs_mark & _IS_UNREFERENCED)
        marks: dict[str, int | None] = {row.id: now for row in newly_marked}
        marks |= {row.id: None for row in await self._select(needs_unmark)}
        if marks:
            await self._database.write(Change(_SET_MARK, [{"key": id, "marked_at": marks[id]} for id in sorted(marks)]))
        return len(newly_marked)

    async def list_due(self, now: int) -> Sequence[Row[Any]]:
        """Return the `id` and `project` of each container that has passed its expiry or its retention."""
        has_lapsed = containers.c.last_active_at + containers.c.idle_seconds < now
        has_expired = ~containers.c.expired & containers.c.has_user_expiry & has_lapsed & ~_HAS_UNFINISHED_RUN
        is_due = _IS_UNDER_RETENTION & _create_rule(now).is_due & _IS_UNREFERENCED
        is_unneeded = _IS_UNNEEDED & (containers.c.last_active_at < now - PROVISIONAL_SECONDS)
        return await self._select(has_expired | is_due | is_unneeded)

    async def is_unneeded(self, id: str) -> bool:
        """Return whether the container is provisional, and its responses and conversations have been deleted."""
        return bool(await self._select((containers.c.id == id) & _IS_UNNEEDED))

    async def has_unfinished_run(self, id: str) -> bool:
        return bool(await self._select((containers.c.id == id) & _HAS_UNFINISHED_RUN))

    async def remove(self, record: ContainerRecord, retains_row: bool) -> None:
        """Delete a container's rows and write its tombstone. With `retains_row`, it remains readable as expired."""
        id = record.id
        await self._database.erase(
            self._store.build_expiry_update(id)
            if retains_row
            else Change(delete(containers).where(containers.c.id == id)),
            *(Change(delete(table).where(table.c.container_id == id)) for table in _DEPENDENT_TABLES),
            *build_container_release(id),
            Change(insert(container_removals).values(container_id=id)),
        )

    async def mark_completed(self, id: str) -> None:
        """Record that the container's files have been removed too."""
        tombstone = update(container_removals).where(container_removals.c.container_id == id)
        await self._database.write(Change(tombstone.values(completed_at=int(time.time()))))

    async def list_pending_ids(self) -> list[str]:
        """Return the ids of the deleted containers whose files may still exist."""
        query = select(container_removals.c.container_id).where(container_removals.c.completed_at.is_(None))
        return [row.container_id for row in await self._database.fetch_all(query)]

    async def list_live_ids(self) -> set[str]:
        return {row.id for row in await self._select(~containers.c.expired)}

    async def was_removed(self, id: str) -> bool:
        tombstone = select(container_removals).where(container_removals.c.container_id == id)
        return bool(
            await self._database.fetch_one(tombstone)
            or await self._select((containers.c.id == id) & containers.c.expired)
        )

    async def prune_tombstones(self) -> None:
        is_outdated = container_removals.c.completed_at < int(time.time()) - TOMBSTONE_SECONDS
        if await self._database.fetch_one(select(container_removals).where(is_outdated).limit(1)):
            await self._database.write(Change(delete(container_removals).where(is_outdated)))

    async def _select(self, condition: ColumnElement[bool]) -> Sequence[Row[Any]]:
        return await self._database.fetch_all(select(containers.c.id, containers.c.project).where(condition))


def _create_rule(now: int) -> MarkRule:
    return MarkRule(containers.c.marked_at, containers.c.last_active_at, containers.c.idle_seconds, now)

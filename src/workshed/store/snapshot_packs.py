"""The rows of packs, which are blobs that hold many objects each.

A row is written before its blob and deleted after it, so no crash leaves a blob without a row.
"""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Column, Connection, Row, String, Table, bindparam, delete, insert, select, update

from workshed.store.database import Change, Database
from workshed.store.replicas import ReplicaRegistry
from workshed.store.schema import build_project_column, metadata
from workshed.store.snapshot_objects import SELECT_OBJECTS, MissingObjectError, StoredObject, snapshot_objects

# No object names a pack that is `WRITING`. One that is `DIRTY` has bytes that belong to no object.
WRITING, CLEAN, DIRTY = "writing", "clean", "dirty"

snapshot_packs = Table(
    "snapshot_packs",
    metadata,
    # The blob's key.
    Column("key", String, primary_key=True),
    build_project_column(),
    Column("state", String, nullable=False, index=True),
    # The replica that wrote it.
    Column("writer_id", String, nullable=False),
)

_HAS_KEY = snapshot_packs.c.key == bindparam("pack")
_INSERT = insert(snapshot_packs)
_DELETE = delete(snapshot_packs).where(_HAS_KEY)
_SET_STATE = update(snapshot_packs).where(_HAS_KEY)
_END_WRITING = _SET_STATE.where(snapshot_packs.c.state == WRITING)


class PackStore:
    """Queries on the table `snapshot_packs`."""

    def __init__(self, database: Database, replicas: ReplicaRegistry) -> None:
        self._database = database
        self._replicas = replicas

    async def add(self, project: str, key: str) -> None:
        row = {"key": key, "project": project, "state": WRITING, "writer_id": self._replicas.id}
        await self._database.write(Change(_INSERT, [row]))

    async def list_unclean(self) -> Sequence[Row[Any]]:
        """Return the packs that are dirty, or that this replica or a dead one has not finished writing."""
        state, writer_id = snapshot_packs.c.state, snapshot_packs.c.writer_id
        query = select(snapshot_packs).where(state.in_((DIRTY, WRITING)))
        if self._database.is_shared:
            query = query.where((state == DIRTY) | (writer_id == self._replicas.id) | self._replicas.is_dead(writer_id))
        return await self._database.fetch_all(query)

    async def abandon(self, key: str) -> bool:
        """Make a pack that is being written dirty, so that its writer fails. Return False if it has finished."""
        row = {"pack": key, "state": DIRTY}
        return bool(await self._database.transact_erasing(lambda writer: writer.execute(_END_WRITING, row).rowcount))

    async def list_objects(self, key: str) -> list[StoredObject]:
        query = SELECT_OBJECTS.where(snapshot_objects.c.pack_key == key).order_by(snapshot_objects.c.pack_offset)
        return [StoredObject._make(row) for row in await self._database.fetch_all(query)]

    async def delete(self, keys: Collection[str]) -> None:
        await self._database.erase(Change(_DELETE, [{"pack": key} for key in keys]))


def finish_pack(connection: Connection, key: str, is_dirty: bool) -> None:
    """End the writing of a pack. Raise `MissingObjectError` if another replica has abandoned it."""
    if not connection.execute(_END_WRITING, {"pack": key, "state": DIRTY if is_dirty else CLEAN}).rowcount:
        raise MissingObjectError


def mark_packs_dirty(connection: Connection, keys: Collection[str]) -> None:
    if keys:
        connection.execute(_SET_STATE, [{"pack": key, "state": DIRTY} for key in keys])

"""The index of the files in containers that contain a response's text, by which deleting the response finds them all.

A stored call's output in the container where it ran has no row until it is deleted: `calls` already locates it.
"""

from collections.abc import Collection, Iterable
from typing import Any, Literal

from msgspec import Struct, field, structs
from sqlalchemy import Column, ColumnElement, Connection, Row, String, Table, bindparam, delete, insert, select, update

from workshed.store.calls import calls
from workshed.store.containers import containers
from workshed.store.database import Change, Database
from workshed.store.responses import responses
from workshed.store.schema import build_project_column, metadata
from workshed.store.snapshot_references import (
    RELEASE,
    Reference,
    build_release,
    build_set_reference,
    snapshot_references,
)
from workshed.wire.ids import generate_id

response_files = Table(
    "response_files",
    metadata,
    Column("id", String, primary_key=True),
    build_project_column(),
    Column("container_id", String, nullable=False, index=True),
    Column("response_id", String, nullable=False, index=True),
    Column("name", String, nullable=False),
    Column("state", String, nullable=False, index=True),
)

IS_HISTORY = response_files.c.name.startswith("resp_")

# The name of the references that hold the stored copies of these files.
COPY_REFERENCE_NAME = "response file"

_SELECT_COPIES = select(snapshot_references.c.owner_id, snapshot_references.c.digest).where(
    snapshot_references.c.container_id == bindparam("key"),
    snapshot_references.c.name == COPY_REFERENCE_NAME,
    snapshot_references.c.owner_id != "",
)
_RELEASE_SNAPSHOTS = RELEASE.where(
    snapshot_references.c.owner_id == bindparam("key"), snapshot_references.c.container_id == bindparam("key_container")
)
_FLAG_COPIES = (
    update(response_files)
    .where(response_files.c.response_id == bindparam("key"), response_files.c.name == bindparam("key_name"))
    .where(response_files.c.container_id != bindparam("source_id"))
    .values(state="deleted")
)
_INSERT = insert(response_files)
_DELETE = delete(response_files).where(response_files.c.id == bindparam("key"))

# `unstored` is for `store: false`. `deleted` files have yet to be removed. An `unindexed` row represents all the files
# of a container that is older than this table.
State = Literal["stored", "unstored", "deleted", "unindexed"]


class ResponseFile(Struct):
    """A row of the table `response_files`."""

    project: str
    container_id: str
    # The response with which the file is deleted.
    response_id: str
    # The file's name up to its first dot: a call's id for spooled output, a response's id for a history file.
    name: str
    state: State
    id: str = field(default_factory=lambda: generate_id(""))


class ResponseFileStore:
    """Queries on the table `response_files`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @staticmethod
    def build_insert(files: Iterable[ResponseFile]) -> Change:
        return Change(_INSERT, [structs.asdict(file) for file in files])

    def build_delete(self, files: Iterable[ResponseFile]) -> Change:
        return Change(_DELETE, [{"key": file.id} for file in files])

    def build_flag_copies(self, files: Collection[ResponseFile]) -> Change:
        """Return the change that flags deleted `files` in the branches that inherited them during the deletion."""
        rows = [{"key": file.response_id, "key_name": file.name, "source_id": file.container_id} for file in files]
        return Change(_FLAG_COPIES, rows)

    async def list_copies(self, container_id: str) -> dict[str, bytes]:
        """Return the digest of each stored copy of a container's files, by its path below the container's root."""
        return _parse_copies(await self._database.fetch_all(_SELECT_COPIES, {"key": container_id}))

    async def list_removable(self, response_id: str | None = None) -> list[ResponseFile]:
        """Return the deleted files, and the unstored ones that will not soon be deleted with a temporary container."""
        is_temporary = select(containers.c.id).where(
            containers.c.id == response_files.c.container_id, containers.c.is_temporary
        )
        return await self._select(
            response_files.c.state.in_(("deleted", "unstored")),
            (response_files.c.state == "deleted") | ~is_temporary.exists(),
            *([response_files.c.response_id == response_id] if response_id else []),
        )

    async def list_deleted(self, container_ids: Collection[str]) -> list[ResponseFile]:
        if not container_ids:
            return []
        return await self._select(response_files.c.state == "deleted", response_files.c.container_id.in_(container_ids))

    async def list_unindexed(self) -> list[ResponseFile]:
        return await self._select(response_files.c.state == "unindexed")

    async def index_files(self, project: str, container_id: str, names: Collection[str]) -> None:
        """Add rows for the files `names` of a container, unless they have rows."""

        def insert_rows(connection: Connection) -> None:
            indexed_names = select(response_files.c.name).where(response_files.c.container_id == container_id)
            new_names = set(names).difference(connection.scalars(indexed_names))
            for file in _find_files(connection, project, container_id, new_names):
                connection.execute(_INSERT, structs.asdict(file))

        if names:
            await self._database.transact(insert_rows)

    async def inherit_copies(
        self, project: str, branch_id: str, source_id: str, last_response_id: str, limits_history_files: bool
    ) -> None:
        """Give a branch references to its source's stored files, up to those of `last_response_id`, and index them."""

        def insert_rows(connection: Connection) -> None:
            # In the writer's transaction, so that a deletion either sees these rows or is seen here.
            copies = _parse_copies(connection.execute(_SELECT_COPIES, {"key": source_id}))
            files = _find_files(connection, project, source_id, set(map(get_file_name, copies)))
            names = {file.name for file in files} - {file.name for file in files if is_excluded(file)}
            for file in files:
                if file.name in names:
                    connection.execute(_INSERT, structs.asdict(file) | {"container_id": branch_id})
            for path, digest in copies.items():
                if get_file_name(path) in names:
                    for change in build_set_reference(build_copy_reference(project, branch_id, path), digest):
                        connection.execute(change.statement, change.rows)

        def is_excluded(file: ResponseFile) -> bool:
            is_limited = limits_history_files or not file.name.startswith("resp_")
            return file.state == "deleted" or (is_limited and file.response_id > last_response_id)

        if await self.list_copies(source_id):
            await self._database.transact(insert_rows)

    async def _select(self, *conditions: ColumnElement[bool]) -> list[ResponseFile]:
        rows = await self._database.fetch_all(select(response_files).where(*conditions))
        return [ResponseFile(**row._mapping) for row in rows]


def get_file_name(path: str) -> str:
    """Return the `name` by which the file at `path` is indexed."""
    return path.rpartition("/")[2].partition(".")[0]


def build_copy_reference(project: str, container_id: str, path: str) -> Reference:
    return Reference(project, container_id, f"{container_id}/{path}", COPY_REFERENCE_NAME)


def build_copy_release(container_id: str, paths: Iterable[str]) -> Change:
    return build_release([f"{container_id}/{path}" for path in paths])


def build_snapshot_release(container_id: str, response_ids: Collection[str]) -> Change:
    """Return the change that releases the snapshots that these responses took in one container."""
    return Change(_RELEASE_SNAPSHOTS, [{"key": id, "key_container": container_id} for id in response_ids])


def _parse_copies(rows: Iterable[Row[Any]]) -> dict[str, bytes]:
    return {row.owner_id.partition("/")[2]: row.digest for row in rows}


def _find_files(connection: Connection, project: str, container_id: str, names: set[str]) -> list[ResponseFile]:
    """Return new rows for a container's files `names`: like their present rows, or else from their responses."""
    rows = connection.execute(select(response_files).where(response_files.c.container_id == container_id))
    owners = {(row.response_id, row.name, row.state) for row in rows if row.name in names}
    for name in names - {name for _, name, _ in owners}:
        if owner := _find_owner(connection, project, container_id, name):
            owners.add((owner[0], name, owner[1]))
    return [ResponseFile(project, container_id, *owner) for owner in owners]


def _find_owner(connection: Connection, project: str, container_id: str, name: str) -> tuple[str, State] | None:
    """Return the response and the state of a file that has no row, or None if it belongs to no known response."""
    stored = select(responses.c.id).where(responses.c.project == project)
    if name.startswith("resp_"):
        if connection.scalar(select(responses.c.id).where(responses.c.id == name)):
            response_id, stored = name, stored.where(responses.c.compacted)
        else:
            # `/responses/compact` stores no response. Its history file belongs to the turn that it followed.
            earlier_turns = stored.where(responses.c.container_id == container_id, responses.c.id < name)
            response_id = connection.scalar(earlier_turns.order_by(responses.c.id.desc()).limit(1)) or name
    elif call := connection.execute(select(calls).where(calls.c.call_id == name, calls.c.project == project)).first():
        response_id = call.response_id
    else:
        return None
    return response_id, "stored" if connection.scalar(stored.where(responses.c.id == response_id)) else "unstored"

"""The named references that keep snapshots and cited files from garbage collection.

A released reference keeps its row, with the owner `RELEASED`. Those rows are the garbage collector's queue.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from sqlalchemy import (
    Boolean,
    Column,
    Connection,
    LargeBinary,
    Select,
    String,
    Table,
    bindparam,
    delete,
    func,
    insert,
    select,
    update,
)

from workshed.store.database import Change, Database
from workshed.store.schema import build_project_column, metadata
from workshed.store.snapshot_objects import Digest, select_container_ids, snapshot_objects, snapshot_usage
from workshed.wire.ids import generate_id

# Reference names: a container's latest snapshot, a response's first and last, and the content of a cited file.
HEAD, START, END, CONTENT = "head", "start", "end", "content"
# With a call's id appended: the last snapshot again, of a response that ran to its end and whose last call that was.
LAST_CALL = "after "
# With the ids of two responses appended: the files that the second found, if they are not those that the first left.
BETWEEN = "between "
RELEASED = ""

snapshot_references = Table(
    "snapshot_references",
    metadata,
    Column("owner_id", String, primary_key=True),
    Column("name", String, primary_key=True),
    # It sorts by age.
    Column("id", String, nullable=False),
    build_project_column(),
    Column("container_id", String, nullable=False, index=True),
    Column("digest", LargeBinary, nullable=False, index=True),
    Column("is_evictable", Boolean, nullable=False),
)

IS_RELEASED = snapshot_references.c.owner_id == RELEASED

_columns = snapshot_references.c
RELEASE = update(snapshot_references).values(owner_id=RELEASED, name=_columns.id, is_evictable=False)
_RELEASE_OWNER = RELEASE.where(_columns.owner_id == bindparam("key"))
_RELEASE_NAME = _RELEASE_OWNER.where(_columns.name == bindparam("key_name"))
_RELEASE_CONTAINER = RELEASE.where(_columns.container_id == bindparam("key"))
_NEW = {column.name: bindparam(f"new_{column.name}", type_=column.type) for column in _columns}
# On PostgreSQL, the row lock makes a concurrent collection wait until it can see the reference.
_TARGET = (
    select(snapshot_objects.c.digest)
    .where(snapshot_objects.c.project == _NEW["project"], snapshot_objects.c.digest == _NEW["digest"])
    .with_for_update(read=True, key_share=True)
)
_INSERT_IF_STORED = insert(snapshot_references).from_select(
    list(_NEW), select(*_NEW.values()).where((func.length(_NEW["digest"]) == 0) | _TARGET.exists())
)
_IS_CONTAINER_USAGE = snapshot_usage.c.container_id == bindparam("key")
_CLEAR_USAGE = update(snapshot_usage).where(_IS_CONTAINER_USAGE).values(workspace_bytes=0)
DELETE_ZERO_USAGE = delete(snapshot_usage).where(
    _IS_CONTAINER_USAGE, snapshot_usage.c.stored_bytes == 0, snapshot_usage.c.workspace_bytes == 0
)
_SELECT_DIGEST = select(_columns.digest).where(
    _columns.owner_id == bindparam("key"),
    _columns.name == bindparam("key_name"),
    _columns.project == bindparam("project"),
)


class Reference(NamedTuple):
    """A hold on one snapshot or one file's content. It ends with its owner or its container."""

    project: str
    container_id: str
    # With `name`, the key. It is the id of a container, a response or a container file.
    owner_id: str
    name: str
    # It may be released to free space.
    is_evictable: bool = False


class ReferenceStore:
    """Queries on the table `snapshot_references`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def find_digest(self, project: str, owner_id: str, name: str) -> Digest | None:
        row = await self._database.fetch_one(_SELECT_DIGEST, {"key": owner_id, "key_name": name, "project": project})
        return row.digest if row and owner_id != RELEASED else None

    async def list_digests(self, project: str, owner_id: str) -> dict[str, Digest]:
        query = select(_columns.name, _columns.digest).where(_columns.owner_id == owner_id, _columns.project == project)
        return {row.name: row.digest for row in await self._database.fetch_all(query.where(~IS_RELEASED))}

    async def list_by_prefix(self, container_id: str, prefix: str) -> dict[str, Digest]:
        """Return the digests of a container's references whose names start with `prefix`, by the rest of the name."""
        has_prefix = _columns.name.startswith(prefix, autoescape=True)
        query = select(_columns.name, _columns.digest).where(_columns.container_id == container_id, has_prefix)
        return {row.name.removeprefix(prefix): row.digest for row in await self._database.fetch_all(query)}

    async def list_projects_with_garbage(self) -> set[str]:
        query = select(_columns.project).where(IS_RELEASED).distinct()
        return {row.project for row in await self._database.fetch_all(query)}

    async def release_oldest(self, project: str, container_id: str | None, max_count: int) -> int:
        """Release the oldest evictable references of a container or of the project, and return their number.

        Those that name their container's head are skipped, since that would free nothing.
        """
        heads = snapshot_references.alias()
        is_head = select(heads.c.id).where(
            heads.c.owner_id == _columns.container_id, heads.c.name == HEAD, heads.c.digest == _columns.digest
        )
        in_scope = _columns.container_id.in_([container_id] if container_id else select_container_ids(project))
        query = select(_columns.owner_id, _columns.name).where(in_scope, _columns.is_evictable, ~is_head.exists())
        if rows := await self._database.fetch_all(query.order_by(_columns.id).limit(max_count)):
            keys = [{"key": row.owner_id, "key_name": row.name} for row in rows]
            await self._database.write(Change(_RELEASE_NAME, keys))
        return len(rows)


def build_head_reference(project: str, container_id: str, name: str = HEAD) -> Reference:
    return Reference(project, container_id, container_id, name)


def build_set_reference(reference: Reference, digest: Digest) -> list[Change]:
    """Return the changes that point `reference` at `digest`. If that has been collected, the reference is unset."""
    return build_set_references([(reference, digest)])


def build_set_references(targets: Collection[tuple[Reference, Digest]]) -> list[Change]:
    keys = [{"key": reference.owner_id, "key_name": reference.name} for reference, _ in targets]
    return [Change(_RELEASE_NAME, keys), build_add_references(targets)]


def build_add_references(targets: Collection[tuple[Reference, Digest]]) -> Change:
    """Like `build_set_references`, for references that do not exist yet."""
    rows = [reference._asdict() | {"id": generate_id(""), "digest": digest} for reference, digest in targets]
    return Change(_INSERT_IF_STORED, [{f"new_{name}": value for name, value in row.items()} for row in rows])


def build_release(owner_ids: Iterable[str]) -> Change:
    """Return the change that releases all references of these owners."""
    return Change(_RELEASE_OWNER, [{"key": owner_id} for owner_id in owner_ids])


def release_references(connection: Connection, owner_ids: Collection[str] | Select[str]) -> None:
    """Release all references of these owners, within a transaction."""
    connection.execute(RELEASE.where(_columns.owner_id.in_(owner_ids)))


def build_container_release(container_id: str) -> list[Change]:
    """Return the changes that release all references of a deleted container, and stop counting its files."""
    rows = [{"key": container_id}]
    return [Change(statement, rows) for statement in (_RELEASE_CONTAINER, _CLEAR_USAGE, DELETE_ZERO_USAGE)]

"""The content-addressed objects that snapshots consist of, and the bytes that they take for each container."""

from collections.abc import Collection, Iterator
from itertools import batched
from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    Column,
    Index,
    Integer,
    LargeBinary,
    ScalarSelect,
    Select,
    String,
    Table,
    bindparam,
    case,
    func,
    select,
    text,
)

from workshed.store.database import Database
from workshed.store.schema import build_project_column, metadata
from workshed.wire.errors import ApiError

type Digest = bytes

# The digest of an empty file, directory or snapshot. It has no row.
EMPTY: Digest = b""
DIGESTS_PER_STATEMENT = 500

snapshot_objects = Table(
    "snapshot_objects",
    metadata,
    Column("project", String, primary_key=True),
    Column("digest", LargeBinary, primary_key=True),
    # The number of objects that name this one as a child.
    Column("parent_count", BigInteger, nullable=False),
    # The container that stored it first, and is charged for it.
    Column("container_id", String, nullable=False),
    Column("size_bytes", Integer, nullable=False),
    # Less than `size_bytes` if it is compressed.
    Column("stored_bytes", Integer, nullable=False),
    # The stored bytes are either a range of a pack, or `content`.
    Column("pack_key", String),
    Column("pack_offset", BigInteger),
    Column("content", LargeBinary),
    Index(None, "pack_key", sqlite_where=text("pack_key IS NOT NULL"), postgresql_where=text("pack_key IS NOT NULL")),
)

snapshot_usage = Table(
    "snapshot_usage",
    metadata,
    Column("container_id", String, primary_key=True),
    build_project_column(),
    # The total of the objects that the container is charged for.
    Column("stored_bytes", BigInteger, nullable=False),
    # The data in its files at the last capture.
    Column("workspace_bytes", BigInteger, nullable=False),
    Index(None, "project"),
)


class StoredObject(NamedTuple):
    """An object's location or content."""

    digest: Digest
    size_bytes: int
    stored_bytes: int
    pack_key: str | None
    pack_offset: int | None
    content: bytes | None


class ContainerUsage(NamedTuple):
    """A row of the table `snapshot_usage`."""

    stored_bytes: int = 0
    workspace_bytes: int = 0


class MissingObjectError(ApiError):
    """Garbage collection has deleted an object that no reference held."""

    def __init__(self) -> None:
        super().__init__("The snapshot was deleted while it was in use.", status=409)


# Takes the parameters that `batch_digests` yields.
IS_SELECTED = (snapshot_objects.c.project == bindparam("in_project")) & snapshot_objects.c.digest.in_(
    bindparam("digests", expanding=True)
)
SELECT_EXISTING = select(snapshot_objects.c.digest).where(IS_SELECTED)
SELECT_OBJECTS = select(*(snapshot_objects.c[name] for name in StoredObject._fields))
_SELECT_BY_DIGEST = SELECT_OBJECTS.where(IS_SELECTED)
# What a container's earlier snapshots add to its present files, which the store holds too.
_HISTORY_BYTES = case(
    (
        snapshot_usage.c.stored_bytes > snapshot_usage.c.workspace_bytes,
        snapshot_usage.c.stored_bytes - snapshot_usage.c.workspace_bytes,
    ),
    else_=0,
)


class ObjectStore:
    """Reads the tables `snapshot_objects` and `snapshot_usage`. `snapshot_graph` writes them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def select_existing(self, project: str, digests: Collection[Digest]) -> set[Digest]:
        return {
            row.digest
            for parameters in batch_digests(project, digests)
            for row in await self._database.fetch_all(SELECT_EXISTING, parameters)
        }

    async def get_objects(self, project: str, digests: set[Digest]) -> dict[Digest, StoredObject]:
        """Return the objects by digest, or raise `MissingObjectError`."""
        objects = {
            row[0]: StoredObject._make(row)
            for parameters in batch_digests(project, digests)
            for row in await self._database.fetch_all(_SELECT_BY_DIGEST, parameters)
        }
        if len(objects) < len(digests):
            raise MissingObjectError
        return objects

    async def get_usage(self, container_id: str) -> ContainerUsage:
        query = select(snapshot_usage.c.stored_bytes, snapshot_usage.c.workspace_bytes)
        row = await self._database.fetch_one(query.where(snapshot_usage.c.container_id == container_id))
        return ContainerUsage(*row or ())

    async def count_history_bytes(self, project: str) -> int:
        """Return how much of `select_snapshot_bytes` is beyond the containers' present files."""
        query = select(func.sum(_HISTORY_BYTES)).where(snapshot_usage.c.project == project)
        return int((await self._database.fetch_all(query))[0][0] or 0)


def select_snapshot_bytes(project: str) -> ScalarSelect[int]:
    """Select the size of the project's container files and earlier snapshots. It is NULL if there are none."""
    total_bytes = func.sum(snapshot_usage.c.workspace_bytes + _HISTORY_BYTES)
    return select(total_bytes).where(snapshot_usage.c.project == project).scalar_subquery()


def select_container_ids(project: str) -> Select[str]:
    """Select the project's containers that have stored anything."""
    return select(snapshot_usage.c.container_id).where(snapshot_usage.c.project == project)


def batch_digests(project: str, digests: Collection[Digest]) -> Iterator[dict[str, object]]:
    """Yield parameters for `IS_SELECTED` that together cover `digests`."""
    for batch in batched(digests, DIGESTS_PER_STATEMENT, strict=False):
        yield {"in_project": project, "digests": batch}

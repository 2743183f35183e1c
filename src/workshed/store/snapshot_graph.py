"""The transactions that change a project's graph of snapshot objects, which is reference-counted.

Each transaction maintains two invariants: the children of an object exist, and an object has a parent, a reference or
a row in the garbage collector's queue. So a crash loses nothing and leaks nothing.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from workshed.store.database import Change, Database, FencedError
from workshed.store.snapshot_objects import (
    DIGESTS_PER_STATEMENT,
    EMPTY,
    IS_SELECTED,
    SELECT_EXISTING,
    Digest,
    MissingObjectError,
    StoredObject,
    batch_digests,
    snapshot_objects,
    snapshot_usage,
)
from workshed.store.snapshot_packs import finish_pack, mark_packs_dirty
from workshed.store.snapshot_references import DELETE_ZERO_USAGE, IS_RELEASED, RELEASED, snapshot_references
from workshed.wire.errors import ApiError
from workshed.wire.ids import generate_id

# These bound how long one transaction of the garbage collector occupies the writer.
MAX_COLLECTED_ROWS, MAX_COLLECTED_LEVELS = 3000, 50
LOCK_RETRY_SECONDS = 0.005

type ChildLister = Callable[[Digest, bytes | None], Collection[Digest]]

_objects, _usage, _references = snapshot_objects.c, snapshot_usage.c, snapshot_references.c
_INSERT_OBJECT = insert(snapshot_objects)
_DELETE_OBJECTS = delete(snapshot_objects).where(IS_SELECTED)
_ADD_PARENTS = update(snapshot_objects).where(IS_SELECTED).values(parent_count=_objects.parent_count + bindparam("n"))
_SELECT_PARENTLESS = select(snapshot_objects).where(IS_SELECTED, _objects.parent_count == 0).with_for_update()
_MOVE_OBJECT = update(snapshot_objects).where(
    _objects.project == bindparam("in_project"),
    _objects.digest == bindparam("key"),
    _objects.pack_key == bindparam("old_pack"),
)
_INSERT_REFERENCE = insert(snapshot_references)
_SELECT_REFERENCED = select(_references.digest).where(
    _references.project == bindparam("in_project"),
    _references.digest.in_(bindparam("digests", expanding=True)),
    ~IS_RELEASED,
)
_ADD_USAGE = (
    update(snapshot_usage)
    .where(_usage.container_id == bindparam("key"))
    .values(stored_bytes=_usage.stored_bytes + bindparam("added_bytes"))
    .returning(_usage.stored_bytes)
)


@dataclass
class ObjectBatch:
    """The objects that one transaction adds for a container, and the rest of that transaction."""

    container_id: str
    objects: list[StoredObject] = field(default_factory=list)
    children: dict[Digest, Collection[Digest]] = field(default_factory=dict)
    # Objects that are left out because they are expected to exist.
    required_digests: set[Digest] = field(default_factory=set)
    pack_key: str | None = None
    guard: Change | None = None
    # They are applied last, so that they can reference the new objects.
    changes: list[Change] = field(default_factory=list)
    workspace_bytes: int | None = None


class ObjectGraph:
    """Adds, deletes and moves objects. Replicas change one project's graph one at a time."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add_objects(self, project: str, batch: ObjectBatch) -> int:
        """Commit `batch` and return the container's stored bytes. Raise `MissingObjectError` if it is incomplete."""
        return await self._transact(project, partial(_add_objects, project, batch), self._database.transact)

    async def delete_garbage(self, project: str, list_children: ChildLister) -> tuple[int, bool]:
        """Process a part of the queue. Return the number of deleted objects, and whether the queue may have more."""
        work = partial(_delete_garbage, project, list_children)
        try:
            return await self._transact(project, work, self._database.transact)
        except ApiError as error:
            if error.code != "disk_full":
                raise
        return await self._transact(project, work, self._database.transact_erasing)

    async def move_objects(self, project: str, old_key: str, new_key: str, objects: Sequence[StoredObject]) -> None:
        """Record the new offsets of `objects`, which were copied from one pack to another."""

        def move_rows(connection: Connection) -> None:
            shared_values = {"in_project": project, "old_pack": old_key, "pack_key": new_key}
            rows = [shared_values | {"key": item.digest, "pack_offset": item.pack_offset} for item in objects]
            finish_pack(connection, new_key, is_dirty=connection.execute(_MOVE_OBJECT, rows).rowcount < len(rows))

        await self._transact(project, move_rows, self._database.transact)

    async def _transact[T](
        self,
        project: str,
        work: Callable[[Connection], T],
        transact: Callable[[Callable[[Connection], list[T]]], Awaitable[list[T]]],
    ) -> T:
        """Run `work` under the project's lock. The writer serves all projects, so it must not wait for that lock."""

        def run_if_unlocked(connection: Connection) -> list[T]:
            if self._database.is_shared:
                lock = func.pg_try_advisory_xact_lock(func.hashtext(f"snapshots of {project}"))
                if not connection.scalar(select(lock)):
                    return []
            return [work(connection)]

        while not (results := await transact(run_if_unlocked)):
            await asyncio.sleep(LOCK_RETRY_SECONDS)
        return results[0]


def _add_objects(project: str, batch: ObjectBatch, connection: Connection) -> int:
    if batch.guard and not connection.execute(batch.guard.statement, batch.guard.rows).rowcount:
        raise FencedError
    existing_digests = {
        digest
        for parameters in batch_digests(project, batch.required_digests.union(item.digest for item in batch.objects))
        for digest in connection.scalars(SELECT_EXISTING, parameters)
    }
    if not batch.required_digests <= existing_digests:
        raise MissingObjectError
    new_objects = [item for item in batch.objects if item.digest not in existing_digests]
    parent_counts = Counter(child for item in new_objects for child in batch.children.get(item.digest, ()))
    _enqueue(connection, project, [item.digest for item in new_objects if item.digest not in parent_counts])
    if new_objects:
        owner = {"project": project, "container_id": batch.container_id}
        rows = [item._asdict() | owner | {"parent_count": parent_counts.pop(item.digest, 0)} for item in new_objects]
        connection.execute(_INSERT_OBJECT, rows)
    if _add_parent_counts(connection, project, parent_counts, 1) < len(parent_counts):
        raise MissingObjectError
    if batch.pack_key:
        has_duplicate = any(item.pack_key and item.digest in existing_digests for item in batch.objects)
        finish_pack(connection, batch.pack_key, is_dirty=has_duplicate)
    for change in batch.changes:
        if change.rows:
            connection.execute(change.statement, change.rows)
    return _add_usage(connection, project, batch, sum(item.stored_bytes for item in new_objects))


def _add_usage(connection: Connection, project: str, batch: ObjectBatch, added_bytes: int) -> int:
    values = {} if batch.workspace_bytes is None else {"workspace_bytes": batch.workspace_bytes}
    stored_bytes = connection.scalar(_ADD_USAGE, {"key": batch.container_id, "added_bytes": added_bytes} | values)
    if stored_bytes is None:
        row = {"container_id": batch.container_id, "project": project, "stored_bytes": added_bytes}
        connection.execute(insert(snapshot_usage), row | {"workspace_bytes": 0} | values)
    return added_bytes if stored_bytes is None else int(stored_bytes)


def _delete_garbage(project: str, list_children: ChildLister, connection: Connection) -> tuple[int, bool]:
    queued_names = select(_references.name).where(IS_RELEASED, _references.project == project)
    dequeue = delete(snapshot_references).where(
        IS_RELEASED, _references.name.in_(queued_names.limit(DIGESTS_PER_STATEMENT))
    )
    queued_digests = connection.scalars(dequeue.returning(_references.digest)).all()
    candidates = set(queued_digests) - {EMPTY}
    deleted_rows: list[Row[Any]] = []
    remaining_rows = MAX_COLLECTED_ROWS
    for _ in range(MAX_COLLECTED_LEVELS):
        if not candidates or remaining_rows <= 0:
            break
        digests = set(islice(candidates, DIGESTS_PER_STATEMENT))
        candidates -= digests
        garbage, parent_counts = [], Counter[Digest]()
        for row in _select_unreachable(connection, project, digests):
            if remaining_rows > 0:
                garbage.append(row)
                parent_counts.update(children := list_children(row.digest, row.content))
                remaining_rows -= 1 + len(children)
            else:
                candidates.add(row.digest)
        for parameters in batch_digests(project, [row.digest for row in garbage]):
            connection.execute(_DELETE_OBJECTS, parameters)
        _add_parent_counts(connection, project, parent_counts, -1)
        candidates.update(parent_counts)
        deleted_rows += garbage
    _enqueue(connection, project, candidates)
    mark_packs_dirty(connection, {row.pack_key for row in deleted_rows if row.pack_key})
    _subtract_usage(connection, deleted_rows)
    return len(deleted_rows), bool(candidates) or len(queued_digests) == DIGESTS_PER_STATEMENT


def _select_unreachable(connection: Connection, project: str, digests: Collection[Digest]) -> list[Row[Any]]:
    """Return the objects among `digests` that have neither a parent nor a reference."""
    rows = connection.execute(_SELECT_PARENTLESS, {"in_project": project, "digests": list(digests)}).all()
    # A separate statement, which on PostgreSQL sees the references that the one above has waited for.
    parameters = {"in_project": project, "digests": [row.digest for row in rows]}
    referenced_digests = set(connection.scalars(_SELECT_REFERENCED, parameters)) if rows else set()
    return [row for row in rows if row.digest not in referenced_digests]


def _subtract_usage(connection: Connection, deleted_rows: Sequence[Row[Any]]) -> None:
    freed_bytes = Counter[str]()
    for row in deleted_rows:
        freed_bytes[row.container_id] += row.stored_bytes
    for container_id, size_bytes in freed_bytes.items():
        if connection.scalar(_ADD_USAGE, {"key": container_id, "added_bytes": -size_bytes}) == 0:
            connection.execute(DELETE_ZERO_USAGE, {"key": container_id})


def _add_parent_counts(connection: Connection, project: str, counts: Counter[Digest], sign: int) -> int:
    """Add `counts`, times `sign`, to the objects' `parent_count`. Return the number of objects that exist."""
    digests_by_count = defaultdict(list)
    for digest, count in counts.items():
        digests_by_count[count].append(digest)
    return sum(
        connection.execute(_ADD_PARENTS, parameters | {"n": sign * count}).rowcount
        for count, digests in digests_by_count.items()
        for parameters in batch_digests(project, digests)
    )


def _enqueue(connection: Connection, project: str, digests: Collection[Digest]) -> None:
    """Make the garbage collector examine these objects."""
    values = {"owner_id": RELEASED, "project": project, "container_id": "", "is_evictable": False}
    if rows := [values | {"id": (id := generate_id("")), "name": id, "digest": digest} for digest in digests]:
        connection.execute(_INSERT_REFERENCE, rows)

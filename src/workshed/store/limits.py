"""The counters behind a project's limits, shared by the replicas. They are unused on SQLite."""

import itertools
from collections.abc import Collection

from sqlalchemy import Column, Float, Integer, String, Table, bindparam, delete, insert, select, text
from sqlalchemy.exc import IntegrityError

from workshed.store.database import Change, Database
from workshed.store.replicas import ReplicaRegistry
from workshed.store.schema import metadata

# One row for each run of a project that has `concurrent_runs`. The primary key arbitrates between replicas.
run_leases = Table(
    "run_leases",
    metadata,
    Column("project", String, primary_key=True),
    Column("slot", Integer, primary_key=True),
    Column("id", String, nullable=False),
    # The replica that executes the run.
    Column("owner", String, nullable=False),
)

request_rates = Table(
    "request_rates",
    metadata,
    Column("project", String, primary_key=True),
    # When the project's token bucket is full again, by the database's clock.
    Column("full_at", Float, nullable=False),
)

_INSERT_LEASE = insert(run_leases)
_DELETE_LEASE = delete(run_leases).where(run_leases.c.id == bindparam("key"))
# An empty bucket is left unchanged. The result is then the seconds until it has a token, and otherwise 0.
_TAKE_TOKEN = text("""
    WITH clock AS (SELECT CAST(extract(epoch FROM now()) AS float) AS now),
    taken AS (
        INSERT INTO request_rates AS rate SELECT :project, now + :interval FROM clock
        ON CONFLICT (project) DO UPDATE SET full_at = greatest(rate.full_at + :interval, excluded.full_at)
        WHERE rate.full_at + :interval <= (SELECT now FROM clock) + 60.001
        RETURNING 1
    )
    SELECT CASE WHEN EXISTS (SELECT FROM taken) THEN 0 ELSE greatest(
        (SELECT full_at FROM request_rates WHERE project = :project) + :interval - now - 60, 0.001
    ) END FROM clock
""")


class RunLeaseStore:
    """Counts each project's concurrent runs across replicas."""

    def __init__(self, database: Database, replicas: ReplicaRegistry) -> None:
        self._database = database
        self._replicas = replicas

    async def acquire_lease(self, project: str, lease_id: str, max_leases: int | None) -> bool:
        """Record a lease, unless live replicas already hold `max_leases` for `project`."""
        in_project, is_expired = run_leases.c.project == project, self._replicas.is_dead(run_leases.c.owner)
        while True:
            rows = await self._database.fetch_all(select(run_leases.c.slot).where(in_project, ~is_expired))
            used_slots = {row.slot for row in rows}
            if max_leases is not None and len(used_slots) >= max_leases:
                return False
            slot = next(slot for slot in itertools.count() if slot not in used_slots)
            lease = {"project": project, "slot": slot, "id": lease_id, "owner": self._replicas.id}
            try:
                await self._database.write(
                    Change(delete(run_leases).where(in_project, is_expired)), Change(_INSERT_LEASE, [lease])
                )
            except IntegrityError:
                continue
            return True

    async def release_leases(self, lease_ids: Collection[str]) -> None:
        await self._database.write(Change(_DELETE_LEASE, [{"key": lease_id} for lease_id in lease_ids]))

    async def list_local_leases(self) -> set[str]:
        """Return the ids of the leases that are recorded for this replica."""
        query = select(run_leases.c.id).where(run_leases.c.owner == self._replicas.id)
        return {row.id for row in await self._database.fetch_all(query)}


async def take_request_token(database: Database, project: str, interval_seconds: float) -> float:
    """Take a token from the project's bucket and return 0, or return the seconds until there is one.

    It bypasses the writer, whose batches would hold the row's lock while other replicas wait for it.
    """
    [row] = await database.fetch_all(_TAKE_TOKEN, {"project": project, "interval": interval_seconds})
    return float(row[0])

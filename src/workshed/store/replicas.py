"""The servers that share a database. Each owns its runs and containers for as long as it sends heartbeats."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from typing import Any

from sqlalchemy import Column, ColumnElement, Float, String, Table, delete, extract, func, insert, select, true, update

from workshed.store.database import Change, Database
from workshed.store.engines import abort_connections
from workshed.store.schema import metadata
from workshed.wire.errors import ApiError

HEARTBEAT_SECONDS = 2
DEAD_AFTER_SECONDS = 12
STALLED_AFTER_SECONDS = 5
# A replica whose last stored heartbeat is older than this has lost the database.
OUTAGE_AFTER_SECONDS = 8
# While a heartbeat is pending, all connections are reset if a small read takes this long, or the heartbeat does.
PROBE_TIMEOUT_SECONDS, WRITE_TIMEOUT_SECONDS = 10, 120
# How often to poll for what another replica writes.
POLL_SECONDS = 0.1

replicas = Table(
    "replicas",
    metadata,
    Column("id", String, primary_key=True),
    Column("url", String, nullable=False),
    # By the database's clock, so that the replicas' clocks need not agree.
    Column("seen_at", Float, nullable=False),
)

_NOW = extract("epoch", func.now())
_IS_ALIVE = replicas.c.seen_at > _NOW - DEAD_AFTER_SECONDS
SELECT_LIVE_URL = select(replicas.c.url).where(_IS_ALIVE).limit(1)

logger = logging.getLogger(__name__)


class NotOwnerError(ApiError):
    """Another replica owns the requested object, so the request should be forwarded to it."""

    def __init__(self, replica_id: str, url: str) -> None:
        super().__init__(
            "The replica that owns the requested object cannot be reached.", status=503, headers={"retry-after": "5"}
        )
        self.replica_id = replica_id
        self.url = url


class ReplicaRegistry:
    """Sends this replica's heartbeats, and tells which other replicas are alive. On SQLite there are no others."""

    def __init__(self, database: Database, id: str = "", url: str = "") -> None:
        self.id = id
        self._url = url
        self._database = database
        # By the monotonic clock.
        self._last_heartbeat_at: float | None = None
        self._outage_ended_at = -math.inf

    async def send_heartbeat(self) -> None:
        statement = update(replicas).where(replicas.c.id == self.id).values(url=self._url, seen_at=_NOW)
        renewal = self._database.transact(lambda connection: connection.execute(statement).rowcount)
        await self._wait_for_write(renewal)
        if not renewal.result():
            registration = insert(replicas).values(id=self.id, url=self._url, seen_at=_NOW)
            await self._wait_for_write(self._database.write(Change(registration)))
        if self._is_in_outage():
            self._outage_ended_at = time.monotonic()
        self._last_heartbeat_at = time.monotonic()

    async def check_ready(self) -> None:
        """Raise a 503 `ApiError` unless the database is usable."""
        if self._is_in_outage():
            raise ApiError(f"The database has stored no heartbeat for {OUTAGE_AFTER_SECONDS} seconds.", status=503)
        if not self._database.is_shared:
            await self._database.fetch_one(select(replicas.c.id).limit(1))

    async def deregister(self) -> None:
        """Delete this replica's row, so that others take over at once, and the rows of dead replicas."""
        is_removed = (replicas.c.id == self.id) | ~self._build_alive_condition()
        with suppress(ApiError):
            await self._database.write(Change(delete(replicas).where(is_removed)))

    async def get_url(self, id: str) -> str | None:
        """Return the replica's URL, or None if it is dead."""
        row = await self._database.fetch_one(
            select(replicas.c.url).where(replicas.c.id == id, self._build_alive_condition())
        )
        return row.url if row else None

    async def check_owner(self, owner: str | None) -> None:
        """Raise `NotOwnerError` if `owner` is another replica that is alive."""
        if self._database.is_shared and owner and owner != self.id and (url := await self.get_url(owner)):
            raise NotOwnerError(owner, url)

    def is_dead(self, owner: ColumnElement[str]) -> ColumnElement[bool]:
        """Return the SQL condition that `owner` is not the id of a live replica."""
        return ~select(replicas.c.id).where(replicas.c.id == owner, self._build_alive_condition()).exists()

    async def _wait_for_write(self, write: asyncio.Future[Any]) -> None:
        """Wait for `write`, and remove whatever blocks it. Time is counted in iterations, so a pause counts as one."""
        probe: asyncio.Task[None] | None = None
        write_seconds = probe_seconds = 0
        while not (await asyncio.wait([write], timeout=1))[0]:
            write_seconds, probe_seconds = write_seconds + 1, probe_seconds + 1
            if probe is None or probe.done():
                probe, probe_seconds = asyncio.create_task(self._terminate_stalled_writers()), 0
            if probe_seconds >= PROBE_TIMEOUT_SECONDS or write_seconds >= WRITE_TIMEOUT_SECONDS:
                # A proxy, or the kernel of a frozen server, still answers TCP keep-alives.
                logger.error(
                    "The database has not answered for %d seconds, so its connections are reset.", write_seconds
                )
                abort_connections(self._database.engine)
                write_seconds = probe_seconds = 0
        write.result()

    async def _terminate_stalled_writers(self) -> None:
        """Unblock the writer, which may be waiting for a lock that a paused replica holds."""
        with suppress(ApiError):
            await self._database.terminate_stalled_writers(STALLED_AFTER_SECONDS)

    def _build_alive_condition(self) -> ColumnElement[bool]:
        """Return the SQL condition for a live replica. An outage stops all heartbeats, so a grace period follows it."""
        is_recovering = self._is_in_outage() or time.monotonic() - self._outage_ended_at < DEAD_AFTER_SECONDS
        return true() if is_recovering else _IS_ALIVE

    def _is_in_outage(self) -> bool:
        return self._last_heartbeat_at is not None and time.monotonic() - self._last_heartbeat_at > OUTAGE_AFTER_SECONDS

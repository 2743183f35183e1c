"""Maps each request that may be retried to its response. A row outlives its response and its container."""

import time
from typing import NamedTuple

from sqlalchemy import BigInteger, Boolean, Column, String, Table, bindparam, delete, false, insert, select, update

from workshed.store.database import Change, Database
from workshed.store.schema import build_project_column, metadata

LIFETIME_SECONDS = 24 * 3600

idempotency = Table(
    "idempotency",
    metadata,
    # A keyed hash of the project and the `Idempotency-Key`. For a request without one, the response's id.
    Column("digest", String, primary_key=True),
    build_project_column(),
    # A keyed hash of the project and the body.
    Column("fingerprint", String, nullable=False, index=True),
    Column("response_id", String, nullable=False),
    Column("created_at", BigInteger, nullable=False, index=True),
    # The run has started a hosted call, or is in the background.
    Column("has_side_effects", Boolean, nullable=False, server_default=false()),
)

_HAS_DIGEST = idempotency.c.digest == bindparam("key")
_IS_KEYLESS_ATTEMPT = (
    idempotency.c.fingerprint == bindparam("body_hash"),
    idempotency.c.digest == idempotency.c.response_id,
)
_IS_OLDER = idempotency.c.response_id < bindparam("before_id")
_SELECT = select(
    idempotency.c.digest, idempotency.c.fingerprint, idempotency.c.response_id, idempotency.c.has_side_effects
)
_GET = _SELECT.where(_HAS_DIGEST)
_FIND_LATEST = (
    _SELECT.where(*_IS_KEYLESS_ATTEMPT, idempotency.c.created_at >= bindparam("since"))
    .order_by(idempotency.c.response_id.desc())
    .limit(1)
)
_INSERT = insert(idempotency)
_MARK_SIDE_EFFECTS = update(idempotency).where(_HAS_DIGEST).values(has_side_effects=True)
_DELETE = delete(idempotency).where(_HAS_DIGEST, idempotency.c.response_id == bindparam("response"))
_DELETE_OLDER = delete(idempotency).where(*_IS_KEYLESS_ATTEMPT, _IS_OLDER)


class AttemptRecord(NamedTuple):
    """A row of the table `idempotency`."""

    digest: str
    fingerprint: str
    response_id: str
    has_side_effects: bool


class IdempotencyStore:
    """Queries on the table `idempotency`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, digest: str) -> AttemptRecord | None:
        row = await self._database.fetch_one(_GET, {"key": digest})
        return AttemptRecord._make(row) if row else None

    async def find_latest_attempt(self, fingerprint: str, since: int) -> AttemptRecord | None:
        """Return the newest attempt without a key that had this body and was recorded at or after `since`."""
        row = await self._database.fetch_one(_FIND_LATEST, {"body_hash": fingerprint, "since": since})
        return AttemptRecord._make(row) if row else None

    async def delete_older_attempts(self, fingerprint: str, before_id: str) -> None:
        """Delete the attempts without a key that had this body and whose response sorts before `before_id`."""
        if await self.find_latest_attempt(fingerprint, since=0):
            await self._database.write(self.build_older_attempts_delete(fingerprint, before_id))

    def build_older_attempts_delete(self, fingerprint: str, before_id: str) -> Change:
        return Change(_DELETE_OLDER, [{"body_hash": fingerprint, "before_id": before_id}])

    def build_insert(self, project: str, record: AttemptRecord) -> Change:
        return Change(_INSERT, [{"project": project, "created_at": int(time.time()), **record._asdict()}])

    def build_side_effects_update(self, digest: str) -> Change:
        return Change(_MARK_SIDE_EFFECTS, [{"key": digest}])

    def build_delete(self, digest: str, response_id: str) -> Change:
        """Return the change that frees a key, unless another response has taken it since."""
        return Change(_DELETE, [{"key": digest, "response": response_id}])

    async def sweep(self) -> None:
        is_expired = idempotency.c.created_at < int(time.time()) - LIFETIME_SECONDS
        if await self._database.fetch_one(select(idempotency.c.digest).where(is_expired).limit(1)):
            await self._database.write(Change(delete(idempotency).where(is_expired)))

"""The hosted calls that have started, recorded so that none runs twice."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs
from sqlalchemy import BigInteger, Column, LargeBinary, Select, String, Table, insert, select

from workshed.store.database import Change, Database
from workshed.store.schema import build_project_column, metadata

calls = Table(
    "calls",
    metadata,
    Column("call_id", String, primary_key=True),
    build_project_column(),
    Column("container_id", String, index=True),
    Column("response_id", String, nullable=False, index=True),
    Column("started_at", BigInteger, nullable=False),
    Column("notices", LargeBinary),
)

_INSERT_CALL = insert(calls)


class CallRecord(Struct, kw_only=True):
    """A hosted call, written before it starts."""

    call_id: str
    project: str
    container_id: str | None
    response_id: str
    started_at: int
    # The notices that preceded the call, which a client that replays it cannot send back.
    notices: bytes | None


class CallStore:
    """Queries on the table `calls`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def build_insert(self, records: Sequence[CallRecord]) -> Change:
        return Change(_INSERT_CALL, [structs.asdict(record) for record in records])

    async def list_by_ids(self, project: str, call_ids: Sequence[str]) -> list[CallRecord]:
        query = select(calls).where(calls.c.project == project, calls.c.call_id.in_(call_ids))
        return await self._select(query)

    async def list_by_responses(self, *response_ids: str) -> list[CallRecord]:
        return await self._select(select(calls).where(calls.c.response_id.in_(response_ids)))

    async def _select(self, query: Select[Any]) -> list[CallRecord]:
        return [CallRecord(**row._mapping) for row in await self._database.fetch_all(query)]

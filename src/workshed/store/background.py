"""The requests of unfinished background responses, and the events of all background responses."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Column, Integer, LargeBinary, String, Table, Text, bindparam, delete, insert, select, update

from workshed.store.database import Change, Database
from workshed.store.schema import build_project_column, metadata
from workshed.wire.builder import HEARTBEAT_MARKER, Event

BATCHES_PER_READ = 64

# A background response without a row here is never resumed, so a restore empties the table.
unfinished_runs = Table(
    "unfinished",
    metadata,
    Column("response_id", String, primary_key=True),
    build_project_column(),
    # Sealed, since a request may contain secrets.
    Column("request", Text, nullable=False),
    # The version of its conversation that the run started from. NULL while it waits for earlier turns.
    Column("conversation_version", Integer),
)

# A row contains a batch, with one event per line. Sequence numbers that are in no row belong to heartbeats.
events = Table(
    "events",
    metadata,
    Column("response_id", String, primary_key=True),
    Column("first", Integer, primary_key=True),
    build_project_column(),
    Column("lines", LargeBinary, nullable=False),
)

_INSERT_REQUEST = insert(unfinished_runs)
_DELETE_REQUEST = delete(unfinished_runs).where(unfinished_runs.c.response_id == bindparam("key"))
_UPDATE_REQUEST = update(unfinished_runs).where(unfinished_runs.c.response_id == bindparam("key"))
_APPEND = insert(events)
_IN_RESPONSE = events.c.response_id == bindparam("key")
_DELETE_MARKER = delete(events).where(
    _IN_RESPONSE, events.c.first == bindparam("number"), events.c.lines == bindparam("marker")
)
_EARLIER_BATCHES = select(events.c.first).where(_IN_RESPONSE, events.c.first <= bindparam("number"))
_READ = (
    select(events.c.first, events.c.lines)
    .where(
        _IN_RESPONSE,
        events.c.first >= _EARLIER_BATCHES.order_by(events.c.first.desc()).limit(1).correlate(None).scalar_subquery(),
    )
    .order_by(events.c.first)
    .limit(BATCHES_PER_READ)
)


class UnfinishedRun(NamedTuple):
    """What is needed to resume a background response."""

    sealed_request: str
    conversation_version: int | None


class BackgroundStore:
    """Queries on the tables `unfinished` and `events`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def build_insert(self, project: str, response_id: str, run: UnfinishedRun) -> Change:
        row = {"request": run.sealed_request, "conversation_version": run.conversation_version}
        return Change(_INSERT_REQUEST, [row | {"response_id": response_id, "project": project}])

    def build_version_update(self, response_id: str, conversation_version: int) -> Change:
        return Change(_UPDATE_REQUEST, [{"key": response_id, "conversation_version": conversation_version}])

    def build_request_delete(self, response_id: str) -> Change:
        return Change(_DELETE_REQUEST, [{"key": response_id}])

    async def get_unfinished_run(self, response_id: str) -> UnfinishedRun | None:
        row = await self._database.fetch_one(
            select(unfinished_runs).where(unfinished_runs.c.response_id == response_id)
        )
        return UnfinishedRun(row.request, row.conversation_version) if row else None

    def build_append(self, project: str, response_id: str, batch: Sequence[Event]) -> list[Change]:
        """Return the changes that append `batch`. A heartbeat replaces the previous one, so idling takes no space."""
        first_number = batch[0].sequence_number
        lines = b"\n".join(b"%b %b" % (event.type.encode(), event.json) for event in batch)
        row = {"response_id": response_id, "first": first_number, "project": project, "lines": lines}
        if batch[0].type != HEARTBEAT_MARKER:
            return [Change(_APPEND, [row])]
        previous_marker = {"key": response_id, "number": first_number - 1, "marker": f"{HEARTBEAT_MARKER} ".encode()}
        return [Change(_DELETE_MARKER, [previous_marker]), Change(_APPEND, [row])]

    async def list_events(self, response_id: str, first_sequence_number: int) -> list[Event]:
        """Return the next few events from `first_sequence_number` on, or an empty list if there are no more."""
        stored_events: list[Event] = []
        for row in await self._database.fetch_all(_READ, {"key": response_id, "number": first_sequence_number}):
            stored_events += (
                Event(HEARTBEAT_MARKER, number, b"")
                for number in range(first_sequence_number + len(stored_events), row.first)
            )
            for sequence_number, line in enumerate(row.lines.split(b"\n"), row.first):
                if sequence_number >= first_sequence_number:
                    event_type, _, body = line.partition(b" ")
                    stored_events.append(Event(event_type.decode(), sequence_number, body))
        return stored_events

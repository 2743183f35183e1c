"""Responses and their item log.

A response stores its own items and a link to its parent. A deleted response leaves a tombstone: a row with only those
two ids, which belongs to no project.
"""

from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from msgspec import Raw, Struct, json, structs
from sqlalchemy import (
    CTE,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Executable,
    Index,
    Integer,
    LargeBinary,
    Row,
    Select,
    String,
    Table,
    and_,
    bindparam,
    case,
    delete,
    func,
    insert,
    literal,
    select,
    text,
    true,
    update,
)

from workshed.store.background import unfinished_runs
from workshed.store.database import Change, Database
from workshed.store.replicas import ReplicaRegistry
from workshed.store.schema import build_project_column, metadata, paginate_query
from workshed.wire.filters import ResponsesQuery
from workshed.wire.items import ERASED, Compaction, InputText, Item, LoggedItem, Message, PrivateItem
from workshed.wire.resources import Page, PageQuery, Step, build_page
from workshed.wire.response import Response

TOMBSTONE_PROJECT = ""
TITLE_CHARACTERS = 120
SMALL_SEGMENT_BYTES = 2**17
# The rows that one query of a filtered list scans, which bounds how long it occupies a reader.
FILTER_SCAN_ROWS = 1000

responses = Table(
    "responses",
    metadata,
    Column("id", String, primary_key=True),
    build_project_column(),
    Column("parent_id", String),
    Column("created_at", BigInteger, nullable=False),
    Column("running", Boolean, nullable=False),
    # The replica that runs it.
    Column("owner", String, nullable=False),
    # It contains a compaction, so continuing it needs none of its ancestors.
    Column("compacted", Boolean, nullable=False),
    # The container that its tools use.
    Column("container_id", String),
    Column("conversation_id", String),
    # For retention: when it was last used, and when it was marked as due.
    Column("used_at", BigInteger),
    Column("marked_at", BigInteger),
    # How often text was deleted from its history. NULL is 0.
    Column("erasure_count", Integer),
    Column("body", LargeBinary, nullable=False),
    Index(None, "project", "id"),
    Index(
        None, "parent_id", sqlite_where=text("parent_id IS NOT NULL"), postgresql_where=text("parent_id IS NOT NULL")
    ),
    Index(
        None,
        "container_id",
        sqlite_where=text("container_id IS NOT NULL"),
        postgresql_where=text("container_id IS NOT NULL"),
    ),
    Index(None, "conversation_id", sqlite_where=text("compacted = 1"), postgresql_where=text("compacted")),
    Index("ix_responses_running", "id", sqlite_where=text("running = 1"), postgresql_where=text("running")),
)

# Each save appends one segment. The first contains the input.
log = Table(
    "log",
    metadata,
    Column("response_id", String, primary_key=True),
    Column("position", Integer, primary_key=True),
    build_project_column(),
    Column("segment", LargeBinary, nullable=False),
)

_HAS_ID = responses.c.id == bindparam("key")
_IN_PROJECT = responses.c.project == bindparam("project")

_INSERT = insert(responses)
_UPDATE = update(responses).where(_HAS_ID)
_GUARD = _UPDATE.where(responses.c.owner == bindparam("current_owner"), responses.c.running).values(running=True)
_MARK_COMPACTED = _UPDATE.values(compacted=True)
_DELETE = delete(responses).where(_HAS_ID)
_APPEND = insert(log)
_DELETE_LOG = delete(log).where(log.c.response_id == bindparam("key"))
_SELECT_STATE = select(responses.c.running, responses.c.owner, responses.c.container_id).where(_HAS_ID, _IN_PROJECT)


def _join_segments(
    query: Select[Any], content: ColumnElement[Any] = log.c.segment, is_brief: bool = False
) -> Executable:
    """Select each response's row, at position -1, and its segments. They are unsorted: a sort would copy them all."""
    heads = query.subquery()
    is_selected = (log.c.response_id == heads.c.id) & (log.c.position == 0 if is_brief else true())
    head_rows = select(heads.c.id, literal(-1).label("position"), heads.c.parent_id, heads.c.body.label("data"))
    return head_rows.union_all(select(heads.c.id, log.c.position, heads.c.parent_id, content).join(log, is_selected))


def _select_ancestry(ends_at_compaction: bool) -> CTE:
    """Select a response and its ancestors: all of them, or those up to the nearest compaction or tombstone."""
    columns = responses.c.id, responses.c.parent_id, responses.c.compacted, responses.c.running
    chain = select(*columns, literal(0).label("depth")).where(_HAS_ID, _IN_PROJECT).cte(recursive=True)
    parents = select(*columns, chain.c.depth + 1).where(responses.c.id == chain.c.parent_id)
    return chain.union_all(parents.where(~chain.c.compacted, _IN_PROJECT) if ends_at_compaction else parents)


def _select_container_turn() -> Executable:
    """Select the nearest of a response and its ancestors that used a container."""
    columns = responses.c.id, responses.c.parent_id, responses.c.container_id
    chain = select(*columns).where(_HAS_ID, _IN_PROJECT).cte(recursive=True)
    chain = chain.union_all(select(*columns).where(responses.c.id == chain.c.parent_id, chain.c.container_id.is_(None)))
    return select(chain.c.id).where(chain.c.container_id.is_not(None))


_SELECT_CONTAINER_TURN = _select_container_turn()
_SELECT_ONE = _join_segments(select(responses).where(_HAS_ID, _IN_PROJECT))
# The project is compared outside the subquery, so that the small index of running responses is used.
_RUNNING_TURNS = select(responses.c.id).where(responses.c.running, responses.c.conversation_id == bindparam("key"))
_SELECT_RUNNING_TURNS = _join_segments(select(responses).where(responses.c.id.in_(_RUNNING_TURNS), _IN_PROJECT))
_SEGMENT_IF_SMALL = case((func.length(log.c.segment) <= SMALL_SEGMENT_BYTES, log.c.segment))
_SELECT_ERASURE_COUNTS = select(responses.c.id, responses.c.erasure_count).where(
    responses.c.id.in_(bindparam("ids", expanding=True)), _IN_PROJECT
)
_ANCESTRY = _select_ancestry(ends_at_compaction=False)
_SELECT_ANCESTRY = select(_ANCESTRY).order_by(_ANCESTRY.c.depth)
_LINKS = _select_ancestry(ends_at_compaction=True)
_SELECT_CHAIN = (
    select(_LINKS.c.parent_id, _LINKS.c.compacted, _LINKS.c.running, log.c.segment)
    .join(log, log.c.response_id == _LINKS.c.id)
    .order_by(_LINKS.c.depth.desc(), log.c.position)
)


class _DecodedSegment(Struct, array_like=True):
    # Often far larger than the rest, and seldom needed, so it is decoded lazily.
    input: Raw
    output: list[LoggedItem]
    steps: list[tuple[Any, ...]]


_decode_segment = json.Decoder(_DecodedSegment).decode
_decode_items = json.Decoder(list[LoggedItem]).decode
_decode_response = json.Decoder(Response).decode


class Segment(NamedTuple):
    """The encoded items and steps that one save appends."""

    data: bytes
    has_compaction: bool


class Chain(NamedTuple):
    """The items of a response and its ancestors, oldest first."""

    items: list[Item]
    size_bytes: int
    # The response at its end has not finished.
    is_running: bool


@dataclass
class StoredResponse:
    """A response as read from the database. `log` is its output including the private items."""

    project: str
    parent_id: str | None
    response: Response
    encoded_input: Raw
    log: list[Item]
    steps: list[Step]
    segment_count: int
    # The total size of its segments.
    size_bytes: int

    @cached_property
    def input(self) -> list[Item]:
        return [*_decode_items(self.encoded_input)]


class ResponseStore:
    """Queries on responses and their log."""

    def __init__(self, database: Database, replicas: ReplicaRegistry) -> None:
        self._database = database
        self._replicas = replicas

    def encode_segment(self, input: Sequence[Item], output: Sequence[Item], steps: Sequence[Step]) -> Segment:
        return Segment(
            json.encode((input, output, [structs.astuple(step) for step in steps])),
            any(isinstance(item, Compaction) and item.encrypted_content != ERASED for item in (*input, *output)),
        )

    def build_save(
        self, project: str, response: Response, parent_id: str | None, position: int, segment: Segment
    ) -> tuple[Change, ...]:
        """Return the changes that insert or update `response`, and append `segment` at `position`."""
        state = {"running": response.is_running, "body": json.encode(structs.replace(response, output=[]))}
        (data, has_compaction), owner = segment, self._replicas.id if response.is_running else ""
        append = Change(
            _APPEND, [{"response_id": response.id, "position": position, "project": project, "segment": data}]
        )
        if position == 0:
            row = {
                "id": response.id,
                "project": project,
                "parent_id": parent_id,
                "container_id": response.container_id,
                "conversation_id": response.conversation.id if response.conversation else None,
                "created_at": response.created_at,
                "compacted": has_compaction,
                "owner": owner,
            }
            return Change(_INSERT, [state | row]), append
        changes = Change(_UPDATE, [state | {"key": response.id}]), append
        if has_compaction:
            return *changes, Change(_MARK_COMPACTED, [{"key": response.id}])
        return changes

    async def get(self, project: str, id: str) -> StoredResponse | None:
        groups = await self._fetch_groups(_SELECT_ONE, project=project, key=id)
        return _build_stored_response(project, *groups[0]) if groups else None

    async def get_many(self, project: str, ids: Sequence[str]) -> list[StoredResponse]:
        query = _join_segments(select(responses).where(_IN_PROJECT, responses.c.id.in_(ids)))
        return [_build_stored_response(project, *rows) for rows in await self._fetch_groups(query, project=project)]

    async def list_running_turns(self, project: str, conversation_id: str) -> list[StoredResponse]:
        """Return the unfinished responses of a conversation, oldest first."""
        groups = await self._fetch_groups(_SELECT_RUNNING_TURNS, project=project, key=conversation_id)
        return [_build_stored_response(project, *rows) for rows in groups]

    async def list_page(self, project: str, query: ResponsesQuery) -> Page[Response]:
        """Return one page. Large responses are read one at a time, since a page's inputs could exhaust the memory."""
        matches: list[Response] = []
        async for candidates in self._select_candidates(project, query):
            groups = await self._fetch_groups(
                _join_segments(candidates, _SEGMENT_IF_SMALL, query.brief), project=project
            )
            for rows in reversed(groups) if query.order == "desc" else groups:
                is_small = all(row.data for row in rows)
                stored = _build_stored_response(project, *rows) if is_small else await self.get(project, rows[0].id)
                if stored and query.matches(stored.response):
                    matches.append(_build_brief_response(stored) if query.brief else stored.response)
                if len(matches) > query.limit:
                    return build_page(matches, query.limit)
        return build_page(matches, query.limit)

    async def _select_candidates(self, project: str, query: ResponsesQuery) -> AsyncIterator[Select[Any]]:
        """Yield queries for successive groups of responses that may match the filters of `query`.

        The database searches the body as bytes. That needs no index to maintain, and unlike PostgreSQL's JSON
        functions it accepts an escaped NUL.
        """
        if not (fragments := query.list_json_fragments()):
            yield paginate_query(select(responses).where(_IN_PROJECT), responses.c.id, query)
            return
        find_bytes = func.pg_catalog.position if self._database.is_shared else func.instr
        has_fragments = and_(*(find_bytes(responses.c.body, fragment) > 0 for fragment in fragments))
        scan: Select[*tuple[Any, ...]] = select(responses.c.id, has_fragments.label("is_candidate")).where(_IN_PROJECT)
        if query.status in ("queued", "in_progress"):
            scan = scan.where(responses.c.running)
        scan_page = PageQuery(after=query.after, limit=FILTER_SCAN_ROWS, order=query.order)
        while rows := await self._database.fetch_all(
            paginate_query(scan, responses.c.id, scan_page), {"project": project}
        ):
            for ids in batched((row.id for row in rows if row.is_candidate), query.limit + 1, strict=False):
                yield select(responses).where(responses.c.id.in_(ids))
            scan_page.after = rows[-1].id

    def build_ownership_guard(self, id: str) -> Change:
        """Return a change that fails its write unless the response is still running and this replica owns it."""
        return Change(_GUARD, [{"key": id, "current_owner": self._replicas.id}], is_guard=True)

    async def list_orphaned(self, includes_resumable: bool) -> list[tuple[str, str, str]]:
        """Return the id, project and owner of each running response whose owner is this replica or is dead."""
        is_orphaned = (responses.c.owner == self._replicas.id) | self._replicas.is_dead(responses.c.owner)
        query = select(responses.c.id, responses.c.project, responses.c.owner).where(responses.c.running, is_orphaned)
        if not includes_resumable:
            query = query.where(responses.c.id.not_in(select(unfinished_runs.c.response_id)))
        return [(row.id, row.project, row.owner) for row in await self._database.fetch_all(query)]

    async def transfer_ownership(self, id: str, current_owner: str, new_owner: str) -> bool:
        """Make `new_owner` the response's owner. Return False if `current_owner` no longer is."""
        is_owned = responses.c.running & (responses.c.owner == current_owner)
        statement = update(responses).where(responses.c.id == id, is_owned).values(owner=new_owner)
        return await self._database.transact(lambda connection: connection.execute(statement).rowcount > 0)

    async def get_state(self, project: str, id: str) -> Row[Any] | None:
        """Return the response's `running`, `owner` and `container_id` columns."""
        return await self._database.fetch_one(_SELECT_STATE, {"key": id, "project": project})

    async def read_chain(self, project: str, id: str) -> Chain | None:
        """Return the chain from the last compaction to response `id`, or None if one of its responses is missing."""
        rows = await self._database.fetch_all(_SELECT_CHAIN, {"key": id, "project": project})
        if not rows or (rows[0].parent_id and not rows[0].compacted):
            return None
        segments = (_decode_segment(row.segment) for row in rows)
        chain_items: list[Item] = [
            item for segment in segments for item in (*_decode_items(segment.input), *segment.output)
        ]
        return Chain(chain_items, sum(len(row.segment) for row in rows), rows[-1].running)

    async def list_ancestry(self, project: str, id: str) -> Sequence[Row[Any]]:
        """Return the rows of a response and of all its ancestors, newest first, tombstones included."""
        return await self._database.fetch_all(_SELECT_ANCESTRY, {"key": id, "project": project})

    async def find_container_turn(self, project: str, id: str) -> str | None:
        """Return the id of the last response that used a container, in the chain that ends with response `id`."""
        row = await self._database.fetch_one(_SELECT_CONTAINER_TURN, {"key": id, "project": project})
        return row.id if row else None

    async def get_erasure_counts(self, project: str, ids: Collection[str]) -> dict[str, int]:
        """Return how often text was deleted from the history of each response that exists."""
        rows = await self._database.fetch_all(_SELECT_ERASURE_COUNTS, {"ids": list(ids), "project": project})
        return {row.id: row.erasure_count or 0 for row in rows}

    async def get_sizes(self, project: str, ids: Collection[str]) -> dict[str, int]:
        """Return the size in bytes of the items of each response that exists."""
        query = select(log.c.response_id, func.sum(func.length(log.c.segment)).label("size_bytes"))
        query = query.where(log.c.project == project, log.c.response_id.in_(ids)).group_by(log.c.response_id)
        return {row.response_id: row.size_bytes for row in await self._database.fetch_all(query)}

    def build_delete(self, *ids: str) -> tuple[Change, ...]:
        keys = [{"key": id} for id in ids]
        return Change(_DELETE, keys), Change(_DELETE_LOG, keys)

    async def _fetch_groups(self, query: Executable, **parameters: str) -> list[list[Row[Any]]]:
        """Run a query from `_join_segments`, and group its rows by response, oldest first."""
        rows = sorted(await self._database.fetch_all(query, parameters), key=itemgetter(0, 1))
        return [list(group) for _, group in groupby(rows, itemgetter(0))]


async def list_container_response_ids(database: Database, project: str, container_id: str) -> list[str]:
    """Return the ids of the finished responses that used a container."""
    query = select(responses.c.id).where(responses.c.container_id == container_id, _IN_PROJECT, ~responses.c.running)
    return [row.id for row in await database.fetch_all(query, {"project": project})]


def list_descendant_ids(connection: Connection, ids: Collection[str]) -> list[str]:
    children = select(responses.c.id).where(responses.c.parent_id.in_(ids)).cte(recursive=True)
    descendants = children.union_all(select(responses.c.id).where(responses.c.parent_id == children.c.id))
    return list(connection.scalars(select(descendants.c.id)))


def _build_stored_response(project: str, head: Row[Any], *rows: Row[Any]) -> StoredResponse:
    segments = [_decode_segment(row.data) for row in rows]
    output: list[Item] = [item for segment in segments for item in segment.output]
    response = _decode_response(head.data)
    response.output = [item for item in output if not isinstance(item, PrivateItem)]
    steps = [Step(*step) for segment in segments for step in segment.steps]
    size_bytes = sum(len(row.data) for row in rows)
    return StoredResponse(project, head.parent_id, response, segments[0].input, output, steps, len(rows), size_bytes)


def _build_brief_response(stored: StoredResponse) -> Response:
    """Return the response without its output, and with the start of its last user message as its title."""
    requests = (item for item in reversed(stored.input) if isinstance(item, Message) and item.role == "user")
    title = next((part.text for item in requests for part in item.content if isinstance(part, InputText)), "")
    return structs.replace(stored.response, output=[], title=title[:TITLE_CHARACTERS])

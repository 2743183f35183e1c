"""Conversations: versioned lists of items, to which responses append their turns."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import json
from sqlalchemy import (
    BigInteger,
    Column,
    Integer,
    LargeBinary,
    String,
    Table,
    bindparam,
    func,
    insert,
    select,
    tuple_,
    update,
)

from workshed.store.database import Change, Database
from workshed.store.schema import build_project_column, metadata
from workshed.wire.errors import build_not_found_error
from workshed.wire.ids import generate_id
from workshed.wire.items import ERASED, Compaction, Item, LoggedItem, PrivateItem
from workshed.wire.resources import ConversationObject, PageQuery

conversations = Table(
    "conversations",
    metadata,
    Column("id", String, primary_key=True),
    build_project_column(),
    Column("created_at", BigInteger, nullable=False),
    Column("labels", LargeBinary, nullable=False),
    # Incremented by every change to the items.
    Column("version", Integer, nullable=False),
    # The version that resulted from the last deletion of an item.
    Column("erased_version", Integer),
)

conversation_items = Table(
    "conversation_items",
    metadata,
    Column("conversation_id", String, primary_key=True),
    # Items that are added together share one version, so two writers never interleave.
    Column("version", Integer, primary_key=True),
    Column("place", Integer, primary_key=True),
    build_project_column(),
    # None for a private item.
    Column("item_id", String, index=True),
    # Only for a compaction: the last version that it replaces. Other writers may have added later ones.
    Column("covers", Integer),
    Column("item", LargeBinary, nullable=False),
)

_decode_item = json.Decoder(LoggedItem).decode
_ALL_VERSIONS = 2**31 - 1
_ORDER = conversation_items.c.version, conversation_items.c.place

_HAS_ID = conversations.c.id == bindparam("key")
_INSERT = insert(conversations)
_GET = select(conversations).where(_HAS_ID, conversations.c.project == bindparam("project"))
_INCREMENT_VERSION = update(conversations).where(_HAS_ID).values(version=conversations.c.version + 1)
_ITEM_COLUMNS = "place", "item_id", "covers", "item"
_APPEND = insert(conversation_items).from_select(
    ("conversation_id", "version", "project", *_ITEM_COLUMNS),
    select(conversations.c.id, conversations.c.version, conversations.c.project)
    .add_columns(*(bindparam(name, type_=conversation_items.c[name].type) for name in _ITEM_COLUMNS))
    .where(_HAS_ID),
)


class Conversation(NamedTuple):
    """A conversation's public object, and the current version of its items."""

    object: ConversationObject
    version: int


class ConversationStore:
    """Queries on conversations and their items."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def create(self, project: str, labels: dict[str, str], items: Sequence[Item]) -> ConversationObject:
        conversation = ConversationObject(generate_id("conv_"), int(time.time()), labels)
        row = {
            "id": conversation.id,
            "project": project,
            "created_at": conversation.created_at,
            "labels": json.encode(labels),
        }
        await self._database.write(Change(_INSERT, [row | {"version": 0}]), *self.build_append(conversation.id, items))
        return conversation

    async def get(self, project: str, id: str, param: str | None = None) -> Conversation:
        row = await self._database.fetch_one(_GET, {"key": id, "project": project})
        if row is None:
            raise build_not_found_error("Conversation", id, param)
        return Conversation(ConversationObject(row.id, row.created_at, json.decode(row.labels)), row.version)

    async def update_metadata(self, id: str, labels: dict[str, str]) -> None:
        statement = update(conversations).where(conversations.c.id == id).values(labels=json.encode(labels))
        await self._database.write(Change(statement))

    async def append(self, id: str, items: Sequence[Item]) -> None:
        await self._database.write(*self.build_append(id, items))

    def build_append(self, id: str, items: Sequence[Item], read_version: int | None = None) -> tuple[Change, ...]:
        """Return the changes that append `items`. They have no effect if the conversation has been deleted.

        `read_version` is the version that the items' writer read, which is what a compaction among them covers.
        """
        covers = _ALL_VERSIONS if read_version is None else read_version
        rows = [
            {
                "key": id,
                "place": index,
                "item_id": None if isinstance(item, PrivateItem) else item.id,
                "covers": covers if isinstance(item, Compaction) and item.encrypted_content != ERASED else None,
                "item": json.encode(item),
            }
            for index, item in enumerate(items)
        ]
        return Change(_INCREMENT_VERSION, [{"key": id}], is_unbatched=True), Change(_APPEND, rows)

    async def read_history(self, id: str, max_version: int) -> tuple[list[Item], int]:
        """Return the items from the turn of the last compaction to `max_version`, and their size in bytes.

        Items that other writers added while that turn ran are not in its compaction, so they follow the turn.
        """
        version, covers_column = conversation_items.c.version, conversation_items.c.covers
        in_conversation = (conversation_items.c.conversation_id == id) & (version <= max_version)
        compactions = select(version, covers_column).where(in_conversation, covers_column.is_not(None))
        last_compaction = await self._database.fetch_one(compactions.order_by(version.desc()).limit(1))
        turn_version, covers = (last_compaction.version, last_compaction.covers) if last_compaction else (0, 0)
        is_uncovered = (version > covers) & (version < turn_version) & covers_column.is_(None)
        statement = select(conversation_items.c.item).where(in_conversation, is_uncovered | (version >= turn_version))
        rows = await self._database.fetch_all(statement.order_by(version != turn_version, *_ORDER))
        return [_decode_item(row.item) for row in rows], sum(len(row.item) for row in rows)

    async def list_items(self, id: str, query: PageQuery) -> list[Item]:
        """Return one page of public items, and one item more if there is a next page."""
        in_conversation = conversation_items.c.conversation_id == id
        is_ascending = query.order == "asc"
        order = [column.asc() if is_ascending else column.desc() for column in _ORDER]
        statement = select(conversation_items.c.item).where(in_conversation, conversation_items.c.item_id.is_not(None))
        if query.after:
            cursor_query = select(*_ORDER).where(in_conversation, conversation_items.c.item_id == query.after)
            if not (cursor_rows := await self._database.fetch_all(cursor_query.order_by(*order))):
                raise build_not_found_error("Item", query.after, "after")
            position, cursor = tuple_(*_ORDER), tuple(cursor_rows[-1])
            statement = statement.where(position > cursor if is_ascending else position < cursor)
        rows = await self._database.fetch_all(statement.order_by(*order).limit(query.limit + 1))
        return [_decode_item(row.item) for row in rows]

    async def find_items(self, project: str, item_ids: Sequence[str], conversation_id: str | None = None) -> list[Item]:
        query = select(conversation_items.c.item).where(conversation_items.c.item_id.in_(item_ids))
        query = query.where(conversation_items.c.project == project)
        if conversation_id:
            query = query.where(conversation_items.c.conversation_id == conversation_id)
        return [_decode_item(row.item) for row in await self._database.fetch_all(query)]

    async def get_item_sizes(self, project: str, item_ids: Sequence[str]) -> dict[str, int]:
        query = select(conversation_items.c.item_id, func.length(conversation_items.c.item).label("size_bytes"))
        query = query.where(conversation_items.c.project == project, conversation_items.c.item_id.in_(item_ids))
        return {row.item_id: row.size_bytes for row in await self._database.fetch_all(query)}

    async def has_lost_items(self, project: str, id: str, version: int) -> bool:
        """Return True if the conversation, or any item of it, was deleted after `version`."""
        row = await self._database.fetch_one(_GET, {"key": id, "project": project})
        return row is None or (row.erased_version or 0) > version

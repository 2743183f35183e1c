"""The operations of `/v1/conversations`."""

from collections.abc import Sequence

from msgspec import structs

from workshed.context.attachments import AttachmentResolver
from workshed.context.erasure import ErasureService
from workshed.context.history import HistoryLoader, requires_stable_id
from workshed.store.stores import Stores
from workshed.wire import ids, items
from workshed.wire.errors import ApiError, build_not_found_error
from workshed.wire.resources import ConversationObject, Page, PageQuery, build_page


class ConversationService:
    """Reads and edits conversations. Every method raises a 404 unless the conversation belongs to `project`."""

    def __init__(
        self, stores: Stores, history: HistoryLoader, attachments: AttachmentResolver, erasure: ErasureService
    ) -> None:
        self._store = stores.conversations
        self._responses = stores.responses
        self._history = history
        self._attachments = attachments
        self._erasure = erasure

    async def create_conversation(
        self, project: str, metadata: dict[str, str], input_items: Sequence[items.Item]
    ) -> ConversationObject:
        return await self._store.create(project, metadata, await self._prepare_items(project, input_items))

    async def get_conversation(self, project: str, id: str) -> ConversationObject:
        conversation = (await self._store.get(project, id)).object
        if running_turns := await self._responses.list_running_turns(project, id):
            conversation.running_response_id = running_turns[0].response.id
        return conversation

    async def set_metadata(self, project: str, id: str, metadata: dict[str, str]) -> ConversationObject:
        await self._store.get(project, id)
        await self._store.update_metadata(id, metadata)
        return await self.get_conversation(project, id)

    async def delete_conversation(self, project: str, id: str) -> None:
        await self._store.get(project, id)
        await self._erasure.delete_conversation(project, id)

    async def add_items(self, project: str, id: str, input_items: Sequence[items.Item]) -> Page[items.Item]:
        await self._store.get(project, id)
        added_items = await self._prepare_items(project, input_items)
        await self._store.append(id, added_items)
        public_items = [
            items.strip_rendered_content(item) for item in added_items if not isinstance(item, items.PrivateItem)
        ]
        return build_page(public_items, len(public_items))

    async def list_items(self, project: str, id: str, query: PageQuery) -> Page[items.Item]:
        """List the conversation's items, and after them those that its unfinished turns have saved so far."""
        await self._store.get(project, id)
        running_items = await self._list_running_items(project, id)
        is_ascending = query.order == "asc"
        if not is_ascending:
            running_items.reverse()
        running_ids = [item.id for item in running_items]
        if query.after in running_ids:
            running_items = running_items[running_ids.index(query.after) + 1 :]
            stored_items = [] if is_ascending else await self._store.list_items(id, structs.replace(query, after=None))
        else:
            running_items = [] if query.after and not is_ascending else running_items
            stored_items = await self._store.list_items(id, query)
        # A turn that ended between the two reads is in both.
        stored_items = [item for item in stored_items if item.id not in running_ids]
        page_items = [*stored_items, *running_items] if is_ascending else [*running_items, *stored_items]
        return build_page([items.strip_rendered_content(item) for item in page_items[: query.limit + 1]], query.limit)

    async def get_item(self, project: str, id: str, item_id: str) -> items.Item:
        return items.strip_rendered_content((await self._find_item(project, id, item_id))[0])

    async def delete_item(self, project: str, id: str, item_id: str) -> ConversationObject:
        _, is_running = await self._find_item(project, id, item_id)
        if is_running:
            raise ApiError(f"Item '{item_id}' belongs to an unfinished response. Cancel that first.", status=409)
        await self._erasure.delete_conversation_item(project, id, item_id)
        return await self.get_conversation(project, id)

    async def _find_item(self, project: str, id: str, item_id: str) -> tuple[items.Item, bool]:
        """Return an item, and whether only an unfinished turn has it."""
        await self._store.get(project, id)
        running_items = [item for item in await self._list_running_items(project, id) if item.id == item_id]
        stored_items = await self._store.find_items(project, [item_id], conversation_id=id)
        if not (stored_items or running_items):
            raise build_not_found_error("Item", item_id)
        return (stored_items or running_items)[0], not stored_items

    async def _list_running_items(self, project: str, id: str) -> list[items.Item]:
        turns = await self._responses.list_running_turns(project, id)
        all_items = (item for turn in turns for item in (*turn.input, *turn.response.output))
        return [item for item in all_items if not isinstance(item, items.PrivateItem)]

    async def _prepare_items(self, project: str, input_items: Sequence[items.Item]) -> list[items.Item]:
        """Resolve references, check uploads and assign new ids, so that `input_items` can be stored."""
        if any(isinstance(item, items.CompactionTrigger) for item in input_items):
            raise ApiError(
                "A 'compaction_trigger' is valid only in the 'input' of a response, not in 'items'.", param="items"
            )
        prepared_items = await self._history.complete_input(project, input_items, "items")
        await self._attachments.check_uploads(project, prepared_items)
        for item in prepared_items:
            if not isinstance(item, items.PrivateItem) and not requires_stable_id(item):
                item.id = ids.generate_id(f"{item.prefix}_")
        return prepared_items

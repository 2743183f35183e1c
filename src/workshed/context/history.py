"""Loads the history that a request continues: a chain of responses, or a conversation."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from msgspec import json

from workshed.context.context import Context, HistoryOrigin
from workshed.context.notices import restore_replayed_calls
from workshed.context.references import resolve_references
from workshed.context.transcript import needs_client_output
from workshed.store.erasure import is_erased
from workshed.store.responses import Chain
from workshed.store.retention import RetentionStore
from workshed.store.stores import Stores
from workshed.tools import registry
from workshed.wire import items
from workshed.wire.errors import ApiError
from workshed.wire.request import CreateRequest
from workshed.wire.response import Response

RESPONSES_PER_READ = 50
MAX_CACHE_BYTES = 16 * 2**20
# What a context takes in memory, as measured. Text is there twice: in its item, and encoded for the backend.
BYTES_PER_CONTEXT = 2000
BYTES_PER_ITEM = 500
BYTES_PER_STORED_BYTE = 2


class HistoryVersion(NamedTuple):
    """What was known about a stored history when its context was loaded."""

    size_bytes: int = 0
    # The project's epoch in `ContextCache` at the time of the read.
    epoch: int = 0
    conversation_version: int = 0
    # A conversation's items, still to be added, since their attachments must be resolved first.
    unresolved_items: Sequence[items.Item] = ()
    # The items of the cached context, if one was used.
    cached_items: Sequence[items.Item] = ()
    # The history was rebuilt from its items, so it may not fit the window as it did before.
    has_erased_compaction: bool = False

    def is_prefix_of(self, context: Context) -> bool:
        """Return True if `context` has only grown since it came from the cache, so that `size_bytes` applies."""
        count = len(self.cached_items)
        return 0 < count <= len(context.items) and context.items[count - 1] is self.cached_items[-1]


class CachedContext(NamedTuple):
    """An entry of `ContextCache`."""

    context: Context
    # The size of its items in the database.
    size_bytes: int
    conversation_version: int


class ContextCache:
    """Recent contexts by response or conversation id, so that their next turn reads and parses nothing.

    The oldest entries are evicted above `MAX_CACHE_BYTES`. The newest is retained whatever its size.
    """

    def __init__(self) -> None:
        # For each project, the number of invalidations. A context from an earlier epoch may contain deleted items.
        self.epochs: Counter[str] = Counter()
        self._entries: OrderedDict[str, tuple[CachedContext, int]] = OrderedDict()
        self._total_bytes = 0

    def get(self, project: str, id: str) -> CachedContext | None:
        cached, _ = self._entries.get(id, (None, 0))
        return cached if cached and cached.context.project == project else None

    def put(self, id: str, cached: CachedContext) -> None:
        self.evict(id)
        item_bytes = BYTES_PER_ITEM * len(cached.context.items) + BYTES_PER_STORED_BYTE * cached.size_bytes
        memory_bytes = BYTES_PER_CONTEXT + item_bytes
        while self._entries and self._total_bytes + memory_bytes > MAX_CACHE_BYTES:
            self.evict(next(iter(self._entries)))
        self._entries[id] = cached, memory_bytes
        self._total_bytes += memory_bytes

    def evict(self, *ids: str) -> None:
        for id in ids:
            self._total_bytes -= self._entries.pop(id, (None, 0))[1]

    def invalidate_project(self, project: str) -> None:
        """Evict all of a project's contexts, since any of its chains may include a response that was deleted."""
        self.evict(*(id for id in self._entries if self.get(project, id)))
        self.epochs[project] += 1


class HistoryLoader:
    """Builds contexts from the cache or from the database, and detects deletions in their history."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._retention = RetentionStore(stores.database)
        self.cache = ContextCache()

    async def load_context(
        self,
        request: CreateRequest,
        template: Context,
        unstored_parent: Context | None,
        conversation_version: int | None = None,
    ) -> tuple[Context, HistoryVersion]:
        """Return the context that `request` continues. `template` is an empty context for the request's model.

        A resumed run passes the `conversation_version` that it started from, and sees no later items.
        """
        epoch = self.cache.epochs[template.project]
        if unstored_parent:
            if await self.has_lost_items(template.project, unstored_parent.origin):
                raise build_previous_not_found_error(request.previous_response_id or "")
            return template.derive(unstored_parent.origin, unstored_parent), HistoryVersion(0, epoch)
        if conversation := request.conversation:
            return await self._read_conversation(request, conversation.id, template, epoch, conversation_version)
        if not request.previous_response_id:
            return template, HistoryVersion(0, epoch)
        context, history_version = await self._read_chain(request, request.previous_response_id, template, epoch)
        if not request.store:
            # A stored response would retain the chain by itself.
            await self._retention.record_use([request.previous_response_id])
        return context, history_version

    async def read_origin(self, project: str, response_id: str) -> HistoryOrigin:
        counts = await self._stores.responses.get_erasure_counts(project, [response_id])
        return HistoryOrigin(response_id, counts.get(response_id, 0))

    async def has_lost_items(self, project: str, origin: HistoryOrigin | None) -> bool:
        """Return True if part of the history at `origin` was deleted after it was read."""
        if origin is None:
            return False
        if origin.id.startswith("conv_"):
            return await self._stores.conversations.has_lost_items(project, *origin)
        return not await self._are_unchanged(project, [origin])

    async def _read_conversation(
        self, request: CreateRequest, id: str, template: Context, epoch: int, initial_version: int | None
    ) -> tuple[Context, HistoryVersion]:
        latest_version = (await self._stores.conversations.get(template.project, id, "conversation")).version
        version = latest_version if initial_version is None else initial_version
        origin = HistoryOrigin(id, version)
        cached = self.cache.get(template.project, id)
        is_current = cached and cached.conversation_version == version == latest_version
        if cached and is_current and cached.context.can_serve(request, template):
            history_version = HistoryVersion(cached.size_bytes, epoch, version, cached_items=cached.context.items)
            return template.derive(origin, cached.context), history_version
        stored_items, size_bytes = await self._stores.conversations.read_history(id, version)
        remaining_items = _drop_erased(stored_items)
        has_erased_compaction = len(remaining_items) < len(stored_items)
        history_version = HistoryVersion(
            size_bytes, epoch, version, remaining_items, has_erased_compaction=has_erased_compaction
        )
        return template.derive(origin), history_version

    async def _read_chain(
        self, request: CreateRequest, id: str, template: Context, epoch: int
    ) -> tuple[Context, HistoryVersion]:
        project, cached = template.project, self.cache.get(template.project, id)
        if cached and cached.context.can_serve(request, template):
            # Another replica's deletions do not reach this cache. One that preceded the response's first save
            # is visible only in its parent.
            origins = [HistoryOrigin(id, 0), *filter(None, [cached.context.origin])]
            if not self._stores.database.is_shared or await self._are_unchanged(project, origins):
                history_version = HistoryVersion(cached.size_bytes, epoch, cached_items=cached.context.items)
                return template.derive(origins[0], cached.context), history_version
        # The count is read first, so that a deletion between the two reads is not missed.
        context = template.derive(await self.read_origin(project, id))
        chain = await self._stores.responses.read_chain(project, id) or await self._read_across_gaps(project, id)
        if chain.is_running:
            raise ApiError(f"Previous response '{id}' has not finished.", param="previous_response_id")
        remaining_items = _drop_erased(chain.items)
        has_erased_compaction = len(remaining_items) < len(chain.items)
        context.extend(remaining_items, skips_orphaned_outputs=has_erased_compaction)
        return context, HistoryVersion(chain.size_bytes, epoch, has_erased_compaction=has_erased_compaction)

    async def _are_unchanged(self, project: str, origins: Sequence[HistoryOrigin]) -> bool:
        """Return True if all these responses exist, and nothing was deleted from their history since."""
        expected_counts = dict(origins)
        return await self._stores.responses.get_erasure_counts(project, expected_counts) == expected_counts

    async def _read_across_gaps(self, project: str, id: str) -> Chain:
        """Return what remains of a chain with deleted responses. Each of those must precede an erased compaction."""
        ancestry = await self._stores.responses.list_ancestry(project, id)
        start_index = next((index for index, row in enumerate(ancestry) if row.compacted), len(ancestry))
        turns: list[list[items.Item]] = []
        size_bytes, has_erased_compaction = 0, False
        for rows in batched(ancestry[: start_index + 1], RESPONSES_PER_READ, strict=False):
            stored_responses = await self._stores.responses.get_many(project, [row.id for row in rows])
            stored_by_id = {stored.response.id: stored for stored in stored_responses}
            for row in rows:
                if stored := stored_by_id.get(row.id):
                    turns.append([*stored.input, *stored.log])
                    size_bytes += stored.size_bytes
                    has_erased_compaction |= any(map(is_erased, stored.log))
                elif not has_erased_compaction:
                    raise build_previous_not_found_error(id)
        if not has_erased_compaction:
            raise build_previous_not_found_error(id)
        chain_items = [item for turn in reversed(turns) for item in turn]
        return Chain(chain_items, size_bytes, ancestry[0].running)

    def cache_context(
        self, response: Response, context: Context, history_version: HistoryVersion, size_bytes: int
    ) -> None:
        """Cache the context of a finished response for its next turn. Its parent's is evicted, as branches are rare."""
        if history_version.epoch != self.cache.epochs[context.project] or not response.store:
            return
        if (context.compaction_state or context.is_truncated) and not history_version.is_prefix_of(context):
            # `size_bytes` includes items that were dropped. Later turns only add to the new size.
            size_bytes = len(json.encode(context.items))
        if response.conversation:
            # If another writer appended meanwhile, the version will not match, and the items are read again.
            entry = CachedContext(context, size_bytes, history_version.conversation_version + 1)
            self.cache.put(response.conversation.id, entry)
        else:
            self.cache.evict(response.previous_response_id or "")
            self.cache.put(response.id, CachedContext(context, size_bytes, 0))

    async def complete_input(
        self, project: str, input_items: Sequence[items.Item], param: str = "input"
    ) -> list[items.Item]:
        """Return `input_items` with references resolved, and with what a client cannot replay restored."""
        resolved_items = await resolve_references(self._stores, project, input_items, param)
        return await restore_replayed_calls(self._stores, project, resolved_items)


def requires_stable_id(item: items.Item) -> bool:
    """Return True if `item` must retain its id, by which its container or its approval is found."""
    is_container_call = isinstance(item, items.HostedCall) and has_run_in_container(item)
    return bool(item.id) and (is_container_call or isinstance(item, items.ApprovalRequest))


def has_run_in_container(item: items.Item) -> bool:
    return registry.get_container_use(item) is not None


def _drop_erased(history: list[items.Item]) -> list[items.Item]:
    """Drop the erased compactions, and the calls before them whose outputs were deleted, which block every turn."""
    if not any(map(is_erased, history)):
        return history
    # A compaction at the very end may precede outputs that the client has yet to send.
    end_index = max((index for index, item in enumerate(history[:-1]) if is_erased(item)), default=0)
    unanswered_ids = items.find_unanswered_call_ids(history)

    def has_lost_output(item: items.Item) -> bool:
        return isinstance(item, items.Call) and needs_client_output(item) and item.call_id in unanswered_ids

    return [
        item
        for index, item in enumerate(history)
        if not (is_erased(item) or (index < end_index and has_lost_output(item)))
    ]


def build_previous_not_found_error(id: str) -> ApiError:
    message = f"Previous response with id '{id}' not found."
    return ApiError(message, param="previous_response_id", code="previous_response_not_found")

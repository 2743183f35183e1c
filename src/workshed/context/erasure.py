"""Deletes responses, conversations and their items from the database, the context cache and containers."""

import logging
from collections.abc import Callable

from sqlalchemy import Connection

from workshed.containers.container import Container
from workshed.context.context import HistoryOrigin
from workshed.context.history import HistoryLoader
from workshed.context.response_files import ResponseFileCleaner
from workshed.snapshots.store import SnapshotStore
from workshed.store import erasure
from workshed.store.database import Database
from workshed.store.responses import StoredResponse
from workshed.wire.items import ERASED, Compaction
from workshed.wire.response import Response

logger = logging.getLogger(__name__)


class ErasureService:
    """Deletes in one transaction, so that a failure changes nothing. Files are removed after the commit."""

    def __init__(
        self, database: Database, snapshots: SnapshotStore, history: HistoryLoader, file_cleaner: ResponseFileCleaner
    ) -> None:
        self._snapshots = snapshots
        self._database = database
        self._history = history
        self._file_cleaner = file_cleaner

    async def delete_response(self, project: str, id: str) -> None:
        await self._erase(project, lambda connection: erasure.delete_response(connection, id))

    async def delete_conversation(self, project: str, id: str) -> None:
        await self._erase(project, lambda connection: erasure.delete_conversation(connection, id))

    async def delete_conversation_item(self, project: str, id: str, item_id: str) -> None:
        await self._erase(project, lambda connection: erasure.delete_conversation_item(connection, id, item_id))

    # A deletion during a run can miss the run's compactions, which may quote the deleted text. These erase them.

    async def erase_before_outcome(self, project: str, response: Response, origin: HistoryOrigin | None) -> None:
        """Erase the compactions of a finished `response` if its history, at `origin`, has lost items. Never raises."""
        if not origin or response.is_running or not (response.store or response.conversation):
            return
        try:
            is_stale = await self._erase_stale_compactions(project, response, origin)
        except Exception:
            logger.exception("The compactions of response %s could not be checked", response.id)
            return
        if is_stale:
            for compaction in _list_compactions(response):
                compaction.encrypted_content = ERASED

    async def erase_after_outcome(
        self, project: str, response: Response, origin: HistoryOrigin | None, container: Container | None
    ) -> None:
        """Remove an unstored response's files from `container`, and erase text that was deleted during the commit."""
        if not response.store and container and not container.record.is_temporary:
            await self._file_cleaner.remove_unstored(response.id)
        if origin:
            await self._erase_stale_compactions(project, response, origin)

    async def erase_after_interruption(self, stored: StoredResponse, conversation_version: int | None) -> bool:
        """Erase the stale compactions of an interrupted response. Return True if `stored` must be read again."""
        # If the version that the run read is unknown, any earlier deletion counts.
        origin = HistoryOrigin(stored.parent_id, 0) if stored.parent_id else None
        if conversation := stored.response.conversation:
            origin = HistoryOrigin(conversation.id, conversation_version or 0)
        return await self._erase_stale_compactions(stored.project, stored.response, origin)

    async def _erase_stale_compactions(self, project: str, response: Response, origin: HistoryOrigin | None) -> bool:
        if is_stale := bool(_list_compactions(response)) and await self._history.has_lost_items(project, origin):
            await self._erase(project, lambda connection: erasure.erase_run_compactions(connection, response))
        return is_stale

    async def _erase(self, project: str, erase_rows: Callable[[Connection], set[str]]) -> None:
        """Run `erase_rows`, which returns the ids of the containers that have files to remove."""
        try:
            container_ids = await self._database.transact_erasing(erase_rows)
        finally:
            # Also after a cancellation, because the transaction may still commit.
            self._history.cache.invalidate_project(project)
        await self._file_cleaner.remove_deleted(container_ids)
        await self._snapshots.collect_garbage(project)


def _list_compactions(response: Response) -> list[Compaction]:
    return [item for item in response.output if isinstance(item, Compaction)]

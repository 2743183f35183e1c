"""The journal, which saves a run incrementally so that it can be recovered after a crash."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from workshed.containers.container import Container
from workshed.context.notices import encode_notices
from workshed.context.transcript import needs_client_output
from workshed.store.calls import CallRecord
from workshed.store.database import Change
from workshed.store.idempotency import AttemptRecord
from workshed.store.response_files import ResponseFile, State
from workshed.store.responses import StoredResponse
from workshed.store.snapshot_objects import Digest
from workshed.store.snapshot_references import END, LAST_CALL, START, Reference, build_add_references, build_release
from workshed.store.stores import Stores
from workshed.tools.registry import get_container_use
from workshed.wire.builder import Event, EventBuilder
from workshed.wire.items import Call, Compaction, Item, Notice, PrivateItem, find_unanswered_call_ids, get_call_id
from workshed.wire.resources import Step


class Attempt(NamedTuple):
    """One transmission of a request that may be repeated. It holds keyed hashes, since a body may contain secrets."""

    fingerprint: str
    key: str | None
    is_retry: bool
    # If True, its row waits for the run's first regular save, and so costs no commit of its own.
    is_deferred: bool = False


class EventLog:
    """The events of a background run that are in memory. `append` is the builder's listener."""

    def __init__(self) -> None:
        self.unsaved_events: list[Event] = []
        # The events of the latest save. A reader that keeps up needs no query.
        self.last_saved_events: list[Event] = []
        self._append_signal = asyncio.Event()
        self._save_signal = asyncio.Event()

    def append(self, event: Event) -> None:
        self.unsaved_events.append(event)
        self._append_signal.set()

    def mark_saved(self, event_count: int) -> None:
        self.last_saved_events = self.unsaved_events[:event_count]
        del self.unsaved_events[:event_count]
        self.notify_readers()

    def notify_readers(self) -> None:
        self._save_signal.set()
        self._save_signal.clear()

    async def wait_for_append(self) -> None:
        """Return once an event has been appended since the previous call."""
        await self._append_signal.wait()
        self._append_signal.clear()

    async def wait_for_save(self) -> None:
        await self._save_signal.wait()


class _SavedState(NamedTuple):
    """What the database has of a response. Each save of new items or of a new status appends one log segment."""

    segment_count: int = 0
    item_count: int = 0
    size_bytes: int = 0
    status: str = ""


class Journal:
    """Saves a run. Each save is one transaction with the new finished items, the response's state and the new events.

    The stored stream therefore always matches the stored log. With `store=False`, only calls and attempts are saved.
    Use `create_journal` or `restore_journal`.
    """

    def __init__(
        self,
        stores: Stores,
        project: str,
        builder: EventBuilder,
        event_log: EventLog | None,
        input_items: list[Item],
        parent_id: str | None,
        conversation_version: int | None,
        saved: _SavedState,
        has_started_calls: bool = False,
    ) -> None:
        self.builder = builder
        # Only a background run has one.
        self.event_log = event_log
        self.parent_id = parent_id
        self.input_items = input_items
        # The version of its conversation that the run read. None if its turn has not begun, or after a crash.
        self.conversation_version = conversation_version
        # The run is cancelled in order to be deleted, so its turn must not be added to its conversation.
        self.is_being_deleted = False
        self.has_started_calls = has_started_calls
        self.has_saved_outcome = False
        self.last_write_error: BaseException | None = None
        self._stores = stores
        self._project = project
        self._saved = saved
        # Another replica may take the run over, and a deletion may race with the recovery of a restored one.
        self._needs_ownership_guard = stores.database.is_shared or saved.segment_count > 0
        # The number of log items that `record_call_start` has searched for notices.
        self._searched_item_count = saved.item_count
        self._write: asyncio.Future[None] | None = None
        self._can_save_outcome = False
        # These are part of every save until one succeeds.
        self._pending_writes: list[Change] = []
        self._pending_steps: list[Step] = []
        # The primary key of the row by which a repeat of the request finds this run, and the insert of that row.
        self._attempt_digest: str | None = None
        self._attempt_insert: Change | None = None

    @property
    def saved_bytes(self) -> int:
        return self._saved.size_bytes

    @property
    def has_unsaved_attempt(self) -> bool:
        return any(change is self._attempt_insert for change in self._pending_writes)

    def record_step(self, step: Step) -> None:
        self._pending_steps.append(step)

    def record_attempt(self, attempt: Attempt) -> None:
        """Add the row by which a repeat of the request finds this run to the next save."""
        store, response = self._stores.idempotency, self.builder.response
        if not (attempt.key or self._stores.database.is_shared):
            self._pending_writes.append(store.build_older_attempts_delete(attempt.fingerprint, response.id))
        self._attempt_digest = digest = attempt.key or response.id
        # A background run starts its calls whatever its client does, and perhaps in another process.
        record = AttemptRecord(digest, attempt.fingerprint, response.id, has_side_effects=response.background)
        self._attempt_insert = store.build_insert(self._project, record)
        self._pending_writes.append(self._attempt_insert)

    def record_conversation_version(self, version: int) -> None:
        """Add the version at which a queued background turn begins to the next save."""
        self.conversation_version = version
        self._pending_writes.append(self._stores.background.build_version_update(self.builder.response.id, version))

    def record_start_snapshot(self, container: Container, snapshot: Digest) -> None:
        """Add the files before the run's first command to the next save."""
        self._record_references(container, [START], snapshot)

    def record_end_snapshot(self, container: Container, snapshot: Digest) -> None:
        """Add the files that the run ended with to the save of its outcome, so that a history can branch from them.

        Only its calls identify an unstored response, and only a temporary container may retain its snapshots.
        """
        response = self.builder.response
        if response.store or (container.record.is_temporary and self.has_started_calls):
            names = [END]
            last_call = next(filter(_has_started_in_container, reversed(self.builder.log)), None)
            if last_call and response.status in ("completed", "incomplete"):
                # This tells a replay of the whole response from one that ends in the middle of it.
                names.append(LAST_CALL + get_call_id(last_call))
            self._record_references(container, names, snapshot)

    def discard_unsaved_attempt(self) -> None:
        """Omit the attempt's row from later saves, unless a save in progress already contains it."""
        if not self._write:
            self._pending_writes = [change for change in self._pending_writes if change is not self._attempt_insert]

    async def record_call_start(self, calls: Sequence[Item], container: Container | None) -> None:
        """Make `calls` durable. They start only afterwards, so that neither a retry nor a recovery runs one twice."""
        log, response = self.builder.log, self.builder.response
        notices = [item for item in log[self._searched_item_count :] if isinstance(item, Notice)]
        self._searched_item_count = len(log)
        records = [
            CallRecord(
                call_id=get_call_id(call),
                project=self._project,
                container_id=container.id if container else None,
                response_id=response.id,
                started_at=int(time.time()),
                notices=None,
            )
            for call in calls
        ]
        if notices:
            records[0].notices = encode_notices(notices, calls[0], self._project, self._stores.sealer, response.store)
        self._pending_writes.append(self._stores.calls.build_insert(records))
        if container:
            container.update_last_active()
            self._pending_writes.append(self._stores.containers.build_update(container.record))
            if not response.store:
                self._pending_writes.append(self._build_file_insert(container, [record.call_id for record in records]))
        if self._attempt_digest and not self.has_started_calls:
            self._pending_writes.append(self._stores.idempotency.build_side_effects_update(self._attempt_digest))
        self.has_started_calls = True
        await self.save()

    async def record_history_file(self, container: Container, owner_id: str | None) -> None:
        """Index the run's history file before it is written, so that a crash cannot leave it unindexed.

        The file is deleted with the stored response or conversation `owner_id`, or else when the run ends.
        """
        await self._stores.database.write(self._build_file_insert(container, [self.builder.response.id], owner_id))

    async def save(self, *extra_changes: Change) -> None:
        """Save all that is new, and wait for the commit. `extra_changes` belong to this transaction only."""
        if write := await self.start_save(*extra_changes):
            await asyncio.shield(write)

    async def start_save(self, *extra_changes: Change) -> asyncio.Future[None] | None:
        """Start a save, and return its commit, or None if nothing is new. If it fails, the next save repeats it."""
        while self._write:
            await asyncio.wait([self._write])
        response, item_count, saved = self.builder.response, self.builder.finalized_item_count, self._saved
        if not (response.is_running or self._can_save_outcome):
            return None
        changes: list[Change] = []
        step_count = 0
        if response.store and (item_count > saved.item_count or response.status != saved.status):
            store, input_items = self._stores.responses, [] if saved.segment_count else self.input_items
            new_items = self.builder.log[saved.item_count : item_count]
            segment = store.encode_segment(input_items, new_items, self._pending_steps)
            changes += store.build_save(self._project, response, self.parent_id, saved.segment_count, segment)
            size_bytes = saved.size_bytes + len(segment.data)
            saved = _SavedState(saved.segment_count + 1, item_count, size_bytes, response.status)
            step_count = len(self._pending_steps)
        if events := self.event_log.unsaved_events if self.event_log else None:
            changes += self._stores.background.build_append(self._project, response.id, events)
        changes += (*self._pending_writes, *extra_changes)
        if not changes:
            return None
        if self._saved.segment_count and self._needs_ownership_guard:
            changes.insert(0, self._stores.responses.build_ownership_guard(response.id))
        self._write = self._stores.database.write(*changes)
        counts = step_count, len(events or ()), len(self._pending_writes)
        self._write.add_done_callback(partial(self._complete_write, saved, *counts))
        return self._write

    async def save_outcome(self) -> None:
        """Commit the final status, and the changes that depend on it. No other save makes that status visible."""
        response = self.builder.response
        self._can_save_outcome = True
        if response.background:
            self._pending_writes.append(self._stores.background.build_request_delete(response.id))
        if not (response.store or self.has_started_calls) and response.status in ("failed", "cancelled"):
            # Without a stored response, a repeat could not learn that this attempt had no effect.
            self._pending_writes += self._build_attempt_deletes()
        if response.conversation and (turn := self._list_conversation_items()) is not None:
            self._pending_writes += self._stores.conversations.build_append(
                response.conversation.id, turn, self.conversation_version
            )
        await self.save()
        self.has_saved_outcome = True

    async def discard_response(self) -> None:
        """Delete whatever was saved of a refused request, instead of saving an outcome."""
        changes = [*self._pending_writes, *self._build_attempt_deletes()]
        if self.builder.response.container_id:
            changes.append(build_release([self.builder.response.id]))
        if self._saved.segment_count:
            changes += self._stores.responses.build_delete(self.builder.response.id)
            await self._stores.database.erase(*changes)
        elif changes:
            await self._stores.database.write(*changes)
        self._pending_writes.clear()

    def _complete_write(
        self, saved: _SavedState, step_count: int, event_count: int, change_count: int, write: asyncio.Future[None]
    ) -> None:
        """Drop from the pending lists what `write` has committed. More may have been appended meanwhile."""
        self._write = None
        if error := write.exception():
            self.last_write_error = error
            return
        self._saved = saved
        del self._pending_steps[:step_count], self._pending_writes[:change_count]
        if self.event_log:
            self.event_log.mark_saved(event_count)

    def _list_conversation_items(self) -> list[Item] | None:
        """Return the items that the finished run adds to its conversation.

        An interrupted turn gets None, unless it had effects or its client may have seen part of it.
        """
        response, log = self.builder.response, self.builder.log
        if response.status in ("failed", "cancelled"):
            is_visible = response.output or (response.background and self.conversation_version is not None)
            if self.is_being_deleted or not (self.has_started_calls or (response.status == "cancelled" and is_visible)):
                return None
            unanswered_ids = find_unanswered_call_ids(log)

            def is_unusable(item: Item) -> bool:
                # A call that awaits the client's output would block every later turn.
                if isinstance(item, Call):
                    return needs_client_output(item) and item.call_id in unanswered_ids
                return isinstance(item, Compaction) and self.conversation_version is None

            log = [item for item in log if not is_unusable(item)]
        return [item for item in (*self.input_items, *log) if item.id or isinstance(item, PrivateItem)]

    def _record_references(self, container: Container, names: Sequence[str], snapshot: Digest) -> None:
        build_reference = partial(Reference, self._project, container.id, self.builder.response.id, is_evictable=True)
        self._pending_writes.append(build_add_references([(build_reference(name), snapshot) for name in names]))

    def _build_file_insert(self, container: Container, names: Sequence[str], owner_id: str | None = None) -> Change:
        state: State = "stored" if owner_id else "unstored"
        response_id = owner_id or self.builder.response.id
        files = (ResponseFile(self._project, container.id, response_id, name, state) for name in names)
        return self._stores.response_files.build_insert(files)

    def _build_attempt_deletes(self) -> list[Change]:
        digest = self._attempt_digest
        return [self._stores.idempotency.build_delete(digest, self.builder.response.id)] if digest else []


def _has_started_in_container(item: Item) -> bool:
    return bool((use := get_container_use(item)) and use.is_started)


def create_journal(
    stores: Stores,
    project: str,
    builder: EventBuilder,
    event_log: EventLog | None,
    input_items: list[Item],
    conversation_version: int | None,
    unstored_history: Sequence[Item] | None,
) -> Journal:
    """Return the journal of a new response.

    `unstored_history` has the items of a parent without a database row. A stored response saves them as its own input.
    """
    parent_id = builder.response.previous_response_id
    if unstored_history is not None and builder.response.store:
        input_items, parent_id = [*unstored_history, *input_items], None
    return Journal(stores, project, builder, event_log, input_items, parent_id, conversation_version, _SavedState())


def restore_journal(
    stores: Stores,
    stored: StoredResponse,
    builder: EventBuilder,
    event_log: EventLog | None,
    conversation_version: int | None,
    has_started_calls: bool = False,
) -> Journal:
    """Return a journal that continues from the last save of `stored`."""
    project, input_items, parent_id = stored.project, stored.input, stored.parent_id
    saved = _SavedState(stored.segment_count, len(stored.log), stored.size_bytes)
    return Journal(
        stores, project, builder, event_log, input_items, parent_id, conversation_version, saved, has_started_calls
    )

"""Decides whether a history continues in its container, and gives a branch the files of its branch point."""

from collections.abc import Set
from typing import NamedTuple

from workshed.containers.container import Container, ContainerLease
from workshed.snapshots.store import SnapshotStore
from workshed.store.container_attachments import AttachmentRecord
from workshed.store.snapshot_objects import EMPTY, Digest
from workshed.store.snapshot_references import BETWEEN, END, LAST_CALL, Reference, ReferenceStore, build_add_references
from workshed.store.stores import Stores
from workshed.wire.errors import ApiError, build_not_found_error

# Sorts after every response's id.
_LATEST_RESPONSE_ID = "resp_~"


class History(NamedTuple):
    """What a request's history says about the files that it expects."""

    # The container that it last used, and its last call in any container.
    container_id: str | None = None
    last_call_id: str | None = None
    previous_response_id: str | None = None
    conversation_id: str | None = None
    # The keys of the attachments in the request's input and `file_ids`. None if a compaction may hide some.
    attachment_keys: Set[str] | None = None
    # Its input has earlier turns after its last call. A replay does not show which `file_ids` they had.
    has_turns_after_call: bool = False


class BranchPoint(NamedTuple):
    """The files with which a new container starts."""

    snapshot: Digest
    # The response that ended with them. Its container's later output and attachments are not inherited.
    response_id: str
    # False for a replayed history, whose compactions can be newer than its last call.
    limits_history_files: bool = True


class BranchService:
    """Finds the snapshots that branches and templates start from."""

    def __init__(self, stores: Stores, snapshots: SnapshotStore) -> None:
        self._stores = stores
        self._snapshots = snapshots
        self._references = ReferenceStore(snapshots.database)

    async def is_at_head(self, container: Container, history: History) -> bool:
        """Return whether every call and every attachment in `container` is part of `history`."""
        attachments, last_call_id = await container.list_attachments(), container.record.last_call_id
        if last_call_id != history.last_call_id:
            return False
        # The older ones precede the last call.
        recent = [attachment for attachment in attachments if attachment.last_call_id == last_call_id]
        if recent and (response_id := await self._find_chain_response(container, history)):
            recent = [attachment for attachment in recent if attachment.response_id > response_id]
            return all(attachment.key in (history.attachment_keys or ()) for attachment in recent)
        return all(_is_replayed(attachment, history) for attachment in recent)

    async def find_branch_point(self, source: Container, history: History, param: str) -> BranchPoint:
        """Return the files that `history` ended with, or raise a 409 if no snapshot has them."""
        project, call_id = source.record.project, history.last_call_id
        response_id, is_by_call = await self._find_last_response(source, history)
        references = await self._snapshots.list_references(project, response_id) if response_id else {}
        ends_on_other_call = any(name.startswith(LAST_CALL) and name != f"{LAST_CALL}{call_id}" for name in references)
        if END in references and not (is_by_call and ends_on_other_call):
            end_point = BranchPoint(references[END], response_id, not is_by_call)
            return await self._include_later_uploads(end_point, source, history)
        if await self.is_at_head(source, history) and source.record.last_call_id == call_id:
            return BranchPoint(await source.capture_files(), _LATEST_RESPONSE_ID)
        if not (response_id or call_id or await source.list_attachments()):
            return BranchPoint(EMPTY, "")
        raise _build_missing_snapshot_error(source.id, param)

    async def stage_continuation(self, history: History, is_stored: bool, lease: ContainerLease) -> None:
        """Retain the files that the lease's response finds, so that a regeneration of it gets the same uploads."""
        container, project = lease.container, lease.container.record.project
        if history.conversation_id or not (is_stored or container.record.is_temporary):
            return
        last_id, _ = await self._find_last_response(container, history)
        head = await container.directory.get_head()
        if await self.find_snapshot(project, last_id, END) not in (None, head):
            # Only the snapshots of an unstored response that made a call are ever released before its container's.
            owner_id = lease.response_id if is_stored else last_id
            name = f"{BETWEEN}{last_id} {lease.response_id}"
            reference = Reference(project, container.id, owner_id, name, is_evictable=True)
            lease.database_changes.append(build_add_references([(reference, head)]))

    async def start_branch(self, point: BranchPoint, param: str, lease: ContainerLease) -> None:
        """Give the lease's new container what its source had at `point`. Nothing is copied until it is checked out."""
        branch, source = lease.container, lease.source
        assert source
        if not await branch.directory.initialize_from(point.snapshot):
            raise _build_missing_snapshot_error(source.id, param)
        await source.directory.save_response_files()
        await self._stores.response_files.inherit_copies(
            branch.record.project, branch.id, source.id, point.response_id, point.limits_history_files
        )
        await branch.files.inherit_records(source.files)
        attachments = await source.list_attachments()
        lease.attachments += [attachment for attachment in attachments if attachment.response_id <= point.response_id]

    async def find_response_container(self, project: str, response_id: str, param: str) -> str:
        """Return the id of the container of a finished, stored response."""
        if (state := await self._stores.responses.get_state(project, response_id)) is None:
            raise build_not_found_error("Response", response_id, param)
        if state.container_id is None:
            raise ApiError(f"Response '{response_id}' has no files, because it used no container.", param=param)
        if state.running:
            raise ApiError(f"Response '{response_id}' has not finished.", param=param, status=409)
        return str(state.container_id)

    async def find_snapshot(self, project: str, response_id: str, name: str) -> Digest | None:
        return await self._snapshots.find_reference(project, response_id, name)

    async def _include_later_uploads(self, point: BranchPoint, source: Container, history: History) -> BranchPoint:
        """Advance `point` to the files that a continuation found, as far as `history` has the attachments in them."""
        # A concurrent continuation may not have saved its reference yet. Until its first call, it has the head.
        head, record = await source.directory.get_head(), source.record
        is_head_usable = record.automatic and not record.conversation_id and record.last_call_id == history.last_call_id
        snapshots = {_LATEST_RESPONSE_ID: head} if is_head_usable and source.lease_count else {}
        snapshots |= await self._references.list_by_prefix(source.id, f"{BETWEEN}{point.response_id} ")
        attachments = await source.list_attachments()
        for next_id in sorted(snapshots, reverse=True):
            included = [
                attachment for attachment in attachments if point.response_id < attachment.response_id < next_id
            ]
            if all(_is_replayed(attachment, history) for attachment in included):
                last_id = max((attachment.response_id for attachment in included), default=point.response_id)
                return point._replace(snapshot=snapshots[next_id], response_id=last_id)
        return point

    async def _find_last_response(self, container: Container, history: History) -> tuple[str, bool]:
        """Return the id of the history's last known response or an empty string, and whether a call identified it."""
        chain_response_id, call_id = await self._find_chain_response(container, history), history.last_call_id
        calls = await self._stores.calls.list_by_ids(container.record.project, [call_id]) if call_id else []
        response_id = max([chain_response_id, *(call.response_id for call in calls)])
        return response_id, response_id != chain_response_id

    async def _find_chain_response(self, container: Container, history: History) -> str:
        """Return the id of the chain's last response that used a container, or an empty string."""
        if previous_id := history.previous_response_id:
            return await self._stores.responses.find_container_turn(container.record.project, previous_id) or ""
        return ""


def build_missing_template_error(param: str) -> ApiError:
    message = (
        f"The files that '{param}' names are no longer stored: their container was deleted, or their snapshot was "
        "removed to make room. To start from a container's latest files, use 'from_container'."
    )
    return _build_conflict_error(message, param)


def _is_replayed(attachment: AttachmentRecord, history: History) -> bool:
    """Return whether a replayed `history` may include `attachment`, which was made after its last call."""
    if history.attachment_keys is None or attachment.key in history.attachment_keys:
        return True
    return history.has_turns_after_call and not attachment.is_in_input


def _build_missing_snapshot_error(container_id: str, param: str) -> ApiError:
    message = (
        f"This history branches from an earlier state of container '{container_id}', and no snapshot has the files of "
        "that point: its response was deleted or not stored, the history ends in the middle of it, or the snapshot was "
        "removed to make room. To go on from the latest files, name that container: "
        f'{{"type": "container_reference", "container_id": "{container_id}"}}.'
    )
    return _build_conflict_error(message, param)


def _build_conflict_error(message: str, param: str) -> ApiError:
    return ApiError(message, param=param, code="snapshot_not_found", status=409, headers={"x-should-retry": "false"})

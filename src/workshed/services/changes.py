"""What a response changed in its workspace: the difference between its first and its last snapshot."""

import asyncio
import os
import stat
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Literal, NamedTuple

from workshed.containers.files.service import Download
from workshed.containers.files.tree import WORKSPACE_ROOT
from workshed.sandbox.base import WORKSPACE
from workshed.snapshots.manifest import Entry
from workshed.snapshots.store import SnapshotStore
from workshed.store.snapshot_objects import EMPTY, Digest
from workshed.store.snapshot_references import END, START
from workshed.store.stores import Stores
from workshed.tools.registry import get_container_use
from workshed.wire.changes import ChangeObject, ChangesQuery, FileState
from workshed.wire.errors import ApiError, build_not_found_error
from workshed.wire.resources import Page, build_page

ID_PREFIX = "chg_"
MAX_PAUSED_WALKS = 8
PAUSE_SECONDS = 30

type _Walk = AsyncIterator[ChangeObject]


class _Snapshots(NamedTuple):
    start: Digest
    end: Digest


class ChangeService:
    """Lists and downloads the changes of stored responses. It opens no container, so it works on any replica."""

    def __init__(self, stores: Stores, snapshots: SnapshotStore) -> None:
        self._stores = stores
        self._snapshots = snapshots
        # By the request for the next page: its first change and the rest. A new walk reads each directory again.
        self._paused_walks: dict[tuple[str, _Snapshots, str | None], tuple[list[ChangeObject], _Walk]] = {}

    async def list_changes(self, project: str, response_id: str, query: ChangesQuery) -> Page[ChangeObject]:
        snapshots = await self._get_snapshots(project, response_id)
        paused_walk = self._paused_walks.pop((project, snapshots, query.after), None)
        changes, walk = paused_walk or ([], self._walk_changes(project, snapshots, query.after))
        while len(changes) <= query.limit and (change := await anext(walk, None)):
            changes.append(change)
        page = build_page(changes, query.limit)
        if page.has_more and len(self._paused_walks) < MAX_PAUSED_WALKS:
            key = project, snapshots, page.last_id
            self._paused_walks[key] = changes[query.limit :], walk
            asyncio.get_running_loop().call_later(PAUSE_SECONDS, self._paused_walks.pop, key, None)
        return page

    async def open_content(
        self, project: str, response_id: str, change_id: str, version: Literal["current", "previous"]
    ) -> Download:
        """Open a file as the response left it, or as it found it."""
        start, end = await self._get_snapshots(project, response_id)
        reader = self._snapshots.open_reader(project)
        entry = await reader.find_entry(end if version == "current" else start, _parse_id(change_id, None))
        if not (entry and entry.is_file):
            raise ApiError(f"The {version} version of change '{change_id}' is not a regular file.", status=404)
        return Download(reader.read_file(entry.digest), entry.size_bytes, entry.name.decode(errors="replace"))

    async def _walk_changes(self, project: str, snapshots: _Snapshots, after: str | None) -> _Walk:
        cursor = _split_path(_parse_id(after, "after")) if after else []

        def precedes_cursor(directory: str) -> bool:
            names = _split_path(directory)
            return names < cursor[: len(names)]

        reader = self._snapshots.open_reader(project)
        async for path, *entries in reader.compare_trees(*snapshots, WORKSPACE_ROOT, precedes_cursor):
            if _split_path(path) > cursor and (change := _build_change(path, *entries)):
                yield change

    async def _get_snapshots(self, project: str, response_id: str) -> _Snapshots:
        if (state := await self._stores.responses.get_state(project, response_id)) is None:
            raise build_not_found_error("Response", response_id)
        if state.running:
            raise ApiError(f"Response '{response_id}' has not finished.", status=409)
        start, end = [await self._snapshots.find_reference(project, response_id, name) for name in (START, END)]
        if start is not None and end is not None:
            return _Snapshots(start, end)
        if not await self._has_run_commands(project, response_id):
            return _Snapshots(EMPTY, EMPTY)
        message = (
            f"The snapshots of response '{response_id}' are not stored: its container was deleted, they did not "
            "fit within a storage limit, or it predates snapshots."
        )
        raise ApiError(message, code="snapshot_not_found", status=409, headers={"x-should-retry": "false"})

    async def _has_run_commands(self, project: str, response_id: str) -> bool:
        stored = await self._stores.responses.get(project, response_id)
        return any(use and use.is_started for use in map(get_container_use, stored.response.output if stored else ()))


def _build_change(path: str, old_entry: Entry | None, new_entry: Entry | None) -> ChangeObject | None:
    """Return None if only the mtime differs. A directory counts only if it is created or deleted empty."""
    old, new = _describe_entry(old_entry), _describe_entry(new_entry)
    if old_entry and new_entry:
        if old_entry.is_directory and new_entry.is_directory:
            return None
        if old == new and old_entry.digest == new_entry.digest:
            return None
    if not (state := new or old):
        return None
    return ChangeObject(
        id=ID_PREFIX + urlsafe_b64encode(os.fsencode(path).partition(b"/")[2]).decode().rstrip("="),
        path=WORKSPACE + os.fsencode(path.removeprefix(WORKSPACE_ROOT)).decode(errors="replace"),
        change="modified" if old and new else "added" if new else "deleted",
        bytes=new.bytes if new else 0,
        type=state.type,
        mode=state.mode,
        target=state.target,
        previous=old,
    )


def _describe_entry(entry: Entry | None) -> FileState | None:
    """Return None for a directory that has entries, since their changes imply its own."""
    if entry is None or (entry.is_directory and entry.digest):
        return None
    mode = stat.S_IMODE(entry.mode) & 0o777
    if entry.is_symlink:
        return FileState("symlink", mode, 0, entry.target.decode(errors="replace"))
    return FileState("file" if entry.is_file else "directory", mode, entry.size_bytes, None)


def _parse_id(change_id: str, param: str | None) -> str:
    """Return the path in a snapshot that `change_id` encodes."""
    if change_id.startswith(ID_PREFIX):
        with suppress(ValueError):
            return f"{WORKSPACE_ROOT}/{os.fsdecode(urlsafe_b64decode(change_id.removeprefix(ID_PREFIX) + '=='))}"
    raise build_not_found_error("Change", change_id, param)


def _split_path(path: str) -> list[bytes]:
    """Return the key by which a walk of a snapshot is sorted."""
    return os.fsencode(path).split(b"/")

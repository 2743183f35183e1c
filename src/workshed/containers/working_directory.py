"""A container's directory, as a working copy of the files in the snapshot store.

The directory is checked out only when something needs it. Until then the container's files are its head snapshot. That
is how a branch, a container from a template, and a container that another replica owned all get their files.
"""

import asyncio
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import cached_property

from workshed.containers.files.paths import HEAD_FILE, INCOMPLETE_FILE, ContainerPaths
from workshed.containers.files.tree import FileTree
from workshed.containers.server_files import ServerFiles
from workshed.snapshots.steps import run_on_thread
from workshed.snapshots.store import SnapshotStore
from workshed.snapshots.working_copy import WorkingCopy
from workshed.store.blobs import sync_path
from workshed.store.containers import ContainerRecord
from workshed.store.database import Change
from workshed.store.snapshot_objects import EMPTY, Digest
from workshed.store.snapshot_references import HEAD, build_head_reference, build_set_reference
from workshed.wire.errors import ApiError

RESPONSE_FILE_DIRECTORIES = ("output", "provided/history")
CHECKED_OUT_DIRECTORIES = ("data", "home", "tmp", *RESPONSE_FILE_DIRECTORIES)


class WorkingDirectory:
    """The files of one open container. `guard` makes a write fail once it is deleted or another replica owns it."""

    def __init__(
        self,
        record: ContainerRecord,
        paths: ContainerPaths,
        snapshots: SnapshotStore,
        guard: Change,
        list_process_ids: Callable[[], Collection[int]],
    ) -> None:
        # False until the first call of a method has inspected the directory.
        self.is_checked_out = False
        self._record = record
        self._paths = paths
        self._snapshots = snapshots
        self._database = snapshots.database
        self._guard = guard
        self._list_process_ids = list_process_ids
        self._server_files = ServerFiles(snapshots, record.project, record.id, paths)
        self._lock = asyncio.Lock()
        # The files as of the last capture. None until it is loaded.
        self._head: Digest | None = None
        self._has_skills = False
        self._is_new = False
        self._is_closed = False

    def initialize_empty(self) -> None:
        """Skip the first queries, for a container that has just been created."""
        self._head, self._is_new = EMPTY, True
        self._server_files.initialize_empty()

    async def initialize_from(self, snapshot: Digest) -> bool:
        """Give a new container the files of `snapshot`, without copying them. Return False if it has been deleted."""
        project, id = self._record.project, self._record.id
        self._head, self._is_new = snapshot, False
        self._server_files = ServerFiles(self._snapshots, project, id, self._paths)
        await self._database.write(*build_set_reference(build_head_reference(project, id), snapshot))
        return await self._snapshots.find_reference(project, id, HEAD) is not None

    async def check_out(self) -> bool:
        """Make sure that the directories have the container's files. Return True if they had to be created."""
        async with self._lock:
            await self._load_head()
            if self.is_checked_out:
                return False
        # A cancelled restore would continue on its thread, without the lock.
        return await asyncio.shield(self._check_out())

    async def check_out_skills(self) -> None:
        """Make sure that `paths.provided` exists, and has the container's skills."""
        async with self._lock:
            self._check_open()
            await asyncio.to_thread(self._paths.create_provided_directory)
            await self._restore_skills()

    async def get_head(self) -> Digest:
        """Return the last snapshot. Background processes may have changed the files since."""
        async with self._lock:
            return await self._load_head()

    async def capture(self) -> Digest:
        """Return a snapshot of the present files, and make it the head. Raise a 507 if it cannot be stored."""
        async with self._lock:
            return await self._capture()

    async def load_tree(self) -> FileTree:
        """Return the present files for reading. If they cannot be captured, they are only scanned."""
        async with self._lock:
            try:
                return FileTree(self._snapshots.open_reader(self._record.project), await self._capture())
            except ApiError as error:
                if error.status not in (409, 507):
                    raise
                return FileTree(*await self._working_copy.scan(), capture_error=error)

    async def save(self) -> Digest:
        """Like `capture`. With replicas, also store the server files, so that another replica can restore them."""
        async with self._lock:
            return await self._save(self._database.is_shared)

    async def edit_atomically(self, edit: Callable[[], None], undo: Callable[[], None]) -> None:
        """Call `edit` on a thread, and capture the result. If either fails, call `undo`. No command may run meanwhile.

        After a crash, the directories are restored from the head, which has all of the edit or none of it.
        """
        async with self._lock:
            await self._save(includes_response_files=True)
            try:
                await run_on_thread(self._set_incomplete, True)
                await run_on_thread(edit)
                await self._capture()
            except BaseException:
                await run_on_thread(undo)
                raise
            finally:
                await run_on_thread(self._set_incomplete, False)

    async def save_response_files(self) -> None:
        """Store the output and history files, so that a branch can refer to them."""
        async with self._lock:
            await self._load_head()
            if self.is_checked_out:
                await self._server_files.save_response_files(self._working_copy)

    async def list_response_file_names(self) -> set[str]:
        async with self._lock:
            return await self._server_files.list_response_file_names()

    async def remove_response_files(self, names: Collection[str]) -> None:
        async with self._lock:
            await self._server_files.remove_response_files(names)

    async def offload(self, is_idle: Callable[[], bool]) -> None:
        """Store the files and remove all directories but the skills, if `is_idle` and no backup is in progress."""
        if not self.is_checked_out or self._database.backup_lock.is_requested:
            return
        async with self._database.backup_lock.shared(), self._lock:
            if self.is_checked_out and is_idle():
                await self._save(includes_response_files=True)
                self.is_checked_out = False
                await self._close_working_copy()
                await asyncio.to_thread(self._clear_directories)

    async def close(self, is_evicted: bool = False) -> None:
        """Wait for the calls in progress, and make later ones fail. A replica that evicts it removes the directory."""
        async with self._lock:
            is_released = is_evicted and self._database.is_shared and not self._is_closed
            try:
                if is_released and self.is_checked_out:
                    await self._save(includes_response_files=True)
            finally:
                self._is_closed, self.is_checked_out = True, False
                await self._close_working_copy()
            if is_released:
                await asyncio.to_thread(self._remove_root)

    @cached_property
    def _working_copy(self) -> WorkingCopy:
        project, id = self._record.project, self._record.id
        return self._snapshots.open_working_copy(project, id, self._paths.root, guard=self._guard, is_new=self._is_new)

    async def _close_working_copy(self) -> None:
        if working_copy := vars(self).pop("_working_copy", None):
            self._is_new = False
            await working_copy.close()

    async def _check_out(self) -> bool:
        # A backup must not archive half of the files.
        backup_guard = nullcontext() if self._is_new else self._database.backup_lock.guard_container(self._record.id)
        async with backup_guard, self._lock:
            head = await self._load_head()
            if self.is_checked_out:
                return False
            if not self._is_new:
                await asyncio.to_thread(self._clear_directories)
                await self._working_copy.restore(head, self._paths.host_uid)
                await self._server_files.restore_response_files()
                await self._restore_skills()
            await asyncio.to_thread(self._complete_directories, head)
            self.is_checked_out = self._has_skills = True
            return True

    async def _load_head(self) -> Digest:
        """Return the head. The first call also finds out whether the directories are current."""
        self._check_open()
        if self._head is None:
            head = await self._snapshots.find_reference(self._record.project, self._record.id, HEAD) or EMPTY
            if await asyncio.to_thread(self._is_current, head):
                if self._database.is_shared:
                    # They are not covered by the head, and another replica may have changed them.
                    await asyncio.to_thread(self._paths.remove_subdirectories, RESPONSE_FILE_DIRECTORIES)
                    await self._server_files.restore_response_files()
                    await asyncio.to_thread(self._paths.create_directories)
                    await self._restore_skills()
                self.is_checked_out = True
            self._head = head
        return self._head

    async def _restore_skills(self) -> None:
        if self._database.is_shared and self._record.skills and not self._has_skills:
            await self._server_files.restore_skills()
        self._has_skills = True

    async def _capture(self) -> Digest:
        head = await self._load_head()
        if self.is_checked_out:
            self._head = await self._working_copy.capture(list_process_ids=self._list_process_ids)
            if self._head != head and self._database.is_shared:
                await asyncio.to_thread((self._paths.root / HEAD_FILE).write_text, self._head.hex())
        return await self._load_head()

    async def _save(self, includes_response_files: bool) -> Digest:
        await self._load_head()
        if self._database.is_shared and self._has_skills:
            await self._server_files.save_skills(self._working_copy)
        if includes_response_files and self.is_checked_out:
            await self._server_files.save_response_files(self._working_copy)
        return await self._capture()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ApiError(f"Container '{self._record.id}' was deleted while it was in use.", status=404)

    # These block.

    def _is_current(self, head: Digest) -> bool:
        """Return whether the directories are at least as new as `head`, as they are after a crash of this server."""
        if not self._paths.has_files():
            return False
        head_path = self._paths.root / HEAD_FILE
        return not self._database.is_shared or (head_path.read_text() if head_path.exists() else "") == head.hex()

    def _set_incomplete(self, is_incomplete: bool) -> None:
        marker_path = self._paths.root / INCOMPLETE_FILE
        marker_path.touch() if is_incomplete else marker_path.unlink(missing_ok=True)
        sync_path(self._paths.root)

    def _clear_directories(self) -> None:
        self._paths.create_provided_directory()
        (self._paths.root / INCOMPLETE_FILE).touch()
        self._paths.remove_subdirectories(CHECKED_OUT_DIRECTORIES)

    def _complete_directories(self, head: Digest) -> None:
        self._paths.create_directories()
        if not self._is_new:
            if self._database.is_shared:
                (self._paths.root / HEAD_FILE).write_text(head.hex())
            (self._paths.root / INCOMPLETE_FILE).unlink()

    def _remove_root(self) -> None:
        # An interrupted removal must not leave directories that pass for current.
        if self._paths.has_files():
            (self._paths.root / HEAD_FILE).write_text("removed")
        self._paths.remove_directories()

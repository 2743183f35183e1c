"""A container's files that are in no snapshot: spooled output, history files and skills.

Output and history files are the text of responses. Each is stored by itself, so that deleting a response can remove it.
The module-level functions block, except `save_server_files`.
"""

import asyncio
import os
import re
import stat
import tarfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from workshed.containers.files.paths import HISTORY_DIRECTORY_NAME, ContainerPaths, remove_staged
from workshed.snapshots.store import SnapshotStore
from workshed.snapshots.working_copy import WorkingCopy
from workshed.store.response_files import ResponseFileStore, build_copy_reference, build_copy_release, get_file_name
from workshed.store.snapshot_references import Reference

# Commands can create any number of files in the output directory. Only the newest are stored.
MAX_STORED_OUTPUT_FILES = 500
SKILLS_REFERENCE_NAME = "skills"

_OUTPUT_NAME = re.compile(r"[\w.-]+", re.ASCII)

# A file's size and modification time.
type FileVersion = tuple[int, int]


class ServerFiles:
    """Copies one container's server files to and from the snapshot store. The caller serializes its calls."""

    def __init__(self, snapshots: SnapshotStore, project: str, container_id: str, paths: ContainerPaths) -> None:
        self._snapshots = snapshots
        self._store = ResponseFileStore(snapshots.database)
        self._project = project
        self._container_id = container_id
        self._paths = paths
        self._skills_reference = Reference(project, container_id, container_id, SKILLS_REFERENCE_NAME)
        # By path, relative to the container's root: the stored version, if that is known. None until it is loaded.
        self._stored_versions: dict[str, FileVersion | None] | None = None
        self._stored_skills_version: dict[str, int] = {}

    def initialize_empty(self) -> None:
        """Skip the first query, for a container that has just been created."""
        self._stored_versions = {}

    async def save_response_files(self, working_copy: WorkingCopy) -> None:
        """Store the output and history files that have changed, and release those that no longer exist."""
        if self._stored_versions is None:
            self._stored_versions = dict.fromkeys(await self._store.list_copies(self._container_id))
        versions = await asyncio.to_thread(_scan_response_files, self._paths)
        await self._release_copies(self._stored_versions.keys() - versions.keys())
        for path, version in versions.items():
            if self._stored_versions.get(path) != version:
                # A command may have replaced the file, or made it unreadable.
                with suppress(OSError):
                    reference = build_copy_reference(self._project, self._container_id, path)
                    await working_copy.store_file(self._paths.root / path, reference)
                    self._stored_versions[path] = version

    async def restore_response_files(self) -> None:
        """Write the stored output and history files. Their directories must not exist."""
        copies = {} if self._stored_versions == {} else await self._store.list_copies(self._container_id)
        for path, digest in copies.items():
            await self._restore_file(digest, self._paths.root / path)
        versions = await asyncio.to_thread(_scan_response_files, self._paths) if copies else {}
        self._stored_versions = {path: versions.get(path) for path in copies}

    async def list_response_file_names(self) -> set[str]:
        """Return the names of the output and history files, whether they are in the directories or only stored."""
        local_paths = map(str, await asyncio.to_thread(_list_response_files, self._paths))
        return set(map(get_file_name, (*local_paths, *await self._store.list_copies(self._container_id))))

    async def remove_response_files(self, names: Collection[str]) -> None:
        """Delete the output and history files with these `names`, and release their stored copies."""
        await asyncio.to_thread(unlink_files, self._paths, names)
        stored_paths = await self._store.list_copies(self._container_id)
        await self._release_copies([path for path in stored_paths if get_file_name(path) in names])

    async def save_skills(self, working_copy: WorkingCopy) -> None:
        """Store the provided files other than history files as one archive, if they have changed."""
        if (version := _read_skills_version(self._paths)) == self._stored_skills_version:
            return
        archive_path = self._paths.generate_staging_path()

        def write_archive() -> None:
            with tarfile.open(archive_path, "w") as archive:
                for name in version:
                    archive.add(self._paths.provided / name, name)

        try:
            await asyncio.to_thread(write_archive)
            await working_copy.store_file(archive_path, self._skills_reference)
        finally:
            archive_path.unlink(missing_ok=True)
        self._stored_skills_version = version

    async def restore_skills(self) -> None:
        """Replace the provided files other than history files with the stored ones, if there are any."""
        digest = await self._snapshots.find_reference(self._project, self._container_id, SKILLS_REFERENCE_NAME)
        if digest is None:
            return
        archive_path = self._paths.generate_staging_path()

        def extract_archive() -> None:
            remove_staged([self._paths.provided / name for name in _read_skills_version(self._paths)])
            with tarfile.open(archive_path) as archive:
                # Only the server writes these files, and their modes must be preserved.
                archive.extractall(self._paths.provided, filter="fully_trusted")

        try:
            await self._restore_file(digest, archive_path)
            await asyncio.to_thread(extract_archive)
        finally:
            archive_path.unlink(missing_ok=True)
        self._stored_skills_version = _read_skills_version(self._paths)

    async def _restore_file(self, digest: bytes, path: Path) -> None:
        if path.parent != self._paths.root:
            _create_readable_directory(path.parent)
        with path.open("xb") as file:
            os.fchmod(file.fileno(), 0o644)
            async for chunk in self._snapshots.open_reader(self._project).read_file(digest):
                await asyncio.to_thread(file.write, chunk)

    async def _release_copies(self, paths: Collection[str]) -> None:
        if paths:
            await self._snapshots.database.erase(build_copy_release(self._container_id, paths))
        for path in paths:
            (self._stored_versions or {}).pop(path, None)


async def save_server_files(snapshots: SnapshotStore, project: str, container_id: str, paths: ContainerPaths) -> None:
    """Store all the server files of a container that is not open, so that a replica can restore them."""
    server_files = ServerFiles(snapshots, project, container_id, paths)
    working_copy = snapshots.open_working_copy(project, container_id, paths.root)
    try:
        await server_files.save_skills(working_copy)
        if paths.has_files():
            await server_files.save_response_files(working_copy)
    finally:
        await working_copy.close()


def append_history(paths: ContainerPaths, response_id: str, text: str) -> None:
    """Add what a compaction dropped to the file where the model can grep it."""
    _create_readable_directory(paths.history)
    # The names sort from oldest to newest.
    path = paths.history / f"{response_id}.txt"
    with path.open("a", encoding="utf-8") as file:
        file.write(f"{text}\n")
    path.chmod(0o644)


def unlink_files(paths: ContainerPaths, names: Collection[str]) -> None:
    """Delete the output and history files with these `names`."""
    for path in _list_response_files(paths):
        if get_file_name(path.name) in names:
            path.unlink(missing_ok=True)


def _list_response_files(paths: ContainerPaths) -> list[Path]:
    # A command may have removed the directory's permissions.
    with suppress(FileNotFoundError):
        paths.output.chmod(0o755)
    output_paths = (path for path in paths.output.glob("*.log") if not path.is_dir(follow_symlinks=False))
    return [*paths.history.glob("*"), *output_paths]


def _scan_response_files(paths: ContainerPaths) -> dict[str, FileVersion]:
    """Return the versions of the regular files to store, by their paths relative to the container's root."""
    versions: dict[str, FileVersion] = {}
    for path in _list_response_files(paths):
        with suppress(OSError):
            if _OUTPUT_NAME.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                versions[path.relative_to(paths.root).as_posix()] = status.st_size, status.st_mtime_ns
    output_paths = sorted((path for path in versions if path.endswith(".log")), key=lambda path: -versions[path][1])
    for output_path in output_paths[MAX_STORED_OUTPUT_FILES:]:
        del versions[output_path]
    return versions


def _read_skills_version(paths: ContainerPaths) -> dict[str, int]:
    """Return the modification time of each provided entry but the history. Every installation changes these."""
    entries = (path for path in paths.provided.glob("*") if path.name != HISTORY_DIRECTORY_NAME)
    return {path.name: path.lstat().st_mtime_ns for path in entries}


def _create_readable_directory(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o755)

"""Stores uploaded files and skills within the project's storage quota, and copies stored files into containers."""

from pathlib import Path

from workshed.containers.container import Container
from workshed.containers.files.sources import FileSources
from workshed.containers.service import ContainerService
from workshed.limits.quotas import ProjectQuotas
from workshed.services.archives import ArchiveService
from workshed.skills.service import SkillService
from workshed.store.container_files import FileRecord
from workshed.store.files import FileStore
from workshed.wire.resources import FileObject
from workshed.wire.skills import SkillVersionObject


class UploadService:
    def __init__(
        self,
        files: FileStore,
        sources: FileSources,
        skills: SkillService,
        containers: ContainerService,
        archives: ArchiveService,
        quotas: ProjectQuotas,
    ) -> None:
        self._files = files
        self._sources = sources
        self._skills = skills
        self._containers = containers
        self._archives = archives
        self._quotas = quotas

    async def store_file(
        self, project: str, path: Path, filename: str, purpose: str, lifetime_seconds: int | None
    ) -> FileObject:
        async with self._quotas.reserve_storage(project, path.stat().st_size):
            return await self._files.add(project, path, filename, purpose, lifetime_seconds)

    async def store_skill(
        self, project: str, skill_id: str | None, files: list[tuple[str, Path]], is_default: bool
    ) -> SkillVersionObject:
        """Store `files`, each with its filename, as a version of `skill_id` or, if that is None, as a new skill."""
        async with self._quotas.reserve_storage(project, sum(path.stat().st_size for _, path in files)):
            return await self._skills.add_version(project, skill_id, files, is_default)

    async def add_file(
        self, container: Container, source: Path, filename: str, path: str | None, origin: str | None = None
    ) -> FileRecord:
        """Copy `source` into a pinned container: to `path`, or else under a name that is not in use."""
        if path is None:
            return await self._containers.add_file(container, source, filename, origin)
        return await self._archives.put_file(container, source, filename, path)

    async def attach_file(self, project: str, container: Container, file_id: str, path: str | None) -> FileRecord:
        """Like `add_file`, for the stored file `file_id`."""
        file = await self._sources.get(project, file_id, "file_id")
        async with self._sources.open_path(project, file) as source:
            return await self.add_file(container, source, file.filename, path, file.id)

"""Skills and their versions. A version is immutable, and its number is never reused."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from msgspec import structs
from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Index,
    Integer,
    Row,
    Select,
    String,
    Table,
    bindparam,
    delete,
    func,
    insert,
    or_,
    select,
    update,
)

from workshed.store.database import Database
from workshed.store.schema import build_project_column, metadata, paginate_query
from workshed.wire.errors import ApiError, build_not_found_error
from workshed.wire.resources import Page, PageQuery, build_page
from workshed.wire.skills import LATEST, SkillObject, SkillVersionObject, build_version_not_found_error
from workshed.wire.tools import SkillReference

skills = Table(
    "skills",
    metadata,
    Column("id", String, primary_key=True),
    build_project_column(),
    Column("created_at", BigInteger, nullable=False),
    Column("default_version", Integer, nullable=False),
    Column("latest_version", Integer, nullable=False),
    Column("versions_made", Integer, nullable=False),
    Index(None, "project", "id"),
)

skill_versions = Table(
    "skill_versions",
    metadata,
    Column("id", String, primary_key=True),
    build_project_column(),
    Column("skill_id", String, nullable=False),
    Column("version", Integer, nullable=False),
    Column("name", String, nullable=False),
    Column("description", String, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Index(None, "skill_id", "version", unique=True),
)

# A skill has the name and description of its default version.
_SELECT_SKILLS = select(skills, skill_versions.c.name, skill_versions.c.description).join(
    skill_versions, (skill_versions.c.skill_id == skills.c.id) & (skill_versions.c.version == skills.c.default_version)
)
_SELECT_VERSIONS = (
    select(skill_versions)
    .join(skills, skill_versions.c.skill_id == skills.c.id)
    .where(skills.c.id == bindparam("skill"), skills.c.project == bindparam("project"))
)
_SELECT_DEFAULT = _SELECT_VERSIONS.where(skill_versions.c.version == skills.c.default_version)
_SELECT_LATEST = _SELECT_VERSIONS.where(skill_versions.c.version == skills.c.latest_version)
_SELECT_BY_NUMBER = _SELECT_VERSIONS.where(skill_versions.c.version == bindparam("selector"))
_SELECT_BY_ID = _SELECT_VERSIONS.where(skill_versions.c.id == bindparam("selector"))
_SELECT_REFERENCED = (
    select(skill_versions, skills.c.default_version, skills.c.latest_version)
    .join(skills, skill_versions.c.skill_id == skills.c.id)
    .where(skills.c.id.in_(bindparam("skills", expanding=True)), skills.c.project == bindparam("project"))
    .where(
        or_(
            skill_versions.c.version.in_([skills.c.default_version, skills.c.latest_version]),
            skill_versions.c.version.in_(bindparam("numbers", expanding=True)),
        )
    )
)


class SkillStore:
    """Queries on skills. A `selector` is a version's number or id, "latest", or None for the default."""

    def __init__(self, database: Database) -> None:
        self.backup_lock = database.backup_lock
        self._database = database

    async def add(
        self, project: str, version: SkillVersionObject, size_bytes: int, *, is_first: bool, is_default: bool
    ) -> SkillVersionObject:
        """Insert `version`, and return it with its number. `size_bytes` is the size of its zip archive."""

        def insert_version(connection: Connection) -> Row[Any]:
            if is_first:
                numbers = {"default_version": 1, "latest_version": 0, "versions_made": 0}
                skill_row = {"id": version.skill_id, "project": project, "created_at": version.created_at}
                connection.execute(insert(skills), skill_row | numbers)
            number = _lock_skill(connection, project, version.skill_id).versions_made + 1
            default_update = {"default_version": number} if is_default else {}
            _update_skill(connection, version.skill_id, versions_made=number, latest_version=number, **default_update)
            row = structs.asdict(version) | {"project": project, "version": number, "bytes": size_bytes}
            return connection.execute(insert(skill_versions).returning(skill_versions), row).one()

        return _build_version(await self._database.transact(insert_version))

    async def get(self, project: str, id: str, param: str | None = None) -> SkillObject:
        row = await self._database.fetch_one(_SELECT_SKILLS.where(skills.c.project == project, skills.c.id == id))
        if row is None:
            raise build_not_found_error("Skill", id, param)
        return _build_skill(row)

    async def list_page(self, project: str, query: PageQuery) -> Page[SkillObject]:
        statement = paginate_query(_SELECT_SKILLS.where(skills.c.project == project), skills.c.id, query)
        rows = await self._database.fetch_all(statement)
        return build_page([_build_skill(row) for row in rows], query.limit)

    async def get_version(
        self, project: str, id: str, selector: str | int | None, param: str = ""
    ) -> SkillVersionObject:
        """Return a version, or raise a 404. `param` is the path of its reference in the request."""
        row = await self._database.fetch_one(*_build_version_query(project, id, selector))
        if row is None:
            await self.get(project, id, f"{param}.skill_id" if param else None)
            raise build_version_not_found_error(id, str(selector), f"{param}.version" if param else None)
        return _build_version(row)

    async def find_referenced(
        self, project: str, references: Collection[SkillReference]
    ) -> dict[tuple[str, str | int | None], SkillVersionObject]:
        """Return the versions that exist, by skill id and by number, "latest" or None for the default."""
        parameters = {
            "project": project,
            "skills": [reference.skill_id for reference in references],
            "numbers": [number for reference in references if (number := _parse_number(reference.version))],
        }
        versions: dict[tuple[str, str | int | None], SkillVersionObject] = {}
        for row in await self._database.fetch_all(_SELECT_REFERENCED, parameters):
            numbers = {None: row.default_version, LATEST: row.latest_version, row.version: row.version}
            for selector, number in numbers.items():
                if number == row.version:
                    versions[row.skill_id, selector] = _build_version(row)
        return versions

    async def resolve_references(
        self, project: str, references: Mapping[str, SkillReference]
    ) -> dict[str, SkillVersionObject]:
        """Return the version of each reference, by its path in the request. Valid references share one query."""
        versions = await self.find_referenced(project, references.values())
        resolved = {}
        for param, reference in references.items():
            id, selector = reference.skill_id, reference.version
            version = versions.get((id, _parse_number(selector) or selector))
            resolved[param] = version or await self.get_version(project, id, selector, param)
        return resolved

    async def list_versions(self, project: str, id: str, query: PageQuery) -> Page[SkillVersionObject]:
        await self.get(project, id)
        statement = paginate_query(_SELECT_VERSIONS, skill_versions.c.id, query)
        rows = await self._database.fetch_all(statement, {"skill": id, "project": project})
        return build_page([_build_version(row) for row in rows], query.limit)

    async def set_default(self, project: str, id: str, selector: str | int) -> None:
        def update_default(connection: Connection) -> None:
            _lock_skill(connection, project, id)
            row = _get_version_row(connection, project, id, selector, "default_version")
            _update_skill(connection, id, default_version=row.version)

        await self._database.transact(update_default)

    async def delete(self, project: str, id: str) -> list[SkillVersionObject]:
        """Delete a skill, and return its deleted versions."""

        def delete_rows(connection: Connection) -> list[SkillVersionObject]:
            _lock_skill(connection, project, id)
            connection.execute(delete(skills).where(skills.c.id == id))
            statement = delete(skill_versions).where(skill_versions.c.skill_id == id).returning(skill_versions)
            return [_build_version(row) for row in connection.execute(statement)]

        return await self._database.transact_erasing(delete_rows)

    async def delete_version(self, project: str, id: str, selector: str) -> SkillVersionObject:
        """Delete a version, and the skill too if it has no other."""

        def delete_row(connection: Connection) -> Row[Any]:
            skill, row = _lock_skill(connection, project, id), _get_version_row(connection, project, id, selector)
            is_other_version = (skill_versions.c.skill_id == id) & (skill_versions.c.id != row.id)
            latest_number = connection.scalar(select(func.max(skill_versions.c.version)).where(is_other_version))
            if latest_number is None:
                connection.execute(delete(skills).where(skills.c.id == id))
            elif row.version == skill.default_version:
                message = f"The default version ({row.version}) cannot be deleted. Set another default first."
                raise ApiError(message, param="version")
            else:
                _update_skill(connection, id, latest_version=latest_number)
            connection.execute(delete(skill_versions).where(skill_versions.c.id == row.id))
            return row

        return _build_version(await self._database.transact_erasing(delete_row))


def _parse_number(selector: str | int | None) -> int | None:
    return int(str(selector)) if selector and re.fullmatch(r"[0-9]{1,9}", str(selector)) else None


def _build_version_query(project: str, id: str, selector: str | int | None) -> tuple[Select[Any], dict[str, Any]]:
    parameters = {"skill": id, "project": project}
    if selector is None or selector == LATEST:
        return _SELECT_LATEST if selector else _SELECT_DEFAULT, parameters
    if number := _parse_number(selector):
        return _SELECT_BY_NUMBER, parameters | {"selector": number}
    return _SELECT_BY_ID, parameters | {"selector": str(selector)}


def _get_version_row(
    connection: Connection, project: str, id: str, selector: str | int, param: str | None = None
) -> Row[Any]:
    if (row := connection.execute(*_build_version_query(project, id, selector)).first()) is None:
        raise build_version_not_found_error(id, selector, param)
    return row


def _lock_skill(connection: Connection, project: str, id: str) -> Row[Any]:
    query = select(skills).where(skills.c.project == project, skills.c.id == id).with_for_update()
    if (row := connection.execute(query).first()) is None:
        raise build_not_found_error("Skill", id)
    return row


def _update_skill(connection: Connection, id: str, **values: int) -> None:
    connection.execute(update(skills).where(skills.c.id == id).values(values))


def _build_skill(row: Row[Any]) -> SkillObject:
    numbers = str(row.default_version), str(row.latest_version)
    return SkillObject(row.id, row.name, row.description, row.created_at, *numbers)


def _build_version(row: Row[Any]) -> SkillVersionObject:
    return SkillVersionObject(row.id, row.skill_id, str(row.version), row.name, row.description, row.created_at)

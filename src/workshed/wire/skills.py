"""Skills and their versions. A version is a number, written as a string."""

from msgspec import Struct

from workshed.wire.errors import ApiError

LATEST = "latest"


class SkillObject(Struct, tag_field="object", tag="skill"):
    id: str
    name: str
    description: str
    created_at: int
    default_version: str
    latest_version: str


class SkillVersionObject(Struct, tag_field="object", tag="skill.version"):
    id: str
    skill_id: str
    version: str
    name: str
    description: str
    created_at: int


def build_version_not_found_error(skill_id: str, version: str | int, param: str | None = None) -> ApiError:
    return ApiError(f"Skill '{skill_id}' has no version '{str(version)[:100]}'.", param=param, status=404)

"""`/v1/skills`, and their versions."""

from msgspec import Struct
from starlette.responses import Response

from workshed.api.multipart import FormType
from workshed.api.replies import build_download_response
from workshed.api.requests import ApiRequest
from workshed.api.routing import ApiRoute
from workshed.limits.threads import run_transfer
from workshed.skills.bundle import MAX_ZIP_BYTES
from workshed.skills.service import translate_missing_skill
from workshed.wire.errors import ApiError
from workshed.wire.resources import DeletedObject, Page, PageQuery
from workshed.wire.skills import SkillObject, SkillVersionObject

ZIP_MEDIA_TYPE = "application/zip"


class SkillUpdate(Struct):
    default_version: str | int


class SkillFields(Struct):
    """`files` is one zip, or the skill's files with their paths as filenames."""

    default: bool = False


class DeletedSkillVersion(DeletedObject, kw_only=True):
    version: str


_FORM = FormType(SkillFields, "files", MAX_ZIP_BYTES, has_multiple_files=True)


async def create_skill(request: ApiRequest) -> SkillObject:
    """Upload a new skill."""
    return await get_skill(request, (await _store_upload(request, None)).skill_id)


async def list_skills(request: ApiRequest, query: PageQuery) -> Page[SkillObject]:
    """List the project's skills."""
    return await request.services.skills.store.list_page(request.project, query)


async def get_skill(request: ApiRequest, skill_id: str) -> SkillObject:
    """Get a skill."""
    return await request.services.skills.store.get(request.project, skill_id)


async def update_skill(request: ApiRequest, skill_id: str, body: SkillUpdate) -> SkillObject:
    """Set a skill's default version."""
    await request.services.skills.store.set_default(request.project, skill_id, body.default_version)
    return await get_skill(request, skill_id)


async def delete_skill(request: ApiRequest, skill_id: str) -> DeletedObject:
    """Delete a skill and all of its versions."""
    await request.services.skills.delete_skill(request.project, skill_id)
    return DeletedObject(skill_id, "skill.deleted")


async def download_skill(request: ApiRequest, skill_id: str) -> Response:
    """Download a skill's default version as a zip."""
    return await download_skill_version(request, skill_id, None)


async def create_skill_version(request: ApiRequest, skill_id: str) -> SkillVersionObject:
    """Upload a new version of a skill."""
    await get_skill(request, skill_id)
    return await _store_upload(request, skill_id)


async def list_skill_versions(request: ApiRequest, skill_id: str, query: PageQuery) -> Page[SkillVersionObject]:
    """List a skill's versions."""
    return await request.services.skills.store.list_versions(request.project, skill_id, query)


async def get_skill_version(request: ApiRequest, skill_id: str, version: str | None) -> SkillVersionObject:
    """Get one version of a skill."""
    return await request.services.skills.store.get_version(request.project, skill_id, version)


async def delete_skill_version(request: ApiRequest, skill_id: str, version: str) -> DeletedSkillVersion:
    """Delete one version of a skill."""
    deleted_version = await request.services.skills.delete_version(request.project, skill_id, version)
    return DeletedSkillVersion(deleted_version.id, "skill.version.deleted", version=deleted_version.version)


async def download_skill_version(request: ApiRequest, skill_id: str, version: str | None) -> Response:
    """Download one version of a skill as a zip."""
    skill_version = await get_skill_version(request, skill_id, version)
    path = await request.services.skills.get_archive_path(skill_version)
    with translate_missing_skill():
        return build_download_response(await run_transfer(path.open, "rb"), f"{skill_version.name}.zip", ZIP_MEDIA_TYPE)


async def _store_upload(request: ApiRequest, skill_id: str | None) -> SkillVersionObject:
    if request.is_multipart:
        async with _FORM.read_form(request) as form:
            if files := [(upload.filename, upload.path) for upload in form.list_uploads()]:
                is_default = form.parse_fields().default
                return await request.services.uploads.store_skill(request.project, skill_id, files, is_default)
    raise ApiError(
        "No files arrived. Send a zip, or the skill's files, as multipart parts named 'files'. "
        "Some SDK versions drop a lone file: pass a list, as in files=[('skill.zip', data)].",
        param="files",
        code="missing_required_parameter",
    )


_LIST, _ONE = "/v1/skills", "/v1/skills/{skill_id}"

ROUTES = [
    ApiRoute("POST", _LIST, create_skill, SkillObject, form=_FORM),
    ApiRoute("GET", _LIST, list_skills, Page[SkillObject], query=PageQuery),
    ApiRoute("GET", _ONE, get_skill, SkillObject),
    ApiRoute("POST", _ONE, update_skill, SkillObject, body=SkillUpdate),
    ApiRoute("DELETE", _ONE, delete_skill, DeletedObject),
    ApiRoute("GET", _ONE + "/content", download_skill, ZIP_MEDIA_TYPE),
    ApiRoute("POST", _ONE + "/versions", create_skill_version, SkillVersionObject, form=_FORM),
    ApiRoute("GET", _ONE + "/versions", list_skill_versions, Page[SkillVersionObject], query=PageQuery),
    ApiRoute("GET", _ONE + "/versions/{version}", get_skill_version, SkillVersionObject),
    ApiRoute("DELETE", _ONE + "/versions/{version}", delete_skill_version, DeletedSkillVersion),
    ApiRoute("GET", _ONE + "/versions/{version}/content", download_skill_version, ZIP_MEDIA_TYPE),
]

"""`/v1/skills`."""

import io
import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import DeletedSkill, Skill
from openai.types.skills import DeletedSkillVersion, SkillVersion

from tests.skills.bundles import build_manifest, build_skill_zip
from tests.support.server import KEY, requires_sqlite
from tests.support.strict import validate_type

SKILL_ZIP = build_skill_zip(run=b"echo")


def list_archive_names(client, skill_id):
    return sorted(zipfile.ZipFile(io.BytesIO(client.skills.content.retrieve(skill_id).read())).namelist())


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (SKILL_ZIP, ["top/SKILL.md", "top/run"]),
        (("s.zip", SKILL_ZIP, "application/zip"), ["top/SKILL.md", "top/run"]),
        ([("anything", SKILL_ZIP, "application/octet-stream")], ["top/SKILL.md", "top/run"]),
        (
            [("s/SKILL.md", build_manifest()), ("s/bin/é.zip", SKILL_ZIP), ("s/.DS_Store", b"")],
            ["s/SKILL.md", "s/bin/é.zip"],
        ),
        ([("s\\SKILL.md", build_manifest()), ("s\\bin\\run", b"")], ["s/SKILL.md", "s/bin/run"]),
        ([("SKILL.md", build_manifest()), ("run", b"")], ["SKILL.md", "run"]),
        (("SKILL.md", build_manifest()), ["SKILL.md"]),
    ],
    ids=["bytes", "tuple", "list of one", "directory", "backslashes", "directories stripped", "manifest alone"],
)
def test_every_sdk_upload_form_is_accepted(client, files, names):
    skill = validate_type(Skill, client.skills.create(files=files))
    assert (skill.name, skill.description) == ("stamp", "Stamps things.")
    assert (skill.default_version, skill.latest_version) == ("1", "1")
    assert client.skills.retrieve(skill.id) == skill
    assert list_archive_names(client, skill.id) == names


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_directory_upload_is_accepted(server, client, tmp_path):
    (tmp_path / "m").write_bytes(build_manifest("curled"))
    parts = ["-F", "files[]=@m;filename=s/SKILL.md;type=text/markdown", "-F", "files[]=@m;filename=s/a/b.txt"]
    command = [
        "curl",
        "-sSf",
        "--noproxy",
        "*",
        "-H",
        f"Authorization: Bearer {KEY}",
        *parts,
        f"{server.url}/v1/skills",
    ]
    skill = Skill.model_validate_json(subprocess.check_output(command, cwd=tmp_path))
    assert list_archive_names(client, skill.id) == ["s/SKILL.md", "s/a/b.txt"]


def test_empty_body_error_suggests_list_form(server):
    reply = server.request("POST", "/v1/skills", {}, {"content-type": "application/json"})
    assert (reply.status, reply.json["error"]["param"]) == (400, "files")
    assert "files=[(" in reply.json["error"]["message"]


@pytest.mark.parametrize(
    ("files", "expected_error"),
    [
        ([("SKILL.md", build_manifest()), ("../x", b"")], "'../x' leads outside"),
        ([("a/SKILL.md", build_manifest()), ("b/SKILL.md", build_manifest())], "'a/SKILL.md', 'b/SKILL.md'"),
        ([("s.tar.gz", b"\x1f\x8b")], "no SKILL.md. It holds: 's.tar.gz'"),
        ([("s.zip", SKILL_ZIP[:-30])], "not a readable zip"),
    ],
)
def test_invalid_upload_is_rejected_and_stores_nothing(server, client, files, expected_error):
    initial_blobs = set(server.data_directory.glob("blobs/skills/*"))
    with pytest.raises(openai.BadRequestError) as raised:
        client.skills.create(files=files)
    assert expected_error in raised.value.body["message"]
    assert set(server.data_directory.glob("blobs/skills/*")) == initial_blobs


def test_oversized_upload_is_rejected_by_content_length(server):
    headers = {"content-type": "multipart/form-data; boundary=b", "content-length": str(2**30)}
    assert server.request("POST", "/v1/skills", None, headers).status == 413


def test_default_and_latest_versions_are_tracked(server, client):
    skills, versions = client.skills, client.skills.versions
    id = skills.create(files=[SKILL_ZIP]).id

    def get_state():
        skill = skills.retrieve(id)
        return skill.name, skill.default_version, skill.latest_version

    second = validate_type(SkillVersion, versions.create(id, files=[build_skill_zip("two")]))
    assert (second.version, second.skill_id, get_state()) == ("2", id, ("stamp", "1", "2"))
    assert versions.retrieve("2", skill_id=id) == versions.retrieve("latest", skill_id=id) == second
    versions.create(id, files=[third := build_skill_zip("three")], default=True)
    assert get_state() == ("three", "3", "3")
    assert skills.content.retrieve(id).read() == third
    first = versions.content.retrieve("1", skill_id=id)
    assert (first.read(), first.response.headers["content-type"]) == (SKILL_ZIP, "application/zip")
    assert [version.version for version in versions.list(id, limit=2)] == ["3", "2", "1"]

    with pytest.raises(openai.BadRequestError, match="default version"):
        versions.delete("3", skill_id=id)
    assert server.request("POST", f"/v1/skills/{id}", {"default_version": 1}).json["name"] == "stamp"
    assert skills.update(id, default_version="2").name == "two"
    assert validate_type(DeletedSkillVersion, versions.delete("3", skill_id=id)).version == "3"
    assert get_state() == ("two", "2", "2")
    assert versions.create(id, files=[SKILL_ZIP]).version == "4"
    for missing_version in ("3", "0", "x", "9" * 30):
        with pytest.raises(openai.NotFoundError, match="has no version"):
            skills.update(id, default_version=missing_version)

    for version in "142":
        versions.delete(version, skill_id=id)
    with pytest.raises(openai.NotFoundError):
        skills.retrieve(id)


def test_concurrent_versions_get_distinct_numbers(client):
    id = client.skills.create(files=[SKILL_ZIP]).id
    with ThreadPoolExecutor(6) as pool:
        created_versions = list(pool.map(lambda _: client.skills.versions.create(id, files=[SKILL_ZIP]), range(6)))
    assert sorted(version.version for version in created_versions) == list("234567")


@requires_sqlite
def test_skills_are_scoped_to_project(server, client):
    owner_client = server.create_client(server.create_key("skilled"))
    ids = [owner_client.skills.create(files=[SKILL_ZIP]).id for _ in range(3)]
    assert [skill.id for skill in owner_client.skills.list(limit=2, order="asc")] == ids
    references = [{"type": "skill_reference", "skill_id": ids[0]}]
    for send_request in (
        client.skills.retrieve,
        client.skills.delete,
        client.skills.content.retrieve,
        client.skills.versions.list,
        lambda id: client.skills.update(id, default_version="1"),
        lambda id: client.skills.versions.create(id, files=[SKILL_ZIP]),
        lambda id: client.skills.versions.delete("1", skill_id=id),
        lambda _: client.containers.create(name="c", skills=references),
    ):
        with pytest.raises(openai.NotFoundError):
            send_request(ids[0])
    blob = server.data_directory / "blobs/skills" / owner_client.skills.versions.retrieve("1", skill_id=ids[0]).id
    assert blob.exists()
    validate_type(DeletedSkill, owner_client.skills.delete(ids[0]))
    assert [skill.id for skill in owner_client.skills.list()] == ids[:0:-1]
    assert not blob.exists()

"""`workshed skills`."""

import json
import subprocess

from tests.skills.bundles import build_manifest, build_zip
from tests.support.server import WORKSHED
from workshed.cli.task import pack_skill
from workshed.skills.bundle import open_bundle


def run_skills_command(*arguments):
    return subprocess.run([*WORKSHED, "skills", *map(str, arguments)], capture_output=True, text=True)


def test_check_reports_warnings_and_errors_without_server(tmp_path):
    (tmp_path / "SKILL.md").write_bytes(build_manifest("loose", "Use for: bills"))
    result = run_skills_command("check", tmp_path, tmp_path / "absent")
    assert (result.returncode, result.stdout) == (1, f"{tmp_path}: ok, named 'loose'\n")
    assert "not valid YAML" in result.stderr and "absent' cannot be read" in result.stderr


def test_push_creates_skill_then_versions(server, client, tmp_path):
    server_flags = "--data-dir", server.data_directory, "--config", server.config
    (tmp_path / "SKILL.md").write_bytes(build_manifest("pushed"))
    [created] = json.loads(run_skills_command("push", tmp_path, "--json", *server_flags).stdout)
    assert (
        run_skills_command("push", tmp_path, *server_flags).stdout
        == f"{created['id']}  pushed  version 1 (unchanged)\n"
    )
    (tmp_path / "SKILL.md").write_bytes(build_manifest("pushed", "Better."))
    assert "version 2 (updated)" in run_skills_command("push", tmp_path, *server_flags).stdout
    rows = [line.split() for line in run_skills_command("list", *server_flags).stdout.splitlines()]
    assert [created["id"], "pushed", "2", "2", "Better."] in rows


def test_credentials_are_omitted_from_directory_and_reported_in_zip(tmp_path, capsys):
    (directory := tmp_path / "skill").mkdir()
    files = {"SKILL.md": build_manifest(), ".env": b"KEY=1", ".env.example": b"KEY="}
    for name, content in files.items():
        (directory / name).write_bytes(content)
    with open_bundle(pack_skill(directory)[0]) as bundle:
        assert set(bundle.files) == {"SKILL.md", ".env.example"}
    assert "'.env' may hold credentials, and is left out" in capsys.readouterr().err

    (tmp_path / "skill.zip").write_bytes(build_zip(files))
    assert pack_skill(tmp_path / "skill.zip")[0] == build_zip(files)
    assert "'.env' may hold credentials, and the model can read it" in capsys.readouterr().err

import json

from tests.skills.bundles import build_manifest


def test_same_skill_name_in_one_push_creates_version(cli, tmp_path):
    for directory in ("old", "new"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "SKILL.md").write_bytes(build_manifest("twice", f"The {directory} one."))

    first, second = json.loads(cli("skills", "push", "old", "new", "--json").stdout)

    assert (second["id"], second["default_version"]) == (first["id"], "2")


def test_keys_reports_unusable_data_directory(standalone_cli):
    standalone_cli.data_directory = "/proc/absent"

    assert "/proc/absent cannot be used" in standalone_cli("keys", "list", status=1).stderr

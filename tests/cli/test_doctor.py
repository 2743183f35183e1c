"""`workshed doctor`, and the diagnosis of a sandbox that cannot start."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from workshed.sandbox.backends.bubblewrap.diagnostics import diagnose_failure


def build_env_without_bubblewrap(directory):
    for program in ("rm", "chmod", "chown"):
        (directory / program).symlink_to(shutil.which(program))
    return {"PATH": str(directory)}


def test_doctor_verifies_isolation_and_labels_best_effort_limits(standalone_cli):
    with (standalone_cli.data_directory / "workshed.toml").open("a") as config:
        config.write("[sandbox]\ncgroups = false\n")

    report = json.loads(standalone_cli("doctor", "--json").stdout)

    statuses = {result["topic"]: result["verdict"] for result in report["findings"]}
    assert {topic for topic, status in statuses.items() if status != "ok"} == {"memory", "disk"}
    assert statuses["memory"] == "best effort"
    assert {"network", "files", "privileges", "processes", "user"} < set(statuses)
    assert not list(standalone_cli.data_directory.glob("doctor-*"))


def test_missing_bubblewrap_gives_install_instructions(standalone_cli, tmp_path):
    assert (
        "apt install bubblewrap"
        in standalone_cli("doctor", status=1, env=build_env_without_bubblewrap(tmp_path)).stdout
    )


def test_unwritable_cache_is_named(standalone_cli):
    (standalone_cli.data_directory / "workshed.toml").write_text('cache_dir = "/dev/null/cache"')

    assert "must be able to write in /dev/null/cache" in standalone_cli("doctor", status=1).stdout


@pytest.mark.parametrize(
    ("error_text", "files", "platform", "expected_remediation"),
    [
        (
            "uid map: Permission denied",
            {"proc/sys/kernel/apparmor_restrict_unprivileged_userns": 1},
            "linux",
            "bwrap-us",
        ),
        ("Can't mount proc", {".dockerenv": ""}, "linux", "systempaths=unconfined"),
        (
            "No permissions to create a new namespace",
            {"proc/sys/kernel/unprivileged_userns_clone": 0},
            "linux",
            "userns_clone=1",
        ),
        (
            "Creating new namespace failed: No space left",
            {"proc/sys/user/max_user_namespaces": 0},
            "linux",
            "max_user_namespaces=16384",
        ),
        ("Unknown option --disable-userns", {}, "linux", "0.8 or later"),
        ("Bubblewrap is not installed.", {}, "darwin", "Colima"),
    ],
)
def test_each_cause_gets_its_remediation(tmp_path, error_text, files, platform, expected_remediation):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")

    assert expected_remediation in diagnose_failure(error_text, tmp_path, platform).message


@pytest.mark.parametrize(
    "stderr_text",
    ["bwrap: Can't mkdir parents for /opt/python/3.15: Read-only file system", "Could not find platform libraries"],
)
def test_unidentified_cause_is_reported_without_advice(tmp_path, stderr_text):
    (tmp_path / ".dockerenv").touch()

    assert diagnose_failure(stderr_text, tmp_path, "linux").message.endswith(stderr_text)


def test_silent_bubblewrap_exit_is_reported_with_its_status(standalone_cli):
    with tempfile.TemporaryDirectory() as directory:
        (program := Path(directory, "bwrap")).write_text("#!/bin/sh\nexit 7\n")
        for path in (program, program.parent):
            path.chmod(0o755)

        report = json.loads(
            standalone_cli("doctor", "--json", status=1, env={"PATH": f"{directory}:/usr/bin:/bin"}).stdout
        )

    assert report["findings"][-1]["detail"].endswith("Bubblewrap exited with status 7.")

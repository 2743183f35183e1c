"""Which paths `--dir` sends."""

import os
import subprocess

import pytest

from tests.cli.test_directory import write_files
from workshed.cli.changes import Omissions
from workshed.cli.directory.selection import PathFilter, is_git_directory_name
from workshed.cli.directory.upload import select_paths

PATHS = ["a.log", "a.py", "keep.log", "d/a.log", "d/a.py", "d/keep.log", "d/e/a.log", "d/e/a.py", "d/d/a.py", "e", "#a"]


def select_files(root):
    return {path for path in select_paths(root, PathFilter(root), Omissions()) if not path.endswith("/")}


def run_git(root, *arguments):
    return subprocess.check_output(["git", "-C", root, *arguments], text=True)


@pytest.fixture(autouse=True)
def isolate_git(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)


@pytest.mark.parametrize(
    ("outer_rules", "inner_rules"),
    [
        ("*.log\n!keep.log", "keep.log"),
        ("\ufeff*.log \r\n/a.py\r\n", "!a.log\n/a.py"),
        ("d/\n!d/a.py", "!*"),
        ("e/\n\\#a\n[\n!\n\\", ""),
        ("*\n!*/\n!*.py", ""),
        ("*.log", "!e/"),
        ("*.log\n!d", ""),
        ("d/*\n!d/e/", ""),
        ("d/**\n!d/a.py", ""),
        ("d", ""),
        ("e", "!e"),
        ("**/e/**\n!a.py", "**/"),
    ],
)
def test_ignore_rules_match_git_even_without_it(tmp_path, monkeypatch, outer_rules, inner_rules):
    write_files(tmp_path, dict.fromkeys(PATHS, "") | {".gitignore": outer_rules, "d/.gitignore": inner_rules})
    run_git(tmp_path, "init", "-q")
    expected_paths = set(run_git(tmp_path, "ls-files", "--others", "--exclude-standard").split())
    monkeypatch.setenv("PATH", "")

    assert select_files(tmp_path) == expected_paths


def test_subdirectory_gets_tracked_files_and_rules_of_its_repository(tmp_path):
    run_git(tmp_path, "init", "-q")
    names = [
        "a.log",
        "a.tmp",
        "a.bak",
        "tracked.log",
        "venv/tracked.py",
        "venv/other.py",
        "env/pyvenv.cfg",
        "env/bin/a",
    ]
    write_files(tmp_path / "d", dict.fromkeys([*names, "state/users.lock", "state/api-key"], ""))
    write_files(tmp_path, {".gitignore": "*.log\nout/", ".git/info/exclude": "*.tmp", "out/a.log": ""})
    (global_rules := tmp_path / "global").write_text("*.bak")
    run_git(tmp_path, "config", "core.excludesFile", global_rules)
    run_git(tmp_path, "add", "-f", "d/tracked.log", "d/venv/tracked.py")
    os.mkfifo(tmp_path / "d/pipe")

    assert select_files(tmp_path / "d") == {"tracked.log", "venv/tracked.py"}
    assert select_files(tmp_path / "out") == {"a.log"}


def test_spellings_of_git_directory_are_detected():
    assert all(map(is_git_directory_name, [".git", ".GIT", ".git. ", "GIT~1", ".g\u200cit", ".git::$INDEX_ALLOCATION"]))
    assert not any(map(is_git_directory_name, [".github", ".gitignore", "git", "a.git"]))

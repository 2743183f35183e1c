"""The workspace is untrusted: commands can put anything in it, and change it between a scan and a read."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workshed.containers.files import workspace as workspace_module
from workshed.containers.files.workspace import Workspace, sanitize_filename


@pytest.fixture
def data_directory(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_text("the host's")
    (tmp_path / "data/directory").mkdir(parents=True)
    (tmp_path / "data/directory/file").write_text("the container's")
    return tmp_path / "data"


@pytest.fixture
def workspace(data_directory):
    return Workspace(data_directory, None)


def add_file(workspace, source, filename):
    staging_path = source.with_name(f"staged-{filename}")
    workspace.stage_file(source, staging_path)
    return workspace.link_file(staging_path, workspace.find_free_name(filename, ()))


@pytest.mark.parametrize("replacement", ["file for link", "directory for link", "file for fifo", "file for directory"])
def test_path_replaced_after_scan_is_not_read(data_directory, workspace, replacement):
    file = data_directory / "directory/file"
    file.unlink()
    if replacement == "file for link":
        file.symlink_to(data_directory.parent / "outside/file")
    elif replacement == "directory for link":
        file.parent.rmdir()
        file.parent.symlink_to(data_directory.parent / "outside")
    else:
        (os.mkfifo if replacement == "file for fifo" else os.mkdir)(file)
    with pytest.raises(OSError):
        workspace.open_file("directory/file")
    workspace.remove_file("directory/file")
    assert (data_directory.parent / "outside/file").exists()


def test_upload_is_not_written_through_symlink(data_directory, workspace, tmp_path):
    (data_directory / "a.txt").symlink_to("../outside/file")
    (data_directory / "a-2.txt").symlink_to("../outside/new")
    (tmp_path / "upload").write_text("uploaded")
    assert add_file(workspace, tmp_path / "upload", "a.txt")[0] == "a-3.txt"
    assert [file.read_text() for file in (tmp_path / "outside").iterdir()] == ["the host's"]


def test_unreadable_directories_do_not_break_upload(data_directory, workspace, tmp_path):
    (tmp_path / "upload").touch()
    (data_directory / "directory").chmod(0)
    data_directory.chmod(0)
    assert add_file(workspace, tmp_path / "upload", "new")[0] == "new"
    (data_directory / "directory").chmod(0o700)


@pytest.mark.parametrize(
    "name", ["Q3 sales (final).csv", "v1.2 of the yearly report", ".env", "-rf", "报告.XLSX", "a."]
)
def test_valid_filename_is_unchanged(name):
    assert sanitize_filename(name) == name


@given(st.text() | st.text("./\\\0a😀", min_size=0, max_size=300) | st.text("😀.", min_size=70))
def test_sanitized_filename_is_one_safe_path_component(name):
    sanitized = sanitize_filename(name)
    assert sanitized not in ("", ".", "..")
    assert not set(sanitized) & set("/\0\n")
    assert len(sanitized.encode()) <= workspace_module.MAX_NAME_BYTES

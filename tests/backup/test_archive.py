"""Backup and restore of a data directory whose server is stopped, with no server process."""

import io
import os
import shutil
import sqlite3
import stat
import subprocess
import tarfile
from compression import zstd
from contextlib import closing
from pathlib import Path

import pytest

from workshed.backup.create import create_backup
from workshed.backup.format import BackupError
from workshed.backup.restore import restore_backup
from workshed.backup.writer import ArchiveWriter
from workshed.containers.files.paths import ContainerPaths
from workshed.server.storage import open_engine
from workshed.settings import Settings
from workshed.store.files import files

# The paths are longer than PATH_MAX.
DEPTH, DEEP_NAME = 150, "deep" * 10


@pytest.fixture
def workspace(tmp_path):
    (path := tmp_path / "source/containers/cntr_a/data").mkdir(parents=True)
    open_engine(tmp_path / "source/workshed.db").dispose()
    yield path
    # pytest's own clean-up cannot remove locked or deep trees.
    ContainerPaths(tmp_path, None).remove_directories()


def create_archive(tmp_path):
    create_backup(Settings(data_dir=tmp_path / "source"), tmp_path / "backup.tar.zst", pytest.fail)
    return tmp_path / "backup.tar.zst"


def restore_archive(tmp_path, archive_path):
    restore_backup(Settings(data_dir=tmp_path / "restored"), archive_path)
    return tmp_path / "restored"


def open_deepest_directory(root, is_created=False):
    descriptor = os.open(root, os.O_RDONLY)
    for _ in range(DEPTH):
        if is_created:
            os.mkdir(DEEP_NAME, dir_fd=descriptor)
        parent, descriptor = descriptor, os.open(DEEP_NAME, os.O_RDONLY, dir_fd=descriptor)
        os.close(parent)
    return descriptor


def get_metadata(directory):
    statuses = {path.name: path.lstat() for path in directory.iterdir() if not path.is_fifo()}
    return {name: (status.st_mode & ~stat.S_ISUID, status.st_mtime_ns) for name, status in statuses.items()}


def test_hostile_workspace_is_restored_exactly(tmp_path, workspace):
    (tmp_path / "host-file").write_text("not for the archive")
    (workspace / "link").symlink_to(tmp_path / "host-file")
    (workspace / "root-link").symlink_to("/")
    os.mkfifo(workspace / "pipe")
    (workspace / os.fsdecode(b"\xff\n name")).write_text("odd")
    with (workspace / "sparse").open("wb") as file:
        file.seek(2**39)
        file.write(b"middle")
        file.truncate(2**40)
    (workspace / "setuid").write_text("program")
    (workspace / "setuid").chmod(0o4755)
    os.utime(workspace / "setuid", ns=(0, -1_000_000_001))
    for name, mode in (("locked", 0), ("unsearchable", 0o400)):
        (workspace / name).mkdir()
        (workspace / name / "file").write_text(name)
        (workspace / name / "file").chmod(0)
        (workspace / name).chmod(mode)
    (workspace / "shared").write_text("one inode")
    os.link(
        workspace / "shared", "shared", dst_dir_fd=(deepest_fd := open_deepest_directory(workspace, is_created=True))
    )
    os.close(deepest_fd)
    expected_metadata = get_metadata(workspace)

    archive_path = create_archive(tmp_path)
    restored = restore_archive(tmp_path, archive_path) / "containers/cntr_a/data"

    assert get_metadata(restored) == get_metadata(workspace) == expected_metadata
    assert b"not for the archive" not in zstd.decompress(archive_path.read_bytes())
    assert (restored / "link").readlink() == tmp_path / "host-file"
    assert stat.S_IMODE((restored / "setuid").stat().st_mode) == 0o755
    with (restored / "sparse").open("rb") as file:
        assert os.pread(file.fileno(), 8, 2**39 - 1) == b"\0middle\0"
        assert (status := os.fstat(file.fileno())).st_size == 2**40 and status.st_blocks < 1000
    for name in ("locked", "unsearchable"):
        (restored / name).chmod(0o700)
        (restored / name / "file").chmod(0o400)
        assert (restored / name / "file").read_text() == name
    deep_status = os.stat("shared", dir_fd=(deepest_fd := open_deepest_directory(restored)))
    os.close(deepest_fd)
    assert os.path.samestat(deep_status, (restored / "shared").stat()) and deep_status.st_nlink == 2


def test_sparse_file_with_size_header_is_restored(tmp_path, workspace, monkeypatch):
    """A member has this header if it contains over 8 GiB of data."""
    write_header = ArchiveWriter._write_header

    def write_header_with_size(writer, member):
        member.pax_headers |= {"size": str(member.size)}
        write_header(writer, member)

    monkeypatch.setattr(ArchiveWriter, "_write_header", write_header_with_size)
    (workspace / "sparse").write_bytes(b"start")
    os.truncate(workspace / "sparse", 2**20)
    restored = restore_archive(tmp_path, create_archive(tmp_path)) / "containers/cntr_a/data"
    assert (restored / "sparse").read_bytes() == b"start".ljust(2**20, b"\0")


def test_archive_is_private_omits_caches_and_opens_with_tar(tmp_path, workspace):
    for name in ("cache/models/weights", "skills/unpacked", "blobs/.drafts/partial", "blobs/files/a", "secret-key"):
        (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
    archive_path = create_archive(tmp_path)
    assert stat.S_IMODE(archive_path.stat().st_mode) == 0o600
    listing = subprocess.check_output(["tar", "-t"], input=zstd.decompress(archive_path.read_bytes())).decode().split()
    assert {name for name in listing if name[-1] != "/"} == {
        "manifest.json",
        "workshed.db",
        "secret-key",
        "blobs/files/a",
    }


def test_failed_backup_leaves_previous_archive_and_no_partial_file(tmp_path, workspace):
    expected_bytes = create_archive(tmp_path).read_bytes()
    (tmp_path / "source/blobs").write_text("not a directory")
    with pytest.raises(NotADirectoryError):
        create_archive(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["backup.tar.zst", "source"]
    assert (tmp_path / "backup.tar.zst").read_bytes() == expected_bytes


def build_archive(*members, schema="0001"):
    """Each member is a name, a type and a link target."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        (manifest := tarfile.TarInfo("manifest.json")).size = len(content := b'{"schema": "%b"}' % schema.encode())
        archive.addfile(manifest, io.BytesIO(content))
        for name, member_type, link_target in (("workshed.db", tarfile.REGTYPE, ""), *members):
            member = tarfile.TarInfo(name)
            member.type, member.linkname = member_type, link_target
            archive.addfile(member)
    return zstd.compress(buffer.getvalue())


def test_damaged_archive_is_refused_before_any_write(tmp_path, workspace):
    (workspace / "random").write_bytes(os.urandom(300_000))
    intact_bytes = create_archive(tmp_path).read_bytes()
    blobs_member = "blobs", tarfile.DIRTYPE, ""
    for content in (
        b"",
        intact_bytes[:100_000],
        intact_bytes[:-1],
        intact_bytes[:100_000] + bytes([intact_bytes[100_000] ^ 1]) + intact_bytes[100_001:],
        zstd.compress(b"not a tar" * 1000),
        build_archive(("../escaped", tarfile.REGTYPE, "")),
        build_archive(blobs_member, ("blobs/..", tarfile.DIRTYPE, "")),
        build_archive(
            blobs_member, ("blobs/link", tarfile.SYMTYPE, str(tmp_path)), ("blobs/link/file", tarfile.REGTYPE, "")
        ),
        build_archive(blobs_member, ("blobs/device", tarfile.CHRTYPE, "")),
        build_archive(schema="9999"),
    ):
        (tmp_path / "damaged").write_bytes(content)
        with pytest.raises(BackupError, match=r"is damaged|newer Workshed"):
            restore_archive(tmp_path, tmp_path / "damaged")
        assert not (tmp_path / "restored").exists()


def test_restore_clears_retention_marks(tmp_path, workspace):
    row = {"id": "file-a", "project": "p", "filename": "a", "purpose": "user_data", "bytes": 1, "created_at": 0}
    with (engine := open_engine(tmp_path / "source/workshed.db")).begin() as connection:
        connection.execute(files.insert().values(**row, marked_at=1))
    engine.dispose()
    with closing(sqlite3.connect(restore_archive(tmp_path, create_archive(tmp_path)) / "workshed.db")) as restored:
        assert restored.execute("SELECT id, marked_at FROM files").fetchall() == [("file-a", None)]


def test_restore_overwrites_nothing(tmp_path, workspace):
    (tmp_path / "source/workshed.toml").write_text("# archived")
    archive_path = create_archive(tmp_path)
    (restored := tmp_path / "restored").mkdir()
    (restored / "workshed.toml").write_text("# local")
    (restored / "blobs").mkdir()
    with pytest.raises(BackupError, match="not empty: it has blobs"):
        restore_archive(tmp_path, archive_path)
    shutil.rmtree(restored / "blobs")
    restore_archive(tmp_path, archive_path)
    assert (restored / "workshed.toml").read_text() == "# local"
    with pytest.raises(BackupError, match="among the files to be backed up"):
        create_backup(Settings(data_dir=restored), restored / "workshed.db", pytest.fail)


@pytest.mark.parametrize("shared_state", [{"database": "postgresql://db.test/name"}, {"blobs": "s3://bucket"}])
def test_shared_state_is_refused(tmp_path, shared_state):
    settings = Settings(data_dir=tmp_path, **shared_state)
    with pytest.raises(BackupError, match="their own tools"):
        create_backup(settings, tmp_path / "backup", pytest.fail)
    with pytest.raises(BackupError, match="their own tools"):
        restore_backup(settings, tmp_path / "backup")


@pytest.mark.parametrize(("path", "message"), [("-", "standard output"), ("missing/a", "is not a writable")])
def test_unusable_destination_is_refused(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "workshed.db").touch()
    with pytest.raises(BackupError, match=message):
        create_backup(Settings(data_dir=tmp_path), Path(path), print)


def test_pipe_is_not_reported_as_damaged(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BackupError, match="is a pipe"):
        restore_backup(Settings(data_dir=tmp_path / "new"), tmp_path / "pipe")

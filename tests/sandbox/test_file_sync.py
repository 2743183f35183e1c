"""The stream that synchronises a pod's directories with the server's."""

import io
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workshed.sandbox.guest.common import file_sync
from workshed.sandbox.guest.common.change_tracker import ChangeTracker
from workshed.sandbox.guest.common.file_sync import (
    DELETE,
    END,
    ENTER,
    FILE,
    HEADER,
    LINK,
    SyncError,
    SyncReceiver,
    SyncRoot,
    SyncSender,
)

CHANGE_TRACKER = ChangeTracker()


class SyncPeer:
    """One end of the stream, with its own directory."""

    def __init__(self, path):
        path.mkdir()
        self.path = path
        self.root = SyncRoot("0", str(path))

    def send_changes(self):
        stream = io.BytesIO()
        SyncSender(stream, CHANGE_TRACKER).send([self.root])
        return stream.getvalue()

    def send_all(self):
        self.root = SyncRoot("0", str(self.path))
        return self.send_changes()

    def receive_records(self, records, **limits):
        SyncReceiver(io.BytesIO(records + END), **limits).receive([self.root])

    def read_contents(self):
        def describe_entry(path):
            status = path.lstat()
            if path.is_symlink():
                return os.readlink(path)
            return (status.st_mode, status.st_mtime_ns, path.read_bytes()) if path.is_file() else status.st_mode

        paths = (
            Path(parent, name) for parent, directories, files in os.walk(self.path) for name in directories + files
        )
        return {path.relative_to(self.path): describe_entry(path) for path in paths}


@pytest.fixture
def pod(tmp_path):
    return SyncPeer(tmp_path / "pod")


@pytest.fixture
def server(tmp_path):
    return SyncPeer(tmp_path / "server")


def pack_record(kind, name, content=b"", mode=0o644):
    return HEADER.pack(kind, len(name), mode, 0, len(content)) + name + content


def wrap_in_root(*records):
    return pack_record(ENTER, b"0") + b"".join(records) + END


def remove_path(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


EDITS = {
    "write": lambda path: path.write_bytes(os.urandom(3)),
    "directory": lambda path: (remove_path(path), path.mkdir(parents=True)),
    "link": lambda path: (remove_path(path), path.symlink_to("no/where")),
    "remove": remove_path,
    "mode": lambda path: path.chmod(0o750),
    "move": lambda path: path.rename(path.with_name("b")),
}
PATHS = st.lists(st.sampled_from(["a", "b", os.fsdecode(b"\xff \n")]), min_size=1, max_size=2).map("/".join)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.lists(st.tuples(st.sampled_from(list(EDITS)), PATHS))), max_size=5))
def test_both_sides_match_after_each_exchange_and_nothing_is_echoed(exchanges):
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_sync, "MAX_UNWATCHED_ENTRIES", 1)
        peers = SyncPeer(Path(directory, "one")), SyncPeer(Path(directory, "other"))
        for source_index, edits in exchanges:
            source, target = peers[source_index], peers[not source_index]
            for edit, path in edits:
                with suppress(OSError):
                    EDITS[edit](source.path / path)
            target.receive_records(source.send_changes())
            assert target.read_contents() == source.read_contents()
            assert target.send_changes() == source.send_changes() == b""


def test_large_tree_is_scanned_only_after_a_change(pod, server, monkeypatch):
    (pod.path / "deep/er").mkdir(parents=True)
    for index in range(file_sync.MAX_UNWATCHED_ENTRIES):
        (pod.path / f"deep/er/{index}").touch()
    server.receive_records(pod.send_changes())
    pod.send_changes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", None)
        assert pod.send_changes() == b""
    (pod.path / "deep/er/7").write_text("new")
    server.receive_records(pod.send_changes())
    assert (server.path / "deep/er/7").read_text() == "new"


def test_symlinks_are_created_but_never_followed(pod, server, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "kept").write_text("private")
    file_link, directory_link = (
        pack_record(LINK, b"f", bytes(outside / "kept")),
        pack_record(LINK, b"d", bytes(outside)),
    )

    server.receive_records(wrap_in_root(file_link, directory_link))
    assert os.readlink(server.path / "d") == str(outside)
    assert b"private" not in server.send_all()

    writes_through_link = (
        pack_record(ENTER, b"d") + pack_record(DELETE, b"kept") + pack_record(FILE, b"new", b"x") + END
    )
    server.receive_records(
        wrap_in_root(pack_record(FILE, b"f", b"x"), writes_through_link, directory_link, pack_record(DELETE, b"d"))
    )
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "private"}


@pytest.mark.parametrize(
    "records",
    [
        *(wrap_in_root(pack_record(FILE, name, b"x")) for name in (b"", b".", b"../x", b"/x", b"a\0b")),
        wrap_in_root(pack_record(ENTER, b"..") + END),
        wrap_in_root(pack_record(LINK, b"a", b"x" * 5000)),
        wrap_in_root(pack_record(9, b"a")),
        wrap_in_root(pack_record(ENTER, b"a") * 100),
        pack_record(ENTER, b"1") + END,
        pack_record(FILE, b"0"),
    ],
)
def test_malformed_stream_is_rejected(server, records):
    with pytest.raises(SyncError):
        server.receive_records(records)


@given(st.lists(st.binary(max_size=8) | st.builds(pack_record, st.integers(0, 5), st.binary(max_size=2), st.binary())))
@settings(max_examples=60)
def test_any_stream_raises_only_sync_errors_and_stays_in_the_root(parts):
    with tempfile.TemporaryDirectory() as directory:
        with suppress(SyncError, ConnectionResetError):
            SyncPeer(Path(directory, "server")).receive_records(wrap_in_root(*parts), max_bytes=10_000)
        assert os.listdir(directory) == ["server"]


def test_bytes_and_entries_are_limited(server):
    with pytest.raises(SyncError, match="more than 1 MiB"):
        server.receive_records(wrap_in_root(HEADER.pack(FILE, 1, 0, 0, 2**40) + b"a"), max_bytes=2**20)
    server.receive_records(wrap_in_root(pack_record(FILE, b"a"), pack_record(FILE, b"b")), max_entries=2)
    with pytest.raises(SyncError, match="more than 2 of them"):
        server.receive_records(wrap_in_root(pack_record(FILE, b"c")), max_entries=2)


def test_truncated_transfer_keeps_the_old_file(server):
    (server.path / "a").write_text("old")
    with pytest.raises(ConnectionResetError):
        server.receive_records(wrap_in_root(pack_record(FILE, b"a", b"x" * 1000))[:500])
    assert {path.name: path.read_text() for path in server.path.iterdir()} == {"a": "old"}


def test_special_files_and_modes_are_sanitized(pod, server):
    os.mkfifo(pod.path / "pipe")
    with open(pod.path / "sparse", "wb") as file:
        file.truncate(2**22)
    server.receive_records(
        pod.send_changes()
        + wrap_in_root(pack_record(FILE, b"setuid", mode=0o6755), pack_record(FILE, b"locked", mode=0))
    )
    statuses = {path.name: path.stat() for path in server.path.iterdir()}
    assert statuses.keys() == {"sparse", "setuid", "locked"}
    assert (statuses["sparse"].st_size, statuses["sparse"].st_blocks) == (2**22, 0)
    assert (stat.S_IMODE(statuses["setuid"].st_mode), stat.S_IMODE(statuses["locked"].st_mode)) == (0o755, 0o400)

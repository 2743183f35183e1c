"""What a capture preserves, what it costs, and the changes that are hard to detect."""

import asyncio
import itertools
import mmap
import os
import random
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.backup.test_archive import open_deepest_directory
from tests.snapshots.support import describe_tree, open_harness
from workshed.containers.files.paths import ContainerPaths
from workshed.snapshots import change_cache, scanner, working_copy
from workshed.snapshots.filesystem import MAX_OPEN_DEPTH
from workshed.snapshots.manifest import EXTENTS
from workshed.store.snapshot_objects import EMPTY, snapshot_objects
from workshed.store.snapshot_packs import snapshot_packs
from workshed.wire.errors import ApiError

MIB = 2**20


@pytest.fixture
def read_names(monkeypatch):
    """The names of the files and directories that scans have opened."""
    names, open_entry = [], scanner.open_entry

    def record_name(name, parent_descriptor):
        names.append(os.fsdecode(name))
        return open_entry(name, parent_descriptor)

    monkeypatch.setattr(scanner, "open_entry", record_name)
    return names


async def read_file(harness, snapshot, path):
    entry = await harness.reader.find_entry(snapshot, path)
    return b"".join([part async for part in harness.reader.read_file(entry.digest)])


async def wait_for_next_tick():
    await asyncio.sleep(0.02)


async def test_empty_or_unchanged_directories_cause_no_write(harness, monkeypatch):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    with monkeypatch.context() as patch:
        patch.setattr(harness.database, "_submit", None)
        assert await copy.capture() == EMPTY
    (data / "a").write_text("a")
    snapshot = await copy.capture()
    assert await harness.list_rows(snapshot_packs) == []
    monkeypatch.setattr(harness.database, "_submit", None)
    (data / "a").open("a").close()
    assert await copy.capture() == snapshot
    monkeypatch.setattr(working_copy, "run_steps", None)
    assert await copy.capture() == snapshot


async def test_capture_opens_only_what_changed_also_after_reopening_and_restoring(harness, read_names):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    for name in ("x", "y"):
        (data / name).mkdir()
        (data / name / "large").write_bytes(os.urandom(MIB))
    await wait_for_next_tick()
    await copy.capture()
    (data / "x/small").write_text("changed")
    await wait_for_next_tick()
    read_names.clear()
    snapshot = await copy.capture()
    assert read_names == ["data", "x", "small", "home"]

    await copy.close()
    clone, _ = harness.open_working_copy("cntr_b")
    await clone.restore(snapshot, None)
    for other in (clone, harness.open_working_copy("cntr_a")[0]):
        read_names.clear()
        assert await other.capture() == snapshot
        assert read_names == ["data", "x", "y", "home"]


async def test_edit_and_insertion_in_large_file_store_little(harness):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    content = random.Random(0).randbytes(6 * MIB)
    (data / "raw").write_bytes(content)
    with closing(sqlite3.connect(data / "db", autocommit=True)) as database:
        database.execute("CREATE TABLE t AS SELECT randomblob(1000) AS v FROM json_each(?)", [str([0] * 4000)])
        await copy.capture()
        stored_bytes = await harness.count_stored_bytes()
        database.execute("UPDATE t SET v = randomblob(1000) WHERE rowid = 2000")
    (data / "raw").write_bytes(content := content[:MIB] + b"inserted" + content[MIB:])
    snapshot = await copy.capture()
    assert await harness.count_stored_bytes() - stored_bytes < 1.5 * MIB
    assert await read_file(harness, snapshot, "data/raw") == content
    assert len(await harness.list_rows(snapshot_packs)) <= 2


async def test_holes_stay_holes(harness):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    with (data / "sparse").open("wb") as file:
        file.seek(2**35)
        file.write(b"middle")
        file.truncate(2**36)
    snapshot = await copy.capture()
    assert await harness.count_stored_bytes() < 10_000
    clone, clone_data = harness.open_working_copy("cntr_b")
    await clone.restore(snapshot, None)
    with (clone_data / "sparse").open("rb") as file:
        status = os.fstat(file.fileno())
        assert (status.st_size, os.pread(file.fileno(), 6, 2**35)) == (2**36, b"middle")
        assert status.st_blocks < 100


async def test_locked_deep_and_special_entries(harness, tmp_path):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (tmp_path / "outside").write_text("not in the workspace")
    (data / "link").symlink_to(tmp_path / "outside")
    os.mkfifo(data / "pipe")
    (data / "locked/unsearchable").mkdir(parents=True)
    (data / "locked/unsearchable/unreadable").write_text("hidden")
    (data / "setuid").touch()
    modes = {"locked/unsearchable/unreadable": 0, "locked/unsearchable": 0o400, "locked": 0, "setuid": 0o4755}
    for path, mode in modes.items():
        (data / path).chmod(mode)
    descriptor = open_deepest_directory(data, is_created=True)
    os.symlink("deepest", "link", dir_fd=descriptor)
    os.close(descriptor)
    try:
        snapshot = await copy.capture()
        assert await read_file(harness, snapshot, "data/locked/unsearchable/unreadable") == b"hidden"
        assert await harness.reader.find_entry(snapshot, "data/pipe") is None
        assert all(b"not in the" not in row.content for row in await harness.list_rows(snapshot_objects))
        clone, clone_data = harness.open_working_copy("cntr_b")
        uid = os.geteuid() or 12345
        await clone.restore(snapshot, None if os.geteuid() else uid)
        assert await clone.capture() == snapshot
        assert (clone_data / "setuid").stat().st_mode & 0o7777 == 0o755
        assert {path.lstat().st_uid for path in [clone_data, *clone_data.iterdir()]} == {uid}
        assert (tmp_path / "outside").stat().st_uid == os.geteuid()
        for directory in (data, clone_data):
            assert (directory / "locked").stat().st_mode & 0o777 == 0
        descriptor = open_deepest_directory(clone_data)
        assert os.readlink("link", dir_fd=descriptor) == "deepest"
        os.close(descriptor)
    finally:
        for name in ("cntr_a", "cntr_b"):
            ContainerPaths(tmp_path / name, None).remove_directories()


async def test_swapped_directories_with_equal_metadata_are_read_again(harness):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    for name in "ab":
        (data / name).mkdir()
        (data / name / "file").write_text(name)
        os.utime(data / name / "file", (1, 1))
    await wait_for_next_tick()
    await copy.capture()
    for source, target in ("ac", "ba", "cb"):
        (data / source).rename(data / target)
    assert await read_file(harness, await copy.capture(), "data/a/file") == b"b"


async def test_writes_to_a_mapping_are_captured(harness):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "mapped").write_bytes(b"0" * 4096)
    await copy.capture()
    with (data / "mapped").open("r+b") as file:
        with mmap.mmap(file.fileno(), 0) as mapping:
            # Only the first write sets the file's times, and none raises an event.
            for digit in b"12":
                mapping[0] = digit
                await wait_for_next_tick()
                snapshot = await copy.capture(list_process_ids=lambda: [os.getpid()])
                assert (await read_file(harness, snapshot, "data/mapped"))[0] == digit
            mapping[0] = ord("3")
        snapshot = await copy.capture(list_process_ids=lambda: [os.getpid()])
        assert (await read_file(harness, snapshot, "data/mapped"))[0] == ord("3")


@pytest.mark.parametrize("failure", ["overflow", "watch limit"])
async def test_changes_are_found_without_inotify(harness, monkeypatch, failure):
    if failure == "watch limit":
        monkeypatch.setattr(change_cache, "MAX_WATCHED_DIRECTORIES", 1)
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "directory").mkdir()
    for text in ("1", "2", "3"):
        (data / "directory/file").write_text(text)
        if failure == "overflow" and text != "1":
            # The kernel drops the events, and reports the watch -1.
            tracker = change_cache._change_tracker
            list(tracker._read_triggered_watches())
            monkeypatch.setattr(tracker, "_read_triggered_watches", lambda watches=iter([-1]): watches)  # noqa: B008
        assert await read_file(harness, await copy.capture(), "data/directory/file") == text.encode()
        if failure == "overflow":
            monkeypatch.undo()


async def test_file_that_changes_while_it_is_read_is_read_again(harness, monkeypatch):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "file").write_text("before")
    encode_file, new_texts = scanner.encode_file, ["after the change"]

    def change_and_encode(*arguments):
        if new_texts:
            (data / "file").write_text(new_texts.pop())
        return encode_file(*arguments)

    monkeypatch.setattr(scanner, "encode_file", change_and_encode)
    assert await read_file(harness, await copy.capture(), "data/file") == b"after the change"


async def test_directory_that_is_moved_during_a_deep_scan_restarts_it(harness, monkeypatch):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (deepest := data.joinpath(*"d" * (MAX_OPEN_DEPTH + 3))).mkdir(parents=True)
    (deepest / "file").write_text("text")
    encode_file = scanner.encode_file

    def move_and_encode(*arguments):
        if deepest.exists():
            deepest.rename(data / "moved")
        return encode_file(*arguments)

    monkeypatch.setattr(scanner, "encode_file", move_and_encode)
    assert await harness.restore_tree(await copy.capture()) == describe_tree(data.parent)


async def test_scan_lists_the_files_without_storing_them(harness):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "old").write_text("old")
    await wait_for_next_tick()
    await copy.capture()
    (data / "new").write_text("newer")
    stored_bytes = await harness.count_stored_bytes()
    reader, snapshot = await copy.scan()
    entries = [(path, entry.size_bytes, entry.is_stored) async for path, entry in reader.walk(snapshot, "data")]
    assert entries == [("data/new", 5, False), ("data/old", 3, True)]
    assert await harness.count_stored_bytes() == stored_bytes
    assert await read_file(harness, await copy.capture(), "data/new") == b"newer"


async def test_cancellation_leaks_no_descriptor_and_no_data(harness):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    for index in range(300):
        (data / str(index)).write_bytes(os.urandom(1000))

    async def cancel_until_complete(start):
        for attempt in range(100):
            try:
                return await asyncio.wait_for(start(attempt), 0.001 * 1.6**attempt)
            except TimeoutError:
                continue
        raise TimeoutError

    snapshot = await cancel_until_complete(lambda _: copy.capture())
    await cancel_until_complete(lambda attempt: harness.open_working_copy(f"cntr_{attempt}")[0].restore(snapshot, None))
    targets = [os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()]
    assert [target for target in targets if "cntr_" in target] == []
    assert await harness.restore_tree(snapshot) == describe_tree(data.parent)
    await harness.store.sweep()
    await harness.check_invariants()


@pytest.mark.parametrize(
    "command",
    [
        "ln a/file link; echo new > link; rm link",
        "ln a/file link; echo new > link; mv link moved; sed -i s/new/other/ moved",
        "cp -al a copy; echo new > copy/file; rm copy/file",
    ],
)
async def test_write_through_a_temporary_hard_link_is_captured(harness, command):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "a").mkdir()
    (data / "a/file").write_text("old\n")
    await copy.capture()
    await asyncio.to_thread(subprocess.run, command, shell=True, cwd=data, check=True)
    assert await read_file(harness, await copy.capture(), "data/a/file") == b"new\n"


async def test_creating_replacing_and_deleting_files_scans_only_their_directory(harness, read_names):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "unchanged").mkdir()
    await copy.capture()
    read_names.clear()
    for command in ("echo a > file", "sed -i s/a/b/ file", "sed -i s/b/c/ file", "rm file"):
        await asyncio.to_thread(subprocess.run, command, shell=True, cwd=data, check=True)
        await copy.capture()
    assert "unchanged" not in read_names


async def test_hard_linked_file_counts_once(harness):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "file").write_bytes(bytes(1000))
    (data / "directory").mkdir()
    for path in ("link", "directory/link"):
        (data / path).hardlink_to(data / "file")
    assert (await harness.reader.find_entry(await copy.capture(), "data")).data_bytes == 1000


async def test_file_with_many_holes_has_few_nodes(harness):
    copy, data = harness.open_working_copy("cntr_a", is_new=True)
    with (data / "sparse").open("wb") as file:
        for index in range(300):
            os.pwrite(file.fileno(), b"%d" % index, index * 2**14)
    snapshot = await copy.capture()
    assert sum(row.digest.startswith(EXTENTS) for row in await harness.list_rows(snapshot_objects)) < 20
    assert await harness.restore_tree(snapshot) == describe_tree(data.parent)


async def test_capture_stops_if_a_command_makes_it_read_one_file_repeatedly(tmp_path, monkeypatch):
    async with open_harness(tmp_path, max_container_mib=1) as harness:
        copy, data = harness.open_working_copy("cntr_a", is_new=True)
        (data / "file").write_bytes(bytes(MIB // 2))
        for index in range(30):
            (data / str(index)).hardlink_to(data / "file")
        encode_file, times = scanner.encode_file, itertools.count()

        def touch_and_encode(*arguments):
            os.utime(data / "file", (0, next(times)))
            return encode_file(*arguments)

        monkeypatch.setattr(scanner, "encode_file", touch_and_encode)
        with pytest.raises(ApiError, match="max_disk_mib"):
            await copy.capture()

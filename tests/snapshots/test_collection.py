"""Garbage collection, and the limits for which snapshots are evicted."""

import asyncio
import errno
import os
from pathlib import Path

import pytest
from sqlalchemy import false, update

from tests.snapshots.support import (
    PROJECT,
    build_response_reference,
    describe_tree,
    open_harness,
    read_compressed_chunks,
)
from tests.support.server import requires_sqlite
from workshed.backup.create import create_backup
from workshed.backup.restore import restore_backup
from workshed.settings import Settings
from workshed.snapshots import eviction, packs, writer
from workshed.store.containers import containers
from workshed.store.database import Change, FencedError, build_disk_full_error
from workshed.store.snapshot_objects import MissingObjectError, snapshot_objects
from workshed.store.snapshot_references import CONTENT, END, HEAD, Reference, build_set_reference
from workshed.wire.errors import ApiError

MIB = 2**20


def is_on_disk(harness, content):
    return any(content in path.read_bytes() for path in (harness.directory / "server").rglob("*") if path.is_file())


async def capture_versions(working_copy, data, count, size_bytes, start=0):
    """Rewrite one file `count` times, each with a snapshot of the response `resp_INDEX`."""
    for index in range(start, start + count):
        (data / "file").write_bytes(os.urandom(size_bytes))
        snapshot = await working_copy.capture([build_response_reference("cntr_a", f"resp_{index}")])
    return snapshot


async def list_retained(harness, count):
    return [index for index in range(count) if await harness.store.find_reference(PROJECT, f"resp_{index}", END)]


@requires_sqlite
@pytest.mark.parametrize("size_bytes", [1000, MIB], ids=["in the database", "in a pack"])
async def test_bytes_that_only_a_deleted_snapshot_held_are_off_the_disk(harness, size_bytes):
    working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "private-name").write_bytes(deleted_content := os.urandom(size_bytes))
    (data / "retained").write_bytes(os.urandom(size_bytes))
    await working_copy.capture([build_response_reference("cntr_a", "resp_a")])
    (data / "private-name").unlink()
    snapshot = await working_copy.capture()
    await harness.store.sweep()
    assert is_on_disk(harness, deleted_content[:100])

    await harness.delete_owners("resp_a")
    assert not is_on_disk(harness, deleted_content[:100]) and not is_on_disk(harness, b"private-name")
    assert await harness.restore_tree(snapshot) == describe_tree(data.parent)
    await harness.check_invariants()


@requires_sqlite
async def test_compressed_text_is_found_until_it_is_deleted(harness):
    working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "file").write_text("secret1x\n" * 100 + "secret2x\n" + "padding\n" * 100)
    await working_copy.capture()
    assert not is_on_disk(harness, b"secret2x")
    assert b"secret2x" in read_compressed_chunks(harness.directory / "server")
    await harness.delete_container("cntr_a")
    assert not read_compressed_chunks(harness.directory / "server")


async def test_citation_holds_only_its_file_and_no_reference_dangles(harness):
    working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
    for name in ("cited", "other"):
        (data / name).write_text(name)
    snapshot = await working_copy.capture()
    entry = await harness.reader.find_entry(snapshot, "data/cited")
    await harness.database.write(*build_set_reference(Reference(PROJECT, "cntr_a", "cfile_a", CONTENT), entry.digest))
    await harness.delete_owners("cntr_a")
    assert [row.content for row in await harness.list_rows(snapshot_objects)] == [b"cited"]
    await harness.database.write(*build_set_reference(build_response_reference("cntr_a", "resp_a"), snapshot))
    assert await harness.store.find_reference(PROJECT, "resp_a", END) is None


async def test_projects_share_nothing(harness):
    for project, container_id in [(PROJECT, "cntr_a"), (PROJECT, "cntr_b"), ("other", "cntr_c")]:
        working_copy, data = harness.open_working_copy(container_id, project, is_new=True)
        (data / "file").write_text("shared")
        snapshot = await working_copy.capture()
    rows = await harness.list_rows(snapshot_objects)
    assert sorted(row.project for row in rows if row.content == b"shared") == [PROJECT, "other"]
    assert await harness.store.find_reference(PROJECT, "cntr_c", HEAD) is None
    with pytest.raises(MissingObjectError):
        await harness.store.open_reader("third").list_directory(snapshot)


async def test_capture_survives_the_collection_of_chunks_that_it_reuses(harness, monkeypatch):
    monkeypatch.setattr(writer, "MAX_BATCH_BYTES", MIB // 2)
    content = os.urandom(2 * MIB)
    first, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "file").write_bytes(content)
    await first.capture()
    objects = harness.store._services.objects
    select_existing, lookups = objects.select_existing, []

    async def collect_after_lookup(*arguments):
        lookups.append(existing_digests := await select_existing(*arguments))
        if len(lookups) == 2:
            await harness.delete_container("cntr_a")
        return existing_digests

    monkeypatch.setattr(objects, "select_existing", collect_after_lookup)
    second, data = harness.open_working_copy("cntr_b", is_new=True)
    (data / "file").write_bytes(content)
    assert await harness.restore_tree(await second.capture()) == describe_tree(data.parent)
    await harness.store.sweep()
    await harness.check_invariants()


async def test_download_survives_the_rewriting_of_its_pack(harness, monkeypatch):
    working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
    (data / "retained").write_bytes(content := os.urandom(MIB // 4))
    await capture_versions(working_copy, data, 1, MIB // 4)
    (data / "file").unlink()
    entry = await harness.reader.find_entry(await working_copy.capture(), "data/retained")
    get_path = harness.blobs.get_path

    async def collect_first(key):
        monkeypatch.undo()
        await harness.delete_owners("resp_0")
        return await get_path(key)

    monkeypatch.setattr(harness.blobs, "get_path", collect_first)
    assert b"".join([part async for part in harness.reader.read_file(entry.digest)]) == content


async def test_failed_guard_stores_nothing(harness):
    guard = Change(update(containers).where(false()).values(name=""), is_guard=True)
    working_copy, data = harness.open_working_copy("cntr_a", guard=guard, is_new=True)
    with pytest.raises(FencedError):
        await capture_versions(working_copy, data, 1, MIB)
    await harness.store.sweep()
    assert await harness.count_stored_bytes() == 0
    await harness.check_invariants()


async def test_collection_waits_for_a_backup(harness):
    working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
    snapshot = await capture_versions(working_copy, data, 1, MIB)
    async with harness.database.backup_lock.exclusive():
        deletion = asyncio.create_task(harness.delete_container("cntr_a"))
        assert not (await asyncio.wait([deletion], timeout=0.05))[0]
        assert await harness.restore_tree(snapshot) == describe_tree(data.parent)
    await deletion
    assert await harness.count_stored_bytes() == 0


async def test_backup_carries_snapshots_but_no_pack_without_a_row(tmp_path):
    async with open_harness(tmp_path) as harness:
        working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
        snapshot = await capture_versions(working_copy, data, 2, MIB // 4)
    (tmp_path / "server/blobs/snapshots/newer-than-the-database").touch()
    create_backup(Settings(data_dir=tmp_path / "server"), tmp_path / "backup", pytest.fail)
    restore_backup(Settings(data_dir=tmp_path / "restored/server"), tmp_path / "backup")
    async with open_harness(tmp_path / "restored") as harness:
        assert await harness.restore_tree(snapshot) == describe_tree(data.parent)
        await harness.check_invariants()


async def test_container_limit_evicts_oldest_snapshots_and_refuses_when_all_are_cited(tmp_path):
    async with open_harness(tmp_path, max_container_mib=1) as harness:
        working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
        await capture_versions(working_copy, data, 5, 300_000)
        assert await list_retained(harness, 5) == [2, 3, 4]

        with pytest.raises(ApiError, match="max_disk_mib") as error:
            for index in range(10):
                snapshot = await capture_versions(working_copy, data, 1, 300_000, start=5 + index)
                citation = Reference(PROJECT, "cntr_a", f"cfile_{index}", CONTENT)
                await harness.database.write(*build_set_reference(citation, snapshot))
        assert (error.value.status, index) == (507, 4)
        assert await harness.store.find_reference(PROJECT, "cntr_a", HEAD) == snapshot
        await harness.delete_owners("cfile_0")
        assert await harness.restore_tree(await working_copy.capture()) == describe_tree(data.parent)


async def test_project_storage_evicts_snapshots_only_for_an_upload_that_then_fits(tmp_path):
    async with open_harness(tmp_path, storage_mib=1) as harness:
        working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
        await capture_versions(working_copy, data, 4, 300_000)
        assert await list_retained(harness, 4) == [1, 2, 3]
        with pytest.raises(ApiError, match="storage_mib"):
            await harness.quotas.check_storage(PROJECT, 900_000)
        assert await list_retained(harness, 4) == [1, 2, 3]
        await harness.quotas.check_storage(PROJECT, 400_000)
        assert await list_retained(harness, 4) == [2, 3]


async def test_free_space_floor_refuses_packs_and_restores(tmp_path):
    async with open_harness(tmp_path, min_free_mib=2**40) as harness:
        working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
        snapshot = await capture_versions(working_copy, data, 1, 100)
        for action in (capture_versions(working_copy, data, 1, MIB), harness.restore_tree(snapshot)):
            with pytest.raises(ApiError, match="min_free_mib"):
                await action
        assert await harness.store.find_reference(PROJECT, "cntr_a", HEAD) == snapshot
        await harness.check_invariants()


async def test_free_space_floor_evicts_only_if_that_frees_enough(tmp_path, monkeypatch):
    def check_free_space(directory, size_bytes, min_free_mib):
        if sum(path.stat().st_size for path in directory.glob("snapshots/*")) + size_bytes > MIB:
            raise build_disk_full_error()

    monkeypatch.setattr(eviction, "check_free_space", check_free_space)
    async with open_harness(tmp_path) as harness:
        working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
        await capture_versions(working_copy, data, 4, 300_000)
        assert await list_retained(harness, 4) == [1, 2, 3]
        with pytest.raises(ApiError, match="disk is full"):
            await capture_versions(working_copy, data, 1, 900_000, start=4)
        assert await list_retained(harness, 5) == [1, 2, 3]


@requires_sqlite
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["missing", "truncated"])
async def test_damaged_pack_does_not_stop_the_rewriting_of_others(harness, damage):
    working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
    for index in range(2):
        (data / f"retained{index}").write_bytes(os.urandom(1000))
        await capture_versions(working_copy, data, 1, MIB // 4, start=index)
        if index == 0:
            damage(*harness.blobs.directory.glob("snapshots/*"))
    deleted_content = (data / "file").read_bytes()
    (data / "file").unlink()
    await working_copy.capture()
    await harness.delete_owners("resp_0", "resp_1")
    assert not is_on_disk(harness, deleted_content[:100])


@requires_sqlite
async def test_deleted_bytes_are_overwritten_if_their_pack_cannot_be_rewritten(harness, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    working_copy, data = harness.open_working_copy("cntr_a", is_new=True)
    contents = {name: os.urandom(100_000) for name in "abcde"}
    for name, content in contents.items():
        (data / name).write_bytes(content)
    await working_copy.capture()
    for name in "ace":
        (data / name).unlink()
    snapshot = await working_copy.capture()
    with monkeypatch.context() as patch:
        patch.setattr(packs, "_write_contents", raise_disk_full)
        await harness.store.collect_garbage(PROJECT)
    assert [name for name, content in contents.items() if is_on_disk(harness, content[-100:])] == ["b", "d"]
    assert await harness.restore_tree(snapshot) == describe_tree(data.parent)
    await harness.store.sweep()
    await harness.check_invariants()

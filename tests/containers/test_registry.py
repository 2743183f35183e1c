"""Races in a container's lifecycle. Eviction can happen at any time."""

import asyncio
import time

import pytest

from workshed.containers.branches import BranchService, History
from workshed.containers.ownership import ReplicaOwnership
from workshed.containers.registry import ContainerRegistry
from workshed.containers.service import ContainerService
from workshed.containers.settings import ContainerSettings
from workshed.limits.quotas import ProjectLimits, ProjectQuotas
from workshed.snapshots.store import SnapshotStore
from workshed.snapshots.working_copy import WorkingCopy
from workshed.store.blobs import BlobStore
from workshed.store.container_files import ContainerFileStore
from workshed.store.containers import ContainerRecord
from workshed.store.database import Database
from workshed.store.engines import create_database_engine
from workshed.store.migrate import migrate_database
from workshed.store.replicas import ReplicaRegistry
from workshed.store.sealing import Sealer
from workshed.store.stores import Stores
from workshed.wire.errors import ApiError
from workshed.wire.tools import ContainerAuto

SETTINGS = ContainerSettings(max_awake=1, min_free_mib=0)


class GatedSandbox:
    """A sandbox without processes, which waits for `gate` before it stops."""

    def __init__(self, spec, gate, waiting):
        self.spec, self.gate, self.waiting = spec, gate, waiting
        self.is_alive, self.running_job_numbers = True, []

    def list_process_ids(self):
        return []

    async def stop(self, reason=""):
        await self.wait_for_gate()
        self.is_alive = False

    async def wait_for_gate(self):
        self.waiting.set()
        await self.gate.wait()


class GatedBackend:
    def __init__(self):
        self.gate, self.waiting = asyncio.Event(), asyncio.Event()

    async def start(self, spec):
        return GatedSandbox(spec, self.gate, self.waiting)

    def get_host_uid(self, owner):
        return None


@pytest.fixture
def sandboxes():
    return GatedBackend()


@pytest.fixture
async def stores(tmp_path):
    migrate_database(engine := create_database_engine(tmp_path / "test.db"))
    database = Database(engine)
    yield Stores(database, ReplicaRegistry(database, "me"), Sealer("secret"))
    await database.close()


@pytest.fixture
def blobs(tmp_path):
    return BlobStore(tmp_path / "blobs")


@pytest.fixture
def quotas():
    return ProjectQuotas(ProjectLimits(), {}, None)


@pytest.fixture
def snapshots(stores, blobs, quotas):
    return SnapshotStore(stores.database, blobs, stores.replicas, quotas, 2**30, 0)


@pytest.fixture
def registry(tmp_path, sandboxes, stores, blobs, snapshots):
    directory, ownership = tmp_path / "containers", ReplicaOwnership(stores.containers, stores.replicas)
    return ContainerRegistry(SETTINGS, directory, sandboxes, stores.containers, blobs, [], ownership, snapshots)


@pytest.fixture
def containers(registry, stores, snapshots, quotas):
    return ContainerService(SETTINGS, registry, BranchService(stores, snapshots), None, quotas)


async def add_container(registry, id):
    times = {"idle_seconds": 600, "created_at": 0, "last_active_at": int(time.time())}
    return await registry.create_container(
        ContainerRecord(id=id, project="p", name="", automatic=True, memory_limit="1g", **times)
    )


@pytest.fixture
async def saved_container(registry):
    container = await add_container(registry, "cntr_1")
    await container.check_out()
    (container.paths.data / "a").write_text("kept")
    await container.save_snapshot()
    return container


async def test_eviction_waits_for_snapshot_in_progress(registry, saved_container, monkeypatch):
    gate, capture = asyncio.Event(), WorkingCopy.capture

    async def capture_after_gate(*arguments, **options):
        await gate.wait()
        return await capture(*arguments, **options)

    monkeypatch.setattr(WorkingCopy, "capture", capture_after_gate)
    operations = asyncio.gather(saved_container.save_snapshot(), registry.evict_container(saved_container))
    assert not (await asyncio.wait([operations], timeout=0.05))[0] and saved_container.paths.root.exists()
    gate.set()
    await operations
    await (reopened := await registry.open_container("p", saved_container.id)).check_out()
    assert (reopened.paths.data / "a").read_text() == "kept"


async def test_container_evicted_during_lookup_is_reopened(registry, saved_container):
    reopened, _ = await asyncio.gather(
        registry.open_container("p", saved_container.id), registry.evict_container(saved_container)
    )
    await reopened.check_out()
    assert (reopened.paths.data / "a").read_text() == "kept"
    assert (await registry.store.get("p", saved_container.id)).holder == "me"


async def test_source_of_branch_is_not_evicted_before_commit(registry, containers, saved_container):
    async with (
        containers.lease_container("p", saved_container.id, ""),
        containers.lease_automatic("p", ContainerAuto(), History(saved_container.id), False, "", "") as lease,
    ):
        assert saved_container.pin_count == 1
        await lease.commit()
        assert saved_container.pin_count == 0
        await lease.container.check_out()
        assert (lease.container.paths.data / "a").read_text() == "kept"


async def test_max_awake_skips_container_leased_while_another_stops(registry, sandboxes, containers):
    first, second, third = [await add_container(registry, f"cntr_{index}") for index in range(3)]
    for container in (first, second, third):
        await container.start_sandbox()
    limit_task = asyncio.create_task(registry.enforce_max_awake())
    await sandboxes.waiting.wait()
    async with containers.lease_container("p", second.id, ""):
        sandboxes.gate.set()
        await limit_task
        assert (first.has_running_sandbox, second.has_running_sandbox) == (False, True)


async def test_citation_after_delete_leaves_no_row(registry, containers, saved_container):
    files = await (await saved_container.directory.load_tree()).list_files()
    await containers.delete_container("p", saved_container.id)
    assert (list(files), await saved_container.files.retain_files(files, None)) == (["a"], {})
    assert await ContainerFileStore(registry.store.database).list_files(saved_container.id) == []


async def test_entry_limit_omits_ignored_paths_first_and_no_linked_file(saved_container, monkeypatch):
    monkeypatch.setattr("workshed.containers.files.tree.MAX_ENTRIES", 20)
    for path in [f"{name}/{index}" for name in ("node_modules", ".git") for index in range(30)] + ["b/c/result"]:
        (saved_container.paths.data / path).parent.mkdir(parents=True, exist_ok=True)
        (saved_container.paths.data / path).touch()
    tree = await saved_container.directory.load_tree()
    files = await tree.list_files()
    assert {"a", "b/c/result"} <= files.keys() and len(files) <= 20
    assert "node_modules/9" not in files and await tree.find_file("node_modules/9")


async def test_failed_delete_changes_nothing(registry, containers, saved_container, monkeypatch):
    async def fail_erase(*changes):
        raise ApiError("The database is not available.", status=503)

    with monkeypatch.context() as patch, pytest.raises(ApiError, match="not available"):
        patch.setattr(registry.store.database, "erase", fail_erase)
        await containers.delete_container("p", saved_container.id)
    async with containers.pin_container("p", saved_container.id) as pinned:
        assert [file.path for file in await pinned.files.list_files()] == ["a"]
    await containers.delete_container("p", saved_container.id)
    assert not saved_container.paths.root.exists()


async def test_concurrent_requests_get_distinct_paths_for_one_filename(containers, saved_container, tmp_path):
    async with (
        containers.lease_reference("p", saved_container.id, "") as first,
        containers.lease_reference("p", saved_container.id, "") as second,
    ):
        paths = {}
        for text, lease in (("first", first), ("second", second)):
            (tmp_path / text).write_text(text)
            paths[text] = await lease.stage_file(tmp_path / text, "data.csv", text)
        await second.commit()
        await first.commit()
    assert [(saved_container.paths.data / path).read_text() for path in paths.values()] == ["first", "second"]


async def test_lease_is_released_when_its_block_raises(containers, saved_container, tmp_path):
    (tmp_path / "upload").touch()
    with pytest.raises(OSError, match="failed"):
        async with containers.lease_container("p", saved_container.id, "") as lease:
            await lease.stage_file(tmp_path / "upload", "upload")
            raise OSError("failed")
    assert not saved_container.is_in_use and not list(saved_container.paths.root.glob("incoming-*"))


@pytest.mark.parametrize(
    ("is_committed", "is_rejected", "is_deleted"), [(False, False, True), (True, True, True), (True, False, False)]
)
async def test_new_container_is_deleted_unless_accepted(containers, is_committed, is_rejected, is_deleted):
    with pytest.raises(OSError, match="failed"):
        async with containers.lease_automatic("p", ContainerAuto(), History(), False, "", "") as lease:
            await lease.container.check_out()
            if is_committed:
                await lease.commit()
            if is_rejected:
                lease.reject()
            raise OSError("failed")
    assert (lease.container.is_removed, lease.container.paths.data.exists()) == (is_deleted, False)


async def test_only_sweep_deletes_overdue_container(registry, containers, saved_container):
    """A command's temporary server looks containers up, and never sweeps."""
    saved_container.record.last_active_at = 0
    assert not (await registry.open_container("p", saved_container.id)).is_expired
    saved_container.record.has_user_expiry = True
    await saved_container.save_if_possible()
    assert (await containers.get_container("p", saved_container.id)).status == "expired"
    assert (saved_container.paths.data / "a").exists()
    await registry.sweep_containers()
    assert not saved_container.paths.root.exists() and await registry.store.get("p", saved_container.id) is None


async def test_commit_cancelled_during_write_applies_all_changes(registry, containers, saved_container):
    async def write_then_cancel(changes):
        await registry.store.database.write(*changes)
        request.cancel()
        await asyncio.sleep(0)

    async def change_memory_limit():
        async with containers.lease_reference("p", saved_container.id, "") as lease:
            lease.field_updates["memory_limit"] = "4g"
            lease.stage_restart("Its memory limit changed.")
            await lease.commit(write_then_cancel)

    request = asyncio.create_task(change_memory_limit())
    with pytest.raises(asyncio.CancelledError):
        await request
    assert (
        saved_container.record.memory_limit == (await registry.store.get("p", saved_container.id)).memory_limit == "4g"
    )
    assert not saved_container.is_in_use

"""A snapshot store without a server, and random edits of directory trees."""

import os
import random
import shutil
import sqlite3
import stat
from collections import Counter
from contextlib import asynccontextmanager, closing, suppress

from sqlalchemy import select

from workshed.limits.quotas import ProjectLimits, ProjectQuotas
from workshed.server.storage import open_blobs, open_database
from workshed.settings import Settings
from workshed.snapshots import manifest
from workshed.snapshots.compression import decompress_chunk
from workshed.snapshots.store import SnapshotStore
from workshed.store.replicas import ReplicaRegistry
from workshed.store.reservations import UsageStore
from workshed.store.snapshot_objects import snapshot_objects, snapshot_usage
from workshed.store.snapshot_packs import snapshot_packs
from workshed.store.snapshot_references import END, Reference, build_container_release, build_release

PROJECT = "default"
ROOT_NAMES = ("data", "home")
NAMES = ["a", "b", "c", "d.txt", "é", os.fsdecode(b"caf\xe9"), "line\nbreak", "x" * 255]


class Harness:
    """A store with its database. Working copies are directories below `directory`."""

    def __init__(self, directory, database, blobs, replicas, storage_mib=None, max_container_mib=1024, min_free_mib=0):
        self.directory, self.database, self.blobs = directory, database, blobs
        self.quotas = ProjectQuotas(ProjectLimits(storage_mib=storage_mib), {}, UsageStore(database))
        self.store = SnapshotStore(database, blobs, replicas, self.quotas, max_container_mib * 2**20, min_free_mib)
        self.reader = self.store.open_reader(PROJECT)
        self.working_copies = []

    def open_working_copy(self, container_id, project=PROJECT, **options):
        """Return a working copy and its `data` directory."""
        for name in ROOT_NAMES:
            (self.directory / container_id / name).mkdir(parents=True, exist_ok=True)
        working_copy = self.store.open_working_copy(project, container_id, self.directory / container_id, **options)
        self.working_copies.append(working_copy)
        return working_copy, self.directory / container_id / "data"

    async def restore_tree(self, snapshot):
        """Restore `snapshot` into a temporary directory, and return its description."""
        working_copy, data_directory = self.open_working_copy(f"cntr_{os.urandom(4).hex()}")
        await working_copy.restore(snapshot, None)
        await working_copy.close()
        tree = describe_tree(data_directory.parent)
        shutil.rmtree(data_directory.parent)
        return tree

    async def delete_owners(self, *owner_ids):
        await self.database.erase(build_release(owner_ids))
        await self.store.collect_garbage(PROJECT)

    async def delete_container(self, container_id):
        await self.database.erase(*build_container_release(container_id))
        await self.store.collect_garbage(PROJECT)

    async def list_rows(self, table):
        return await self.database.fetch_all(select(table))

    async def count_stored_bytes(self):
        return sum(row.stored_bytes for row in await self.list_rows(snapshot_objects))

    async def check_invariants(self):
        """Check that the counts are exact, and that the packs hold the objects' bytes and no others."""
        objects = await self.list_rows(snapshot_objects)
        parent_counts = Counter(
            (row.project, child) for row in objects for child in manifest.list_children(row.digest, row.content)
        )
        assert parent_counts == +Counter({(row.project, row.digest): row.parent_count for row in objects})
        usage_bytes, pack_bytes = Counter(), Counter()
        for row in objects:
            usage_bytes[row.container_id] += row.stored_bytes
            pack_bytes[row.pack_key] += row.stored_bytes if row.pack_key else 0
        usage_rows = await self.list_rows(snapshot_usage)
        assert usage_bytes == Counter({row.container_id: row.stored_bytes for row in usage_rows})
        keys = [row.key for row in await self.list_rows(snapshot_packs)]
        assert pack_bytes == Counter({key: (await self.blobs.get_path(key)).stat().st_size for key in keys})
        if not self.database.is_shared:
            assert {f"snapshots/{path.name}" for path in self.blobs.directory.glob("snapshots/*")} == set(keys)


@asynccontextmanager
async def open_harness(directory, database_url=None, replica_id="", blobs_url=None, **limits):
    settings = Settings(data_dir=directory / f"server{replica_id}", database=database_url, blobs=blobs_url)
    database = open_database(settings)
    replicas = ReplicaRegistry(database, replica_id)
    if database_url:
        await replicas.send_heartbeat()
    harness = Harness(directory, database, await open_blobs(settings, database), replicas, **limits)
    try:
        yield harness
    finally:
        for working_copy in harness.working_copies:
            await working_copy.close()
        await database.close()


def build_response_reference(container_id, response_id):
    return Reference(PROJECT, container_id, response_id, END, is_evictable=True)


def read_compressed_chunks(data_directory):
    """Return the decompressed chunks of a single server, whose text a search of its files can miss."""
    query = (
        "SELECT size_bytes, stored_bytes, pack_key, pack_offset, content FROM snapshot_objects"
        " WHERE stored_bytes < size_bytes"
    )
    chunks = []
    with closing(sqlite3.connect(data_directory / "workshed.db")) as database:
        rows = database.execute(query).fetchall()
    for size_bytes, stored_bytes, pack_key, offset, content in rows:
        # The server may have deleted the pack since the query.
        with suppress(FileNotFoundError):
            if pack_key:
                content = (data_directory / "blobs" / pack_key).read_bytes()[offset : offset + stored_bytes]
            chunks.append(decompress_chunk(content, size_bytes))
    return b"\n".join(chunks)


def describe_tree(directory):
    """Return all that a snapshot preserves of the roots in `directory`, by path."""
    tree, first_paths = {}, {}
    for path in list_paths(directory):
        name, status = str(path.relative_to(directory)), path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        tree[name] = status.st_mode, status.st_mtime_ns, content, first_paths.setdefault(status.st_ino, name)
    return tree


def list_paths(directory):
    return sorted(path for name in ROOT_NAMES for path in (directory / name).rglob("*"))


def generate_content(random_generator):
    """Return bytes that other calls often share, compressible or not, of one chunk or several."""
    size_bytes = random_generator.choice([0, 1, 100, 100, 5000, 5000, 70_000, 300_000])
    content = random.Random(random_generator.randrange(4)).randbytes(size_bytes)
    return content.hex().encode()[:size_bytes] if random_generator.random() < 0.3 else content


def edit_tree(directory, random_generator):
    """Make one random change below the roots. Some keep a file's size and mtime."""
    choose = random_generator.choice
    root = directory / choose(["data", "data", "data", "home"])
    paths = sorted(root.rglob("*"))
    directories = [root, *(path for path in paths if stat.S_ISDIR(path.lstat().st_mode))]
    files = [path for path in paths if stat.S_ISREG(path.lstat().st_mode)]
    new_path = choose(directories) / choose(NAMES)
    # An edit that the tree does not allow is skipped.
    with suppress(OSError, IndexError):
        match random_generator.randrange(13):
            case 0 | 1 | 2 if not new_path.is_symlink():
                new_path.write_bytes(generate_content(random_generator))
            case 3 | 4:
                new_path.mkdir()
            case 5:
                new_path.symlink_to(choose(["missing", "..", "/nonexistent"]))
            case 6:
                new_path.hardlink_to(choose(files))
            case 7:
                choose(paths).rename(new_path)
            case 8:
                shutil.rmtree(path) if (path := choose(paths)) in directories else path.unlink()
            case 9:
                choose(files + directories[1:]).chmod(choose([0o700, 0o755, 0o1777]))
            case 10:
                os.utime(choose(paths), ns=(0, choose([-5, 0, 10**18 + 1])), follow_symlinks=False)
            case 11:
                status = (path := choose(files)).stat()
                with path.open("r+b") as file:
                    file.seek(random_generator.randrange(status.st_size or 1))
                    file.write(random_generator.randbytes(1))
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            case 12:
                os.truncate(choose(files), choose([0, 10, 400_000]))

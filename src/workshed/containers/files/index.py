"""Gives ids to the files of a workspace.

Only an uploaded or cited file has a database row. The id of any other file is derived from its path and version, so a
listing writes nothing.
"""

import asyncio
import time
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import partial
from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from workshed.containers.files.tree import FileTree, offload_if_large
from workshed.snapshots.manifest import Entry
from workshed.store.container_files import ID_PREFIX, ContainerFileStore, FileRecord
from workshed.store.containers import ContainerRecord, WriteCallback
from workshed.store.database import Change
from workshed.store.snapshot_objects import Digest
from workshed.wire.ids import build_id_lower_bound, generate_id
from workshed.wire.resources import PageQuery

# More records than this are evicted from memory when idle.
MAX_RESIDENT_RECORDS = 500
CACHE_IDLE_SECONDS = 120
# A derived id consists of the prefix, the mtime, the path's key and a hash of the version.
_PATH_KEY = slice(-24, -8)
# A command can set any mtime, and the column has 64 bits.
_MTIME_MODULUS = 2**63

_get_id = attrgetter("id")


class Listing(NamedTuple):
    """The files of a workspace, sorted by id."""

    snapshot: Digest
    records: list[FileRecord]
    paths_by_key: dict[str, str]
    # The last id of each page that was served with `has_more`.
    open_cursors: set[str]

    def select_page(self, query: PageQuery) -> list[FileRecord]:
        """Return the records of a page, and the first of the next one."""
        if query.order == "asc":
            start = bisect_right(self.records, query.after or "", key=_get_id)
            return self.records[start : start + query.limit + 1]
        end = bisect_left(self.records, query.after, key=_get_id) if query.after else len(self.records)
        return self.records[max(0, end - query.limit - 1) : end][::-1]


class FileIndex:
    """The rows and the last listing of one container. It is not safe for concurrent use: `ContainerFiles` locks it."""

    def __init__(self, container: ContainerRecord, store: ContainerFileStore) -> None:
        self._listing: Listing | None = None
        # Rows have changed since `_listing` was built.
        self._is_listing_stale = False
        self._container = container
        self._store = store
        self._rows: dict[str, FileRecord] | None = None
        self._eviction_timer: asyncio.TimerHandle | None = None

    def initialize_empty(self) -> None:
        """Skip the first query, for a container that has just been created."""
        self._rows = {}

    async def load_rows(self) -> dict[str, FileRecord]:
        """Return the rows by id."""
        if self._rows is None:
            self._rows = {row.id: row for row in await self._store.list_files(self._container.id)}
        self._schedule_eviction()
        return self._rows

    async def save_rows(
        self,
        saved_rows: Sequence[FileRecord],
        deleted_ids: Collection[str] = (),
        other_changes: Sequence[Change] = (),
        write: WriteCallback | None = None,
    ) -> None:
        """Insert or replace `saved_rows` and delete `deleted_ids`, in one write or through `write`."""
        rows = await self.load_rows()
        stale_ids = [*deleted_ids, *(row.id for row in saved_rows if row.id in rows)]
        changes = [*self._store.build_changes(stale_ids, saved_rows), *other_changes]
        try:
            await (write(changes) if write else self._store.database.write(*changes))
        except BaseException:
            # A cancelled write may still be committed.
            self._evict_cache()
            raise
        for id in deleted_ids:
            del rows[id]
        rows.update((row.id, row) for row in saved_rows)
        self._is_listing_stale |= bool(saved_rows or deleted_ids)

    async def save_uploads(self, uploads: Sequence[FileRecord], write: WriteCallback | None = None) -> None:
        """Save the rows of new uploads. Earlier rows of their paths are deleted, or if cited lose their origin."""
        paths = {upload.path for upload in uploads}
        replaced_rows = [row for row in (await self.load_rows()).values() if row.path in paths] if paths else []
        cited_rows = [structs.replace(row, origin=None) for row in replaced_rows if row.frozen]
        await self.save_rows([*cited_rows, *uploads], [row.id for row in replaced_rows if not row.frozen], write=write)

    async def erase_row(self, id: str) -> None:
        await self._store.erase_file(self._container.id, id)
        if (await self.load_rows()).pop(id, None):
            self._is_listing_stale = True

    async def build_records(self, files: dict[str, Entry]) -> list[FileRecord]:
        """Return a record for each of `files`: the newest row of that version, or else a derived record."""
        rows = list((await self.load_rows()).values())

        def match_rows() -> list[FileRecord]:
            matches = (row for row in rows if row.path in files and is_same_version(row, files[row.path]))
            rows_by_path = {row.path: row for row in sorted(matches, key=_get_id)}
            return [rows_by_path.get(path) or self.derive_record(path, entry) for path, entry in files.items()]

        return await offload_if_large(len(files), match_rows)

    async def load_listing(self, tree: FileTree) -> Listing:
        if not self._listing or self._is_listing_stale or self._listing.snapshot != tree.snapshot:
            records = await self.build_records(await tree.list_files())
            self._listing = await offload_if_large(len(records), partial(self._build_listing, tree.snapshot, records))
            self._is_listing_stale = False
        self._schedule_eviction()
        return self._listing

    def find_paged_listing(self, cursor: str | None) -> Listing | None:
        """Return the listing that the previous page came from, so that pages are consistent while files change."""
        self._schedule_eviction()
        return self._listing if self._listing and cursor in self._listing.open_cursors else None

    async def find_path(self, derived_id: str, tree: FileTree) -> str | None:
        """Return the path that an id was derived from, even if the file has changed since."""
        key = derived_id[_PATH_KEY]
        path = self._listing.paths_by_key.get(key) if self._listing else None
        return path or (await self.load_listing(tree)).paths_by_key.get(key)

    def build_upload(self, path: str, size_bytes: int, mtime_ns: int, origin: str | None = None) -> FileRecord:
        record = self.derive_record(path, Entry(b"", 0, mtime_ns, size_bytes))
        return assign_new_id(structs.replace(record, source="user", origin=origin))

    def _schedule_eviction(self) -> None:
        """Restart the idle period, after which a large cache is dropped."""
        if len(self._rows or ()) + len(self._listing.records if self._listing else ()) > MAX_RESIDENT_RECORDS:
            if self._eviction_timer:
                self._eviction_timer.cancel()
            self._eviction_timer = asyncio.get_running_loop().call_later(CACHE_IDLE_SECONDS, self._evict_cache)

    def derive_record(self, path: str, entry: Entry) -> FileRecord:
        """Return a record whose id changes whenever the file's size, mtime or content does."""
        version_hash = blake2b(b"%d %d %b" % (entry.size_bytes, entry.mtime_ns, entry.digest), digest_size=4)
        modified_ns = entry.mtime_ns % _MTIME_MODULUS
        return FileRecord(
            id=build_id_lower_bound(ID_PREFIX, modified_ns / 1e9) + self._get_path_key(path) + version_hash.hexdigest(),
            project=self._container.project,
            container_id=self._container.id,
            path=path,
            source="assistant",
            size=entry.size_bytes,
            modified_ns=modified_ns,
            created_at=modified_ns // 10**9,
        )

    def _build_listing(self, snapshot: Digest, records: list[FileRecord]) -> Listing:
        paths_by_key = {self._get_path_key(record.path): record.path for record in records}
        return Listing(snapshot, sorted(records, key=_get_id), paths_by_key, set())

    def _get_path_key(self, path: str) -> str:
        return blake2b(f"{self._container.id}/{path}".encode(), digest_size=8).hexdigest()

    def _evict_cache(self) -> None:
        self._rows = self._listing = None


def assign_new_id(record: FileRecord) -> FileRecord:
    return structs.replace(record, id=generate_id(ID_PREFIX), created_at=int(time.time()))


def is_same_version(row: FileRecord, entry: Entry) -> bool:
    """Compare size and mtime, and the digests if both are known: `cp -p` can replace only the content."""
    if row.size != entry.size_bytes or row.modified_ns != entry.mtime_ns % _MTIME_MODULUS:
        return False
    return row.digest in (None, entry.digest) or not entry.is_stored

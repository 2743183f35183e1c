"""Packs: blobs that are the concatenated contents of many chunks, so that a capture writes few of them."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from workshed.snapshots.steps import run_on_thread
from workshed.store.blobs import BlobStore
from workshed.store.database import FencedError
from workshed.store.snapshot_objects import MissingObjectError, StoredObject
from workshed.store.snapshot_packs import PackStore
from workshed.wire.ids import generate_id

BLOB_PREFIX = "snapshots"


class Pack(NamedTuple):
    """A new pack, and its objects with their locations in it."""

    key: str
    objects: list[StoredObject]


class PackWriter:
    """Writes packs. `active_keys` tells the garbage collector which unfinished ones are not abandoned."""

    def __init__(self, store: PackStore, blobs: BlobStore) -> None:
        self.active_keys: set[str] = set()
        self._store = store
        self._blobs = blobs

    @asynccontextmanager
    async def write_pack(self, project: str, objects: Sequence[StoredObject]) -> AsyncIterator[Pack]:
        """Store the `content` of `objects` durably. The pack is garbage unless the block commits its objects."""
        key = f"{BLOB_PREFIX}/{generate_id('')}"
        offsets = accumulate((item.stored_bytes for item in objects), initial=0)
        packed_objects = [item._replace(pack_key=key, pack_offset=next(offsets), content=None) for item in objects]
        self.active_keys.add(key)
        try:
            with self._blobs.create_temporary_path() as temporary_path:
                await run_on_thread(_write_contents, temporary_path, objects)
                await self._store.add(project, key)
                await self._blobs.put(key, temporary_path)
            yield Pack(key, packed_objects)
        except FencedError, MissingObjectError:
            # The commit has certainly failed, and another replica may have deleted the row before the blob existed.
            await self._blobs.delete(key)
            raise
        finally:
            self.active_keys.remove(key)


def read_packed(descriptor: int, item: StoredObject) -> bytes:
    """Return the stored bytes of `item` from its open pack. It blocks."""
    content = os.pread(descriptor, item.stored_bytes, item.pack_offset or 0)
    if len(content) < item.stored_bytes:
        raise EOFError(f"The blob {item.pack_key} ends within the chunk at offset {item.pack_offset}.")
    return content


def zero_unused_ranges(path: Path, objects: Sequence[StoredObject]) -> None:
    """Overwrite all bytes of a pack but those of `objects`, which are sorted by offset. It blocks."""
    with path.open("r+b") as file:
        size_bytes = os.fstat(file.fileno()).st_size
        for offset, length in [*((item.pack_offset or 0, item.stored_bytes) for item in objects), (size_bytes, 0)]:
            file.write(bytes(max(0, min(offset, size_bytes) - file.tell())))
            file.seek(offset + length)
        file.flush()
        os.fsync(file.fileno())


def _write_contents(path: Path, objects: Sequence[StoredObject]) -> None:
    with path.open("wb") as file:
        file.writelines(item.content or b"" for item in objects)

"""The objects of a snapshot. This is a stored format.

A digest is one byte for the object's kind, and 31 bytes of its SHA-256. Every kind but a chunk is a node, which is a
MessagePack array that names other objects. A snapshot is a directory whose entries are the captured roots.
"""

import hashlib
import stat
import zlib
from collections.abc import Iterator

from msgspec import Struct, msgpack

from workshed.store.snapshot_objects import EMPTY, Digest

# A file's content is a chunk, or a list of extents. A directory is a page of entries, or an index of such pages.
CHUNK, EXTENTS, PAGE, INDEX = b"C", b"E", b"P", b"I"
# The content of a file that a scan has not read. It has no object.
UNSTORED = b"U"

# Pages end at positions that depend on their items, so that an insertion changes only one of them.
AVERAGE_PAGE_LENGTH, MAX_PAGE_LENGTH = 128, 1024
# The file type and the permissions, without setuid and setgid.
MODE_MASK = 0o171777


class Entry(Struct, array_like=True, frozen=True, gc=False):
    """A file, a directory or a symlink."""

    name: bytes
    mode: int
    mtime_ns: int
    size_bytes: int = 0
    # Without holes. For a directory, the total of its tree, in which a hard-linked file counts at its first path.
    data_bytes: int = 0
    digest: Digest = EMPTY
    target: bytes = b""
    # It is equal for hard links to one file, and otherwise empty.
    link_id: bytes = b""

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def is_stored(self) -> bool:
        return not self.digest.startswith(UNSTORED)


class Extent(Struct, array_like=True, gc=False):
    """A range of a file: a chunk, a nested list of extents, or a hole if `digest` is `EMPTY`."""

    length: int
    digest: Digest


class PageLink(Struct, array_like=True, gc=False):
    """An item of a directory's index."""

    first_name: bytes
    digest: Digest


type Node = list[Entry] | list[Extent] | list[PageLink]

encode_node = msgpack.encode
decode_page = msgpack.Decoder(list[Entry]).decode
decode_extents = msgpack.Decoder(list[Extent]).decode
decode_index = msgpack.Decoder(list[PageLink]).decode


def compute_digest(kind: bytes, content: bytes | memoryview) -> Digest:
    return kind + hashlib.sha256(content).digest()[:31]


def list_children(digest: Digest, content: bytes | None) -> set[Digest]:
    """Return the distinct objects that an object names. A chunk needs no `content`."""
    if content is None or digest.startswith(CHUNK):
        return set()
    decode = decode_page if digest.startswith(PAGE) else decode_index if digest.startswith(INDEX) else decode_extents
    return {item.digest for item in decode(content)} - {EMPTY}


def is_page_end(key: bytes, page_length: int) -> bool:
    """Return whether a page ends with the item whose name or digest is `key`. A hole's digest is empty."""
    return page_length >= MAX_PAGE_LENGTH or (key != EMPTY and not zlib.crc32(key) % AVERAGE_PAGE_LENGTH)


def split_pages(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Divide a directory's entries, which are sorted by name."""
    start = 0
    if len(entries) > AVERAGE_PAGE_LENGTH:
        for end, entry in enumerate(entries, 1):
            if is_page_end(entry.name, end - start):
                yield entries[start:end]
                start = end
    if start < len(entries):
        yield entries[start:]

"""Turns files and directory listings into objects."""

import os
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from pyfastcdc import FastCDC

from workshed.snapshots import manifest
from workshed.snapshots.filesystem import find_extents
from workshed.snapshots.manifest import CHUNK, EXTENTS, INDEX, PAGE, Entry, Extent, Node, PageLink
from workshed.snapshots.steps import Steps
from workshed.store.snapshot_objects import EMPTY, Digest

# Chunks end at positions that depend on their content, so an insertion changes as few as an edit in place does.
AVERAGE_CHUNK_BYTES, MAX_CHUNK_BYTES = 2**16, 2**18
READ_BYTES = 2**21


class ObjectSink(Protocol):
    """Receives objects, each after its children."""

    def add_object(self, digest: Digest, content: bytes | memoryview) -> Steps[None]: ...


class FileContent(NamedTuple):
    """The fields of an `Entry` that describe a file's content."""

    size_bytes: int
    data_bytes: int
    digest: Digest


def encode_file(sink: ObjectSink, descriptor: int, status: os.stat_result) -> Steps[FileContent]:
    """Read a file up to the size in `status`, or to its end if it has shrunk."""
    pages: list[Extent] = []
    page: list[Extent] = []
    size_bytes = data_bytes = 0
    for part in _read_parts(descriptor, status):
        if page and manifest.is_page_end(page[-1].digest, len(page)):
            pages.append((yield from _encode_extents(sink, page)))
            page = []
        if isinstance(part, int):
            page.append(Extent(part, EMPTY))
        else:
            page.append(Extent(len(part), manifest.compute_digest(CHUNK, part)))
            data_bytes += len(part)
            yield from sink.add_object(page[-1].digest, part)
        size_bytes += page[-1].length
    if page:
        pages.append((yield from _encode_extents(sink, page)))
    return FileContent(size_bytes, data_bytes, (yield from _encode_extents(sink, pages)).digest if pages else EMPTY)


def encode_directory(sink: ObjectSink, entries: list[Entry]) -> Steps[Digest]:
    """Encode a directory's entries, which are sorted by name."""
    links = []
    for page in manifest.split_pages(entries):
        links.append(PageLink(page[0].name, (yield from _encode_node(sink, PAGE, page))))
    if len(links) > 1:
        return (yield from _encode_node(sink, INDEX, links))
    return links[0].digest if links else EMPTY


def _encode_extents(sink: ObjectSink, extents: list[Extent]) -> Steps[Extent]:
    """Return one extent that covers `extents` and is not a hole."""
    if len(extents) == 1 and extents[0].digest:
        return extents[0]
    return Extent(sum(extent.length for extent in extents), (yield from _encode_node(sink, EXTENTS, extents)))


def _encode_node(sink: ObjectSink, kind: bytes, node: Node) -> Steps[Digest]:
    content = manifest.encode_node(node)
    yield from sink.add_object(digest := manifest.compute_digest(kind, content), content)
    return digest


def _read_parts(descriptor: int, status: os.stat_result) -> Iterator[bytes | memoryview | int]:
    """Yield a file's chunks, and the length of each hole."""
    size_bytes, offset = status.st_size, 0
    is_small = size_bytes <= min(MAX_CHUNK_BYTES, status.st_blocks * 512)
    for start, length in [(0, size_bytes)] if is_small else find_extents(descriptor, size_bytes):
        if start > offset:
            yield start - offset
        offset, end = start, start + length
        while offset < end:
            if not (data := os.pread(descriptor, min(READ_BYTES, end - offset), offset)):
                return
            for chunk in [data] if length <= MAX_CHUNK_BYTES else _cut_chunks(data, offset + len(data) == end):
                offset += len(chunk)
                yield chunk
    if offset < size_bytes:
        yield size_bytes - offset


def _cut_chunks(data: bytes, is_last: bool) -> list[memoryview]:
    chunks = [chunk.data for chunk in FastCDC(AVERAGE_CHUNK_BYTES, max_size=MAX_CHUNK_BYTES).cut_buf(data)]
    # The end of `data` is no boundary, so the next read starts with the last chunk again.
    return chunks if is_last or len(chunks) == 1 else chunks[:-1]

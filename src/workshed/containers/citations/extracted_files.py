"""Recognizes files that were extracted from an attached archive and not changed, and so are not results."""

import json
import shlex
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched

from workshed.containers.container import ContainerLease
from workshed.containers.files.tree import FileTree
from workshed.sandbox.base import GUEST_RUNNER, ExecRequest
from workshed.snapshots.manifest import Entry
from workshed.store.container_files import FileRecord
from workshed.store.snapshot_objects import MissingObjectError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")
PATHS_PER_COMMAND = 20_000
COMPARISON_TIMEOUT_MS = 20_000
# A zip lists its members at its end. This holds about 10,000 of them.
ZIP_TAIL_BYTES = 2**20
MAX_ZIP_TAILS = 4


async def find_extracted_paths(
    lease: ContainerLease, tree: FileTree, uploads: Sequence[FileRecord], files: dict[str, Entry]
) -> set[str]:
    """Return the paths of those `files` that came out of an archive among `uploads`.

    The comparison runs in the sandbox, since the server parses no user's file.
    """
    archives = [upload for upload in uploads if upload.path.lower().endswith(ARCHIVE_SUFFIXES)]
    if not (archives and files):
        return set()
    # Most extractors restore each member's mtime, which precedes the archive's upload. Python's `zipfile` does not.
    attached_ns = max(archive.modified_ns for archive in archives)
    old_paths = {path for path, entry in files.items() if entry.mtime_ns < attached_ns}
    # Listing a tar decompresses all of it.
    if not (archive_paths := {archive.path for archive in archives if old_paths or _is_zip(archive.path)}):
        return set()
    zip_tails = await _read_deleted_zips(lease, tree, set(filter(_is_zip, archive_paths)))
    sources = {"archive_paths": sorted(archive_paths - zip_tails.keys()), "zip_tails": list(zip_tails.values())}
    extracted_paths: set[str] = set()
    for paths in batched(files, PATHS_PER_COMMAND, strict=False):
        command = f"{GUEST_RUNNER} archive_members <<< {shlex.quote(json.dumps(sources | {'paths': paths}))}"
        request = ExecRequest([command], timeout_ms=COMPARISON_TIMEOUT_MS, max_output_length=2**20)
        [result] = await lease.container.run_commands(request)
        lines = set(result.stdout.split())
        extracted_paths.update(path for index, path in enumerate(paths) if str(index) in lines)
        if "complete" not in lines:
            extracted_paths |= old_paths.intersection(paths)
    return extracted_paths


async def _read_deleted_zips(lease: ContainerLease, tree: FileTree, zip_paths: set[str]) -> dict[str, str]:
    """Return the end of each zip that the run has deleted or moved, in Base64 and by its path."""
    tails: dict[str, str] = {}
    if lease.start_snapshot is not None:
        deleted_paths = zip_paths - (await tree.find_files(zip_paths)).keys()
        with suppress(MissingObjectError):
            entries = await FileTree(tree.reader, lease.start_snapshot).find_files(deleted_paths)
            # A command can have replaced a zip with a sparse file of any size.
            dense_entries = [
                (path, entry) for path, entry in entries.items() if entry.size_bytes <= 2 * entry.data_bytes
            ]
            for path, entry in dense_entries[:MAX_ZIP_TAILS]:
                tail = bytearray()
                async for chunk in tree.reader.read_file(entry.digest):
                    tail += chunk
                    del tail[:-ZIP_TAIL_BYTES]
                tails[path] = b64encode(tail).decode()
    return tails


def _is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")

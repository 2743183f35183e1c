"""Packs a skill's files into a zip. Everything here blocks, so call it on a thread."""

import io
import os
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from workshed.skills.errors import SkillError, quote_name
from workshed.skills.layout import MANIFEST, Entry, arrange_entries, is_credential_path, is_ignored_name


def pack_directory(path: Path | str, on_credential: Callable[[str], object] = lambda _: None) -> bytes:
    """Return the zip of the skill at `path`, which is its directory or its manifest. A zip is returned unchanged.

    Files that usually hold credentials are omitted, and `on_credential` is called with the relative path of each.
    """
    path = Path(path)
    try:
        if path.is_file() and path.name.lower() != MANIFEST.lower():
            return path.read_bytes()
        directory = (path.parent if path.is_file() else path).resolve()
        files = []
        for name, source in _walk_files(directory, ""):
            if is_credential_path(name):
                on_credential(name)
            else:
                files.append((f"{directory.name}/{name}", source))
        buffer = io.BytesIO()
        pack_files(files, buffer)
    except OSError as error:
        raise SkillError(f"{quote_name(str(error.filename))} cannot be read: {error.strerror}.") from None
    return buffer.getvalue()


def pack_files(files: Iterable[tuple[str, Path]], target: BinaryIO) -> None:
    """Write a zip of `files`, given as (name in the zip, path). The same files always give the same bytes."""
    entries = arrange_entries(_build_entry(name, path) for name, path in files)
    with zipfile.ZipFile(target, "w") as archive:
        for _, entry in sorted(entries.items()):
            info = zipfile.ZipInfo(entry.name.replace("\\", "/"))
            info.external_attr = (stat.S_IFREG | (0o755 if entry.mode & 0o111 else 0o644)) << 16
            archive.writestr(info, entry.source.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)


def _build_entry(name: str, path: Path) -> Entry[Path]:
    status = path.lstat()
    return Entry(name, status.st_size, status.st_mode, path)


def _walk_files(directory: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    for name in sorted(os.listdir(directory)):
        path = directory / name
        if path.is_symlink() or not path.is_dir():
            yield prefix + name, path
        elif not is_ignored_name(name):
            yield from _walk_files(path, f"{prefix}{name}/")

"""Saves the files that a run created. The model chose their names, so none may overwrite a file or escape `--out`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from workshed.cli.changes import Change, Omissions, Version, list_prefixes
from workshed.cli.terminal import CONTROL_CHARACTERS, CommandError, Terminal
from workshed.wire.ignored_paths import IGNORED_NAMES, list_virtualenv_prefixes


class OutputFileSaver:
    """Saves each added or modified file under a name that is not in use, and reports every other change."""

    def __init__(self, output_directory: Path, terminal: Terminal) -> None:
        self.has_failed = False
        self._output_directory = output_directory
        self._terminal = terminal
        self._virtualenv_prefixes: set[str] = set()

    def save_files(self, changes: list[Change], cited_paths: set[str]) -> dict[str, Any]:
        """Save the files of one response, and return the fields for `--json`."""
        saved_paths, omissions = [], Omissions()
        self._virtualenv_prefixes.update(list_virtualenv_prefixes(f"/{change.path}" for change in changes))
        for change in changes:
            if omission := self._find_omission(change, change.path in cited_paths):
                omissions.add_path(*omission)
            elif change.version and change.version.type == "file":
                try:
                    saved_paths.append(save_version(change.version, self._output_directory, change.path))
                except (OSError, CommandError) as error:
                    self.has_failed = True
                    self._terminal.write_single_line(f"Could not save {change.path}: {error}", fg="red")
                else:
                    self._terminal.write_single_line(f"Saved {saved_paths[-1]}", fg="green")
        omissions.print_report(self._terminal, "Not saved")
        return {"saved_files": list(map(str, saved_paths)), "not_saved": omissions.to_json()}

    def _find_omission(self, change: Change, is_cited: bool) -> tuple[str, str] | None:
        """Return the path to report and the reason, if `change` is not saved."""
        for prefix in list_prefixes(change.path):
            name = PurePosixPath(prefix).name
            # Hidden files such as .git/hooks and .envrc can run without the user's consent.
            if name.startswith("."):
                return change.path if is_cited else prefix, "it is hidden"
            is_generated = name in IGNORED_NAMES or f"/{prefix.removesuffix('/')}/" in self._virtualenv_prefixes
            if is_generated and not is_cited:
                return prefix, "it is a dependency or a cache"
        if not change.version:
            return change.path, "it was deleted in the container"
        return (change.path, "it is a symlink") if change.version.type == "symlink" else None


def save_version(version: Version, directory: Path, path: str) -> Path:
    """Download a file to `path` below `directory`, or to a numbered name if that is in use. Return where it is."""
    local_path, local_file = create_unique_file(directory, PurePosixPath(path), 0o666 | version.mode & 0o111)
    try:
        with local_file:
            local_file.writelines(version.stream_content())
    except BaseException:
        local_path.unlink()
        raise
    return local_path


def create_unique_file(directory: Path, path: PurePosixPath, mode: int = 0o666) -> tuple[Path, BinaryIO]:
    """Create `path` below `directory`, following no symlink. A name that is in use gets a numeric suffix."""
    *parent_names, filename = (CONTROL_CHARACTERS.sub("_", part).replace("\n", "_") for part in path.parts)
    directory.mkdir(parents=True, exist_ok=True)
    for name in parent_names:
        directory = next(filter(_can_use_as_directory, _generate_candidates(directory, name)))
        directory.mkdir(exist_ok=True)
    candidates = _generate_candidates(directory, filename)
    while True:
        candidate = next(candidates)
        with suppress(FileExistsError):
            return candidate, open(candidate, "xb", opener=partial(os.open, mode=mode))


def _can_use_as_directory(path: Path) -> bool:
    return not path.is_symlink() and (path.is_dir() or not path.exists())


def _generate_candidates(directory: Path, name: str) -> Iterator[Path]:
    yield directory / name
    stem, dot, suffixes = name.partition(".")
    for number in count(2):
        yield directory / f"{stem}-{number}{dot}{suffixes}"

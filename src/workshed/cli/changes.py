"""What responses did to the files in `/mnt/data`, and the report of the paths that were left out."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from workshed.cli.client import ApiClient
from workshed.cli.connection import build_path
from workshed.cli.terminal import Terminal
from workshed.sandbox.base import WORKSPACE

PAGE_SIZE = 1000
MAX_LISTED_PATHS = 20


@dataclass(frozen=True)
class Version:
    """One state of a path on the server. `target` is that of a symlink."""

    type: Literal["file", "directory", "symlink"]
    mode: int
    size_bytes: int
    target: str | None
    client: ApiClient
    content_path: str

    def stream_content(self) -> Iterator[bytes]:
        return self.client.stream_bytes(self.content_path)

    def compute_digest(self) -> bytes:
        """Download the content, and return its SHA-256."""
        digest = hashlib.sha256()
        for chunk in self.stream_content():
            digest.update(chunk)
        return digest.digest()


@dataclass(frozen=True)
class Change:
    """The states of the relative `path` before and after one or more responses. None means that it did not exist."""

    path: str
    # Oldest first.
    previous_versions: tuple[Version | None, ...]
    version: Version | None

    @property
    def kind(self) -> str:
        return "deleted" if not self.version else "modified" if self.previous_versions[0] else "added"

    @property
    def is_directory(self) -> bool:
        version = self.version or self.previous_versions[-1]
        return version is not None and version.type == "directory"


def list_changes(client: ApiClient, response_id: str) -> list[Change]:
    """Return the changes of one response, by path."""
    list_path = f"{build_path('responses', response_id)}/changes"

    def build_version(fields: dict[str, Any], content_path: str) -> Version:
        return Version(fields["type"], fields["mode"], fields["bytes"], fields["target"], client, content_path)

    def build_change(entry: dict[str, Any]) -> Change:
        content_path = f"{list_path}/{entry['id']}/content"
        previous_version = entry["previous"] and build_version(entry["previous"], f"{content_path}?version=previous")
        version = None if entry["change"] == "deleted" else build_version(entry, content_path)
        return Change(entry["path"].removeprefix(f"{WORKSPACE}/"), (previous_version,), version)

    return list(map(build_change, client.list_all(list_path, limit=PAGE_SIZE)))


def list_recent_files(client: ApiClient, response: dict[str, Any], cited_paths: Collection[str]) -> list[Change]:
    """Return the cited files and those written since `response` began, as additions. It needs no snapshot."""
    list_path = f"{build_path('containers', response['tools'][0]['environment']['container_id'])}/files"
    changes = []
    for file in client.list_all(list_path):
        path = file["path"].removeprefix(f"{WORKSPACE}/")
        if path in cited_paths or (file["source"] != "user" and file["created_at"] >= response["created_at"]):
            version = Version("file", 0o644, file["bytes"], None, client, f"{list_path}/{file['id']}/content")
            changes.append(Change(path, (None,), version))
    return combine_changes(changes)


def combine_changes(changes: Iterable[Change]) -> list[Change]:
    """Return one change for each path, given the changes of several responses in order."""
    combined: dict[str, Change] = {}
    for change in changes:
        earlier_versions = combined[change.path].previous_versions if change.path in combined else ()
        combined[change.path] = Change(change.path, earlier_versions + change.previous_versions, change.version)
    # A file that was added and deleted again remains, since an earlier command may have applied the addition.
    return sorted(combined.values(), key=lambda change: change.path)


class Omissions:
    """The paths that were left out, by reason. A path that ends in a slash stands for all that is below it."""

    def __init__(self) -> None:
        self._paths_by_reason: dict[str, set[str]] = defaultdict(set)

    def add_path(self, path: str, reason: str) -> None:
        """`reason` completes the sentence "Not saved, since ..."."""
        self._paths_by_reason[reason].add(path)

    def print_report(self, terminal: Terminal, heading: str) -> None:
        for reason, paths in self._paths_by_reason.items():
            suffix = f" and {len(paths) - MAX_LISTED_PATHS} more" if len(paths) > MAX_LISTED_PATHS else ""
            names = ", ".join(sorted(paths)[:MAX_LISTED_PATHS])
            terminal.write_single_line(f"{heading}, since {reason}: {names}{suffix}", fg="yellow")

    def to_json(self) -> list[dict[str, str]]:
        items = self._paths_by_reason.items()
        return [{"path": path, "reason": reason} for reason, paths in items for path in sorted(paths)]


def list_prefixes(path: str) -> list[str]:
    """Return the parent directories of `path`, outermost first and with a trailing slash, and then `path`."""
    return [path[: index + 1] for index, character in enumerate(path[:-1]) if character == "/"] + [path]

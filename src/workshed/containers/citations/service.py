"""Selects the files that an answer cites: those that it links, and then those that its own run made."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from msgspec import UNSET

from workshed.containers.citations.extracted_files import find_extracted_paths
from workshed.containers.citations.links import find_links
from workshed.containers.container import ContainerLease
from workshed.containers.files.attribution import WriteTracker
from workshed.containers.files.index import is_same_version
from workshed.containers.files.tree import FileTree, is_utf8, offload_if_large
from workshed.sandbox.base import WORKSPACE
from workshed.snapshots.manifest import Entry
from workshed.store.container_files import FileRecord
from workshed.store.snapshot_objects import EMPTY, MissingObjectError
from workshed.store.snapshot_references import END, START, ReferenceStore
from workshed.store.stores import Stores
from workshed.wire.errors import ApiError
from workshed.wire.items import ContainerFileCitation
from workshed.wire.response import Response, ResponseWarning

MAX_CITED_FILES = 100
MAX_PATHS_PER_WARNING = 10
# Stands for the paths in a warning if they are unknown.
ALL_FILES = "*"

NOT_UTF8_REASON = "A cited file's path must be UTF-8."
LIMIT_REASON = f"An answer cites at most {MAX_CITED_FILES} files."
UNKNOWN_AUTHOR_REASON = "A concurrent run in the same container may be the author."
EVICTED_REASON = "The snapshot from before the commands was removed to free space."


class _Span(NamedTuple):
    """The position at which a file is cited."""

    path: str
    start_index: int = 0
    end_index: int = 0


@dataclass
class AnswerCiter:
    """Builds the citations of one answer of `response`.

    `earlier_call_ids` are the calls that previous responses have made for the same user message.
    """

    stores: Stores
    lease: ContainerLease
    response: Response
    earlier_call_ids: Sequence[str]
    _omitted_paths: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    async def cite_files(self, text: str) -> list[ContainerFileCitation]:
        """Return the annotations for `text`, and add a warning to the response for the files that cannot be cited."""
        if self.lease.start_snapshot is None and not self.earlier_call_ids and not find_links(text):
            return []
        try:
            return await self._build_annotations(text)
        except ApiError as error:
            # The answer is valid without citations, for example if the container has just been deleted.
            self._omitted_paths[str(error)].append(ALL_FILES)
            self._add_warnings(cited_paths=())
            return []

    async def _build_annotations(self, text: str) -> list[ContainerFileCitation]:
        container = self.lease.container
        tree, uploads = await container.directory.load_tree(), await container.files.list_upload_rows()
        spans, files = await self._resolve_links(tree, uploads, text)
        results = await self._list_results(tree, uploads)
        select_files = partial(self._select_citable, files, results)
        citable_files = await offload_if_large(len(results), select_files)
        spans += [_Span(path) for path in citable_files if path not in files]
        # A conversation keeps its copy of the answer when the response is deleted.
        owner_id = self.response.id if self.response.store and not self.response.conversation else None
        records = await container.files.retain_files(citable_files, owner_id)
        self._add_warnings(records)
        return [
            ContainerFileCitation(container.id, record.id, record.filename, span.start_index, span.end_index)
            for span in spans
            if (record := records.get(span.path))
        ]

    async def _resolve_links(
        self, tree: FileTree, uploads: Sequence[FileRecord], text: str
    ) -> tuple[list[_Span], dict[str, Entry]]:
        """Return the links in `text` that denote files, and those files."""
        spans, files = [], {}
        for link in sorted(find_links(text), key=attrgetter("is_bare")):
            matches = await tree.find_files(path for path, _ in link.candidates)
            if match := next((candidate for candidate in link.candidates if candidate[0] in matches), None):
                path, end_index = match
                # A bare path is often a link's label, or names an input without offering it.
                if not (link.is_bare and (path in files or _find_uploaded_paths(uploads, {path: matches[path]}))):
                    spans.append(_Span(path, link.start_index, end_index))
                    files[path] = matches[path]
        return sorted(spans, key=attrgetter("start_index")), files

    async def _list_results(self, tree: FileTree, uploads: Sequence[FileRecord]) -> dict[str, Entry]:
        """Return the files that the turn's own commands have made or changed."""
        results: dict[str, Entry] = {}
        try:
            async for files, tracker in self._iterate_changes(tree):
                for path in _find_uploaded_paths(uploads, files):
                    del files[path]
                # While captures fail, the start snapshot lacks the files of earlier runs too.
                if tracker and (tracker.peers or tree.capture_error):
                    files = await asyncio.to_thread(self._select_own_files, files, tracker)
                results |= files
        except MissingObjectError:
            self._omitted_paths[EVICTED_REASON].append(ALL_FILES)
        extracted_paths = await find_extracted_paths(self.lease, tree, uploads, results)
        return {path: entry for path, entry in results.items() if path not in extracted_paths}

    async def _iterate_changes(self, tree: FileTree) -> AsyncIterator[tuple[dict[str, Entry], WriteTracker | None]]:
        """Yield the files that changed during each response of the turn, with that response's tracker."""
        container, references = self.lease.container, ReferenceStore(self.stores.database)
        if self.lease.start_snapshot is not None:
            yield await tree.list_changed_files(self.lease.start_snapshot), self.lease.write_tracker
        project, call_ids = container.record.project, self.earlier_call_ids
        calls = await self.stores.calls.list_by_ids(project, call_ids) if call_ids else []
        for response_id in {call.response_id for call in calls}:
            start, end = [await references.find_digest(project, response_id, name) for name in (START, END)]
            tracker = container.write_trackers.find_finished(response_id)
            if start is not None and end is not None:
                written = await FileTree(tree.reader, end).list_changed_files(start)
                present = await tree.find_files(written)
                files = {path: entry for path, entry in present.items() if entry.digest == written[path].digest}
                yield files, tracker
            elif tracker:
                # An explicit container retains no snapshot of a response with `store: false`.
                all_files = await tree.list_changed_files(EMPTY)
                yield await asyncio.to_thread(self._select_written_during, all_files, tracker), tracker

    def _select_written_during(self, files: dict[str, Entry], tracker: WriteTracker) -> dict[str, Entry]:
        """Return those `files` that were last written while the tracker's commands were executing. It blocks."""
        find_ctime, is_executing_at = self.lease.container.files.workspace.find_ctime, tracker.activity.is_executing_at
        return {path: entry for path, entry in files.items() if is_executing_at(find_ctime(path) or 0)}

    def _select_own_files(self, files: dict[str, Entry], tracker: WriteTracker) -> dict[str, Entry]:
        """Leave out the files that concurrent runs wrote. It blocks."""
        own_files = {}
        for path, entry in files.items():
            changed_ns = self.lease.container.files.workspace.find_ctime(path)
            match "other" if changed_ns is None else tracker.find_author(path, changed_ns):
                case "self":
                    own_files[path] = entry
                case "unknown":
                    self._omitted_paths[UNKNOWN_AUTHOR_REASON].append(path)
        return own_files

    def _select_citable(self, linked_files: dict[str, Entry], results: dict[str, Entry]) -> dict[str, Entry]:
        """Return up to `MAX_CITED_FILES` files: the linked ones first, and then the shallowest."""
        shallowest_first = dict(sorted(results.items(), key=lambda item: (item[0].count("/"), item[0])))
        citable_files: dict[str, Entry] = {}
        for path, entry in (linked_files | shallowest_first).items():
            if not is_utf8(path):
                self._omitted_paths[NOT_UTF8_REASON].append(path)
            elif len(citable_files) < MAX_CITED_FILES:
                citable_files[path] = entry
            else:
                self._omitted_paths[LIMIT_REASON].append(path)
        return citable_files

    def _add_warnings(self, cited_paths: Collection[str]) -> None:
        """Replace the warnings of the response's previous answer, if it had one."""
        warnings = [warning for warning in self.response.warnings or () if warning.code != "file_not_cited"]
        for reason, omitted_paths in self._omitted_paths.items():
            if paths := [path for path in dict.fromkeys(omitted_paths) if path not in cited_paths]:
                warnings.append(_build_warning(reason, paths))
        self.response.warnings = warnings or UNSET


def _find_uploaded_paths(uploads: Sequence[FileRecord], files: dict[str, Entry]) -> set[str]:
    """Return the paths of those `files` that are as they were uploaded."""
    matches = (row for row in uploads if row.path in files and is_same_version(row, files[row.path]))
    return {row.path for row in matches if row.source == "user"}


def _build_warning(reason: str, paths: list[str]) -> ResponseWarning:
    names = [
        f"{WORKSPACE}/{os.fsencode(path).decode(errors='backslashreplace')}" for path in paths[:MAX_PATHS_PER_WARNING]
    ]
    remainder = f" and {len(paths) - len(names)} more" if len(paths) > len(names) else ""
    return ResponseWarning("file_not_cited", f"Not cited: {', '.join(names)}{remainder}. {reason}")

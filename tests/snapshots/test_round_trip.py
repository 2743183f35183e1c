"""Random trees and edits, from fixed seeds. `WORKSHED_EXAMPLES` sets their number."""

import os
import random
import stat

import pytest

from tests.snapshots.support import build_response_reference, describe_tree, edit_tree
from workshed.snapshots import manifest
from workshed.store.snapshot_objects import EMPTY, snapshot_objects, snapshot_usage
from workshed.store.snapshot_references import snapshot_references


def list_changed_paths(old_tree, new_tree):
    old_files, new_files = (
        {path: (mode, content) for path, (mode, _, content, _) in tree.items() if not stat.S_ISDIR(mode)}
        for tree in (old_tree, new_tree)
    )
    return {path for path in old_files | new_files if old_files.get(path) != new_files.get(path)}


@pytest.mark.parametrize("seed", range(int(os.environ.get("WORKSHED_EXAMPLES", 2))))
async def test_every_snapshot_of_random_edits_is_exact(harness, monkeypatch, seed):
    # Short pages, so that small trees have indexes and nested extents.
    monkeypatch.setattr(manifest, "AVERAGE_PAGE_LENGTH", 3)
    random_generator = random.Random(seed)
    working_copy, data_directory = harness.open_working_copy("cntr_a", is_new=True)
    history = [(EMPTY, {})]
    for index in range(25):
        for _ in range(random_generator.choice([1, 1, 3, 15])):
            edit_tree(data_directory.parent, random_generator)
        snapshot = await working_copy.capture([build_response_reference("cntr_a", f"resp_{index}")])
        tree, (old_snapshot, old_tree) = describe_tree(data_directory.parent), history[-1]
        assert {path async for path, _ in harness.reader.walk(snapshot)} - {"data", "home"} == tree.keys()
        changed_paths = {change.path async for change in harness.reader.diff(old_snapshot, snapshot)}
        assert changed_paths >= list_changed_paths(old_tree, tree)
        assert all(old_tree.get(path) != tree.get(path) for path in changed_paths)
        history.append((snapshot, tree))

    for snapshot, tree in history:
        assert await harness.restore_tree(snapshot) == tree
    for path, (mode, _, content, _) in tree.items():
        entry = await harness.reader.find_entry(snapshot, path)
        assert entry.mode == mode
        assert not entry.is_file or b"".join([part async for part in harness.reader.read_file(entry.digest)]) == content
    await harness.check_invariants()

    # The id depends only on the files: not on the history of captures, nor on a restore.
    await working_copy.close()
    assert await harness.open_working_copy("cntr_a", is_new=True)[0].capture() == snapshot
    clone, _ = harness.open_working_copy("cntr_b")
    await clone.restore(snapshot, None)
    assert await clone.capture() == snapshot

    await harness.delete_container("cntr_a")
    assert await harness.restore_tree(snapshot) == tree
    await harness.check_invariants()
    await harness.delete_container("cntr_b")
    await harness.check_invariants()
    for table in (snapshot_objects, snapshot_references, snapshot_usage):
        assert await harness.list_rows(table) == []

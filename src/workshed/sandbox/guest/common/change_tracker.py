"""Detects with inotify that a directory tree is unchanged, which avoids a scan of its files."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Iterator
from typing import TypeVar

# A write, a change of attributes, a close after writing, a move, a creation or a removal; reported once.
_CHANGE_MASK = 0x2 | 0x4 | 0x8 | 0xC0 | 0x100 | 0x200 | 0x400 | 0x800 | 0x80000000
_EVENT_HEADER = struct.Struct("iIII")
_OVERFLOW_WATCH = -1

Tree = TypeVar("Tree")


class ChangeTracker:
    """Tracks trees, each keyed by any object. A tree counts as changed unless inotify proves otherwise. Thread-safe."""

    def __init__(self, is_enabled: bool = True) -> None:
        self._is_enabled = is_enabled
        self._libc = ctypes.CDLL(None)
        self._inotify_fd = -1
        self._lock = threading.Lock()
        self._unchanged_trees: set[object] = set()
        self._trees_by_watch: dict[int, set[object]] = {}
        self._watches_by_tree: dict[object, set[int]] = {}

    def is_unchanged(self, tree: object) -> bool:
        with self._lock:
            if tree in self._unchanged_trees:
                self._process_events()
            return tree in self._unchanged_trees

    def select_changed(self, trees: set[Tree]) -> set[Tree]:
        with self._lock:
            if self._inotify_fd >= 0:
                self._process_events()
            return trees - self._unchanged_trees

    def begin_scan(self, tree: object, should_watch: bool) -> None:
        """Start a scan of `tree`. The caller must call `watch_directory` on each directory before listing it."""
        with self._lock:
            if should_watch and self._is_enabled and self._inotify_fd < 0:
                self._inotify_fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if should_watch and self._inotify_fd >= 0:
                self._process_events()
                self._unchanged_trees.add(tree)
            else:
                self._unchanged_trees.discard(tree)

    def watch_directory(self, tree: object, directory_fd: int) -> None:
        with self._lock:
            if tree not in self._unchanged_trees:
                return
            watch = self._libc.inotify_add_watch(self._inotify_fd, b"/proc/self/fd/%d" % directory_fd, _CHANGE_MASK)
            if watch < 0:
                self._unchanged_trees.discard(tree)
            else:
                self._trees_by_watch.setdefault(watch, set()).add(tree)
                self._watches_by_tree.setdefault(tree, set()).add(watch)

    def remove_watches(self, tree: object) -> None:
        with self._lock:
            self._unchanged_trees.discard(tree)
            for watch in self._watches_by_tree.pop(tree, ()):
                self._trees_by_watch[watch].remove(tree)
                if not self._trees_by_watch[watch]:
                    del self._trees_by_watch[watch]
                    self._libc.inotify_rm_watch(self._inotify_fd, watch)

    def _process_events(self) -> None:
        for watch in self._read_triggered_watches():
            if watch == _OVERFLOW_WATCH:
                self._unchanged_trees.clear()
            for tree in self._trees_by_watch.pop(watch, ()):
                self._unchanged_trees.discard(tree)
                self._watches_by_tree[tree].remove(watch)

    def _read_triggered_watches(self) -> Iterator[int]:
        while True:
            try:
                events = os.read(self._inotify_fd, 65536)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(events):
                watch, _, _, name_length = _EVENT_HEADER.unpack_from(events, offset)
                offset += _EVENT_HEADER.size + name_length
                yield watch

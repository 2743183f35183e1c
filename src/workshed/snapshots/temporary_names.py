"""Detects with inotify that a directory entry was created and removed again.

It may have been a hard link. A write through it raises no event in the directory of the file's other name.
"""

import ctypes
import os
import struct
import threading
from dataclasses import dataclass, field

IN_MOVED_TO, IN_CREATE, IN_DELETE, IN_Q_OVERFLOW, IN_IGNORED, IN_ISDIR = 0x80, 0x100, 0x200, 0x4000, 0x8000, 0x40000000
MAX_LOGGED_NAMES = 1000
# The queue is read once, since a command can fill it without end. One that is half as long counts as an overflow.
READ_BYTES = 2**20

_EVENT_HEADER = struct.Struct("iIII")


@dataclass(eq=False)
class NameLog:
    """The names that were added to or removed from some directories, each with its directory's watch."""

    names: set[tuple[int, bytes]] = field(default_factory=set)
    may_have_temporary_name: bool = False


class NameTracker:
    """Writes the events of each watched directory to its log. Thread-safe."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._inotify_descriptor = -1
        self._lock = threading.Lock()
        self._logs_by_watch: dict[int, NameLog] = {}

    def add_watch(self, directory_descriptor: int, log: NameLog) -> int | None:
        """Return the directory's watch, or None if the kernel refuses one."""
        with self._lock:
            if self._inotify_descriptor < 0:
                self._inotify_descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            path, mask = b"/proc/self/fd/%d" % directory_descriptor, IN_CREATE | IN_MOVED_TO | IN_DELETE
            if (watch := self._libc.inotify_add_watch(self._inotify_descriptor, path, mask)) < 0:
                return None
            self._logs_by_watch[watch] = log
            return int(watch)

    def remove_watch(self, watch: int, log: NameLog) -> None:
        with self._lock:
            if self._logs_by_watch.get(watch) is log:
                del self._logs_by_watch[watch]
                self._libc.inotify_rm_watch(self._inotify_descriptor, watch)

    def take_entries(self, log: NameLog) -> NameLog:
        """Return a copy of `log` with all events until now, and clear it."""
        with self._lock:
            if self._logs_by_watch:
                self._process_events()
            entries = NameLog(log.names, log.may_have_temporary_name)
            log.names, log.may_have_temporary_name = set(), False
            return entries

    def _process_events(self) -> None:
        try:
            events = os.read(self._inotify_descriptor, READ_BYTES)
        except BlockingIOError:
            return
        offset, is_incomplete = 0, len(events) > READ_BYTES // 2
        while offset < len(events):
            watch, mask, _, name_length = _EVENT_HEADER.unpack_from(events, offset)
            offset += _EVENT_HEADER.size + name_length
            is_incomplete |= bool(mask & IN_Q_OVERFLOW)
            if mask & IN_IGNORED:
                self._logs_by_watch.pop(watch, None)
            elif log := self._logs_by_watch.get(watch):
                name = watch, events[offset - name_length : offset]
                # A new directory has no watch yet, so it may have had any entry.
                is_new_directory = mask == IN_CREATE | IN_ISDIR
                if name in log.names or is_new_directory or len(log.names) >= MAX_LOGGED_NAMES:
                    log.may_have_temporary_name = True
                else:
                    log.names.add(name)
        if is_incomplete:
            for log in self._logs_by_watch.values():
                log.may_have_temporary_name = True

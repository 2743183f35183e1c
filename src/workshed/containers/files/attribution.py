"""Attributes a file to one of the runs that share a container.

All commands of a container run as one user, and no unprivileged kernel interface names the process that wrote a file.
So a file belongs to the run that was executing a command at the file's ctime, which no command can set. If several
were, or none, it belongs to the one whose commands mention the most components of its path.
"""

import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal

from workshed.snapshots.change_cache import read_file_clock

# Of finished runs. A later response of the same turn may have to cite their files.
MAX_RETAINED_TRACKERS = 64
_WORD = re.compile(r"[\w-]+")

type Author = Literal["self", "other", "unknown"]


@dataclass(slots=True)
class Interval:
    """The time during which commands were executing, in nanoseconds since the epoch."""

    start_ns: int
    end_ns: float = math.inf
    # The commands continue as a job, so the interval does not end with their call.
    has_job: bool = False


@dataclass(slots=True)
class _Activity:
    """When one run's commands were executing, and the words in them."""

    intervals: list[Interval] = field(default_factory=list)
    words: set[str] = field(default_factory=set)

    def has_started_by(self, time_ns: int) -> bool:
        return bool(self.intervals) and self.intervals[0].start_ns <= time_ns

    def is_executing_at(self, time_ns: int) -> bool:
        return any(interval.start_ns <= time_ns <= interval.end_ns for interval in self.intervals)

    def count_mentions(self, components: list[set[str]]) -> int:
        return sum(words <= self.words for words in components)


class WriteTracker:
    """The activity of one run, and of the runs that overlap with it."""

    def __init__(self) -> None:
        self.activity = _Activity()
        self.peers: list[_Activity] = []
        self.has_concurrent_upload = False

    def has_concurrent_writer(self) -> bool:
        """Return whether another run or an upload may have changed files since this run's first command."""
        if not self.activity.intervals:
            return False
        start_ns = self.activity.intervals[0].start_ns
        peer_intervals = (interval for peer in self.peers for interval in peer.intervals)
        return self.has_concurrent_upload or any(interval.end_ns >= start_ns for interval in peer_intervals)

    @contextmanager
    def track_commands(self, commands: Sequence[str]) -> Iterator[Interval]:
        """Record that `commands` execute during the block."""
        self.activity.words.update(_WORD.findall("\n".join(commands)))
        self.activity.intervals.append(interval := Interval(read_file_clock()))
        try:
            yield interval
        finally:
            if not interval.has_job:
                interval.end_ns = time.clock_gettime_ns(time.CLOCK_REALTIME)

    def find_author(self, path: str, changed_ns: int) -> Author:
        """Return which run wrote `path`, whose ctime is `changed_ns`."""
        activities = [self.activity, *self.peers]
        candidates = [activity for activity in activities if activity.is_executing_at(changed_ns)]
        # A process that outlived its command may have written it.
        candidates = candidates or [activity for activity in activities if activity.has_started_by(changed_ns)]
        if not candidates or candidates[0] is not self.activity:
            return "other"
        components = _split_components(path)
        own_count, *peer_counts = (activity.count_mentions(components) for activity in candidates)
        if own_count > max(peer_counts, default=-1) or own_count == len(components):
            return "self"
        return "unknown" if own_count == max(peer_counts) else "other"


class WriteTrackers:
    """The trackers of one container's runs."""

    def __init__(self) -> None:
        self._active: set[WriteTracker] = set()
        self._retained: dict[str, WriteTracker] = {}

    def add_tracker(self, tracker: WriteTracker) -> None:
        for other in self._active:
            other.peers.append(tracker.activity)
            tracker.peers.append(other.activity)
        self._active.add(tracker)

    def record_upload(self) -> None:
        for tracker in self._active:
            tracker.has_concurrent_upload |= bool(tracker.activity.intervals)

    def finish_tracker(self, tracker: WriteTracker, response_id: str) -> None:
        """Stop adding peers to `tracker`. `response_id` is empty for a command without a model."""
        self._active.remove(tracker)
        if not tracker.peers:
            # Only a comparison with peers needs them, and they can be many.
            tracker.activity.words.clear()
        if response_id and tracker.activity.intervals:
            self._retained[response_id] = tracker
            if len(self._retained) > MAX_RETAINED_TRACKERS:
                del self._retained[next(iter(self._retained))]

    def find_finished(self, response_id: str) -> WriteTracker | None:
        """Return the tracker of a recent run that executed commands."""
        return self._retained.get(response_id)


def _split_components(path: str) -> list[set[str]]:
    """Return the words of each directory name in `path`, and of the file name without its suffix."""
    parsed = PurePosixPath(path)
    return [set(_WORD.findall(name)) for name in (*parsed.parent.parts, parsed.stem)]

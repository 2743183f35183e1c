"""A minimal event loop. Importing asyncio would triple a container's start time and idle memory."""

import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Reactor:
    """Runs callbacks for readable descriptors and for timers."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._timers: dict[Callable[[], object], float] = {}

    def add_reader(self, fd: int, on_readable: "Callable[[], object]") -> None:
        self._readers[fd] = on_readable
        self._epoll.register(fd, select.EPOLLIN)

    def remove_reader(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._epoll.unregister(fd)

    def call_later(self, seconds: float, callback: "Callable[[], object]") -> None:
        """Schedule `callback`, unless it is already scheduled."""
        self._timers.setdefault(callback, time.monotonic() + seconds)

    def cancel_timer(self, callback: "Callable[[], object]") -> None:
        self._timers.pop(callback, None)

    def delay_timers(self, seconds: float) -> None:
        self._timers = {callback: deadline + seconds for callback, deadline in self._timers.items()}

    def run_once(self) -> None:
        self._poll(max(0.0, min(self._timers.values()) - time.monotonic()) if self._timers else -1)
        now = time.monotonic()
        if self._timers and min(self._timers.values()) <= now:
            # A poll that SIGSTOP interrupted returns no events, but a request to delay the timers may be pending.
            self._poll(0)
        for callback in [callback for callback, deadline in self._timers.items() if deadline <= now]:
            if self._timers.pop(callback, None):
                callback()

    def _poll(self, timeout_seconds: float) -> None:
        for fd, _ in self._epoll.poll(timeout_seconds):
            if on_readable := self._readers.get(fd):
                on_readable()

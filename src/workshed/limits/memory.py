"""The memory budget of requests in flight, and the limits on what one request may expand to."""

import asyncio
from contextvars import ContextVar, Token
from typing import Self

from workshed.wire.errors import ApiError

MIB = 2**20
# The attachments and referenced items of one request, together.
MAX_EXPANSION_BYTES = 50 * MIB
# A request's content is held as received, as decoded, as stored and as sent to the backend.
COPIES_PER_CONTENT_BYTE = 4

_current_reservation: ContextVar[Reservation | None] = ContextVar("current_reservation", default=None)


class MemoryBudget:
    """Divides `budget_bytes` among the projects that hold memory, with one share reserved for the next project.

    A project's largest request does not count towards its share, so that any valid request can run.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._reservations: dict[str, dict[Reservation, int]] = {}
        self._project_bytes: dict[str, int] = {}

    def allocate(self, reservation: Reservation, size_bytes: int) -> None:
        """Add `size_bytes` to `reservation`. Raise a 429 if that exceeds the share of its project."""
        project = reservation.project
        reservations = self._reservations.get(project) or {}
        project_bytes = self._project_bytes.get(project, 0) + size_bytes
        reservation_bytes = reservations.get(reservation, 0) + size_bytes
        share_bytes = self._budget_bytes // (len(self._reservations) + (1 if reservations else 2))
        if project_bytes > share_bytes:
            largest_bytes = max(reservation_bytes, max(reservations.values(), default=0))
            other_projects_bytes = sum(self._project_bytes.values()) - self._project_bytes.get(project, 0)
            if project_bytes - largest_bytes > share_bytes or other_projects_bytes > 2 * self._budget_bytes:
                raise ApiError(
                    f"The requests in flight of project '{project}' need {project_bytes / MIB:.1f} MiB; its share of "
                    f"request_memory_mib ({self._budget_bytes // MIB}) is {share_bytes / MIB:.1f} MiB. "
                    "Retry when some have finished.",
                    code="rate_limit_exceeded",
                    status=429,
                    headers={"retry-after": "1"},
                )
        reservations[reservation] = reservation_bytes
        self._reservations[project], self._project_bytes[project] = reservations, project_bytes

    def free(self, reservation: Reservation) -> None:
        project = reservation.project
        if reservations := self._reservations.get(project):
            self._project_bytes[project] -= reservations.pop(reservation, 0)
            if not reservations:
                del self._reservations[project], self._project_bytes[project]


class Reservation:
    """The memory of one request. Within `with`, it is what `get_reservation` returns. It is reference-counted."""

    def __init__(self, budget: MemoryBudget | None, project: str) -> None:
        self.project = project
        self.is_active = True
        self._budget = budget
        self._expansion_bytes = 0
        self._reference_count = 1
        self._token: Token[Reservation | None]

    def __enter__(self) -> Self:
        self._token = _current_reservation.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current_reservation.reset(self._token)
        self.release()

    def add_buffer(self, size_bytes: int) -> None:
        """Reserve memory that is held once. Raise a 429 if that exceeds the project's share."""
        if self._budget and self.is_active and size_bytes:
            self._budget.allocate(self, size_bytes)

    def add_content(self, size_bytes: int) -> None:
        """Reserve memory for `size_bytes` of the request's body."""
        self.add_buffer(size_bytes * COPIES_PER_CONTENT_BYTE)

    def check_expansion(self, size_bytes: int, param: str) -> None:
        """Raise a 413 if `size_bytes` more would take the request past `MAX_EXPANSION_BYTES`."""
        if (total_bytes := self._expansion_bytes + size_bytes) > MAX_EXPANSION_BYTES:
            raise ApiError(
                f"The request's attachments and referenced items have {total_bytes} bytes or more; "
                f"the maximum is {MAX_EXPANSION_BYTES} ({MAX_EXPANSION_BYTES // MIB} MiB).",
                param=param,
                code="too_large",
                status=413,
            )

    def add_expansion(self, size_bytes: int, param: str) -> None:
        """Reserve memory for content that the request refers to, once for each time that it does."""
        self.check_expansion(size_bytes, param)
        self.add_content(size_bytes)
        self._expansion_bytes += size_bytes

    def create_sibling(self) -> Reservation:
        """Return an empty reservation of the same project, for memory that is freed before this one's."""
        return Reservation(self._budget, self.project)

    def retain(self) -> Self:
        self._reference_count += 1
        return self

    def retain_until(self, future: asyncio.Future[None]) -> None:
        """Hold the memory until `future` is done, for work that outlives its request."""
        self.retain()
        future.add_done_callback(lambda _: self.release())

    def release(self) -> None:
        self._reference_count -= 1
        self.is_active = self._reference_count > 0
        if self._budget and not self.is_active:
            self._budget.free(self)


def get_reservation() -> Reservation:
    """Return the current request's reservation. Outside a request, return one that only limits the expansion."""
    reservation = _current_reservation.get()
    return reservation if reservation and reservation.is_active else Reservation(None, "")

"""The limit on a project's requests per minute."""

import hmac
import math
import time
from collections.abc import Iterable

from workshed.store.database import Database
from workshed.store.limits import take_request_token
from workshed.store.sealing import Sealer
from workshed.wire.errors import ApiError

FORWARDED_HEADER = b"x-workshed-counted"


class RateLimiter:
    """A token bucket for each project, sized for one minute's requests. Replicas share it through the database."""

    def __init__(self, database: Database, sealer: Sealer) -> None:
        self._database = database
        self._forwarding_token = sealer.compute_digest(FORWARDED_HEADER).encode()
        # For a request that this replica has counted and forwards to another.
        self.forwarding_headers = {FORWARDED_HEADER.decode(): self._forwarding_token.decode()}
        self._full_at: dict[str, float] = {}
        # Avoids a query while a project's shared bucket is known to be empty.
        self._empty_until: dict[str, float] = {}

    def is_forwarded(self, headers: Iterable[tuple[bytes, bytes]]) -> bool:
        """Return True if another replica has counted the request. A client cannot forge the header."""
        return any(
            name == FORWARDED_HEADER and hmac.compare_digest(value, self._forwarding_token) for name, value in headers
        )

    async def count_request(self, project: str, per_minute: int | None) -> None:
        """Raise a 429 if `project` has exceeded `per_minute`."""
        if per_minute is None:
            return
        if self._database.is_shared:
            wait_seconds = await self._take_shared_token(project, 60 / per_minute)
        else:
            wait_seconds = self._take_local_token(project, 60 / per_minute)
        if wait_seconds:
            raise build_limit_error(project, "limits.requests_per_minute", per_minute, math.ceil(wait_seconds))

    def _take_local_token(self, project: str, interval_seconds: float) -> float:
        now = time.monotonic()
        full_at = max(self._full_at.get(project, now), now) + interval_seconds
        if (wait_seconds := full_at - now - 60) > 1e-6:
            return wait_seconds
        self._full_at[project] = full_at
        return 0

    async def _take_shared_token(self, project: str, interval_seconds: float) -> float:
        if (wait_seconds := self._empty_until.get(project, 0) - time.monotonic()) <= 0:
            wait_seconds = await take_request_token(self._database, project, interval_seconds)
            self._empty_until[project] = time.monotonic() + wait_seconds
        return wait_seconds


def build_limit_error(project: str, setting: str, value: int, retry_after_seconds: int) -> ApiError:
    return ApiError(
        f"Project '{project}' has reached {setting} ({value}). Retry after {retry_after_seconds} seconds.",
        code="rate_limit_exceeded",
        status=429,
        headers={"retry-after": str(retry_after_seconds)},
    )

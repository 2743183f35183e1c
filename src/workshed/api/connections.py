"""The clients' open connections. Limits their number, and closes those that stall or whose key is revoked."""

import asyncio
import resource
import time
from collections import Counter
from typing import Protocol

from workshed.limits.memory import MemoryBudget
from workshed.store.keys import KeyStore
from workshed.wire.errors import ApiError

MAX_ANONYMOUS_CONNECTIONS = 4096
MAX_CONNECTIONS_PER_PROJECT = 4096
POLL_INTERVAL_SECONDS = 0.5


class ConnectionProtocol(Protocol):
    transport: asyncio.Transport

    def check_timeouts(self, now: float) -> None:
        """Close the connection if its client has stalled."""

    def close_with_error(self, error: ApiError) -> None:
        """Close the connection, and send `error` first if the protocol allows that now."""


class Connection:
    """One TCP connection. Its `protocol` changes when it is upgraded to a WebSocket."""

    def __init__(self, protocol: ConnectionProtocol) -> None:
        self.protocol = protocol
        # The project of the last request that had a valid key.
        self.project: str | None = None
        self.aborted: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def signal_abort(self) -> None:
        if not self.aborted.done():
            self.aborted.set_result(None)


class Connections:
    """The registry of open connections. One is anonymous until it has sent a request with a valid key."""

    def __init__(self, keys: KeyStore, memory_budget: MemoryBudget) -> None:
        self.memory_budget = memory_budget
        # By request id: the id of the key, and the connection, of each request in flight whose key can be revoked.
        self.revocable_requests: dict[str, tuple[str, Connection]] = {}
        self._keys = keys
        self._open_connections: set[Connection] = set()
        # Oldest first.
        self._anonymous_connections: dict[Connection, None] = {}
        self._project_counts: Counter[str] = Counter()
        # Neither kind may exhaust the file descriptors.
        descriptor_share = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._max_anonymous = min(MAX_ANONYMOUS_CONNECTIONS, descriptor_share)
        self._max_per_project = min(MAX_CONNECTIONS_PER_PROJECT, descriptor_share)

    def add(self, connection: Connection) -> None:
        """Register `connection`. Above the limit, close the oldest anonymous one, so that a new client can connect."""
        self._open_connections.add(connection)
        self._anonymous_connections[connection] = None
        if len(self._anonymous_connections) > self._max_anonymous:
            oldest = next(iter(self._anonymous_connections))
            del self._anonymous_connections[oldest]
            oldest.protocol.transport.abort()

    def assign_project(self, connection: Connection, project: str) -> None:
        """Count `connection` as one of `project`. Raise a 429 if that has too many."""
        if connection.project == project or connection not in self._open_connections:
            return
        if self._project_counts[project] >= self._max_per_project:
            raise ApiError(
                f"Project '{project}' has {self._max_per_project} connections open, which is the maximum.",
                code="rate_limit_exceeded",
                status=429,
                headers={"retry-after": "1", "connection": "close"},
            )
        self._remove_from_counts(connection)
        connection.project = project
        self._project_counts[project] += 1

    def remove(self, connection: Connection) -> None:
        self._open_connections.discard(connection)
        self._remove_from_counts(connection)
        connection.signal_abort()

    def signal_shutdown(self) -> None:
        for connection in self._open_connections:
            connection.signal_abort()

    async def close_stalled(self) -> None:
        """Close the connections that have timed out. One pass over all costs less than a timer for each request."""
        now = time.monotonic()
        for connection in list(self._open_connections):
            connection.protocol.check_timeouts(now)

    async def close_revoked(self) -> None:
        """Close the connections whose key is revoked. It polls the database, since another process revokes keys."""
        if key_ids := {key_id for key_id, _ in self.revocable_requests.values()}:
            revoked_ids = await self._keys.find_revoked(key_ids)
            for key_id, connection in list(self.revocable_requests.values()):
                if key_id in revoked_ids:
                    error = ApiError("The API key has been revoked.", code="invalid_api_key", status=401)
                    connection.protocol.close_with_error(error)

    def _remove_from_counts(self, connection: Connection) -> None:
        self._anonymous_connections.pop(connection, None)
        if connection.project is not None:
            self._project_counts[connection.project] -= 1

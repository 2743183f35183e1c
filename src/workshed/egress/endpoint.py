"""The interface between a sandbox backend and the proxy.

A socket stays in the network namespace where it was created, so a local sandbox passes its listeners to the server. A
remote sandbox relays each connection and DNS query instead.
"""

import socket
from typing import NamedTuple, Protocol

# An uncommon port, because the container's own servers cannot use it.
PROXY_ADDRESS = ("127.0.0.1", 31080)
# The container's DNS resolves every allowed name to this address.
TRANSPARENT_ADDRESS = "127.0.0.2"


class Listeners(NamedTuple):
    """A sandbox's listening sockets. Only `proxy` is set where transparent proxying is not permitted."""

    proxy: socket.socket
    http: socket.socket | None = None
    https: socket.socket | None = None
    dns: socket.socket | None = None


class BlockedRequests:
    """The reasons for the most recent blocked requests, which are appended to a command's result."""

    MAX_REASONS = 20

    def __init__(self) -> None:
        self.count = 0
        # The value of `count` at the last call of `report_since`.
        self.reported_count = 0
        self._sequence_by_reason: dict[str, int] = {}

    def add(self, reason: str) -> None:
        self.count += 1
        self._sequence_by_reason.pop(reason, None)
        self._sequence_by_reason[reason] = self.count
        if len(self._sequence_by_reason) > self.MAX_REASONS:
            del self._sequence_by_reason[next(iter(self._sequence_by_reason))]

    def report_since(self, count: int) -> list[str]:
        """Return the reasons that were added after the counter was `count`, and mark all as reported."""
        self.reported_count = self.count
        return [reason for reason, sequence in self._sequence_by_reason.items() if sequence > count]


class EgressEndpoint(Protocol):
    """The proxy as one sandbox sees it. `Gateway` implements it."""

    is_transparent: bool
    blocked_requests: BlockedRequests

    def open(self, listeners: Listeners) -> None:
        """Start serving `listeners`, and take ownership of the sockets."""

    async def accept_connection(self, accepted_socket: socket.socket, is_tls: bool) -> None:
        """Start serving one connection once a slot is free. `is_tls` means that it was made to port 443."""

    def answer_dns_query(self, query: bytes) -> bytes | None:
        """Return the reply to one DNS datagram, or None if it is not a valid query."""

    async def close(self) -> None:
        """Close all sockets and connections, after the sandbox has stopped."""

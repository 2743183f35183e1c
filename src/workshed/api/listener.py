"""Accepts connections at a rate that leaves most of the event loop's time to those that are already open."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress

BACKLOG = 4096
# The kernel holds a connection this long for its first byte, so an idle one costs the server nothing.
DEFER_ACCEPT_SECONDS = 7
# An iteration of the event loop accepts one connection, and one more for each such interval that it took.
ACCEPT_INTERVAL_SECONDS = 0.0005
MAX_ACCEPTS_PER_ITERATION = 32
ERROR_PAUSE_SECONDS = 0.1


def start_listening(listener: socket.socket) -> None:
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Some sandboxed kernels lack the option.
    with suppress(OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, DEFER_ACCEPT_SECONDS)
    listener.setblocking(False)
    listener.listen(BACKLOG)


class Acceptor:
    """Accepts the connections of `listener` and attaches a protocol to each, until it is closed."""

    def __init__(self, listener: socket.socket, create_protocol: Callable[[], asyncio.Protocol]) -> None:
        self._listener = listener
        self._create_protocol = create_protocol
        self._loop = asyncio.get_running_loop()
        self._last_batch_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        self._watch_listener()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _watch_listener(self) -> None:
        if (descriptor := self._listener.fileno()) >= 0:
            self._loop.add_reader(descriptor, self._accept_batch)

    def _accept_batch(self) -> None:
        interval_count = int((time.monotonic() - self._last_batch_at) / ACCEPT_INTERVAL_SECONDS)
        for _ in range(min(1 + interval_count, MAX_ACCEPTS_PER_ITERATION)):
            try:
                client, _ = self._listener.accept()
            except BlockingIOError, ConnectionError:
                break
            except OSError:
                # Out of descriptors or memory. The listener stays readable, so the loop would spin.
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(ERROR_PAUSE_SECONDS, self._watch_listener)
                break
            if _is_closed_by_peer(client):
                client.close()
            else:
                self._tasks.add(task := self._loop.create_task(self._attach_protocol(client)))
                task.add_done_callback(self._tasks.discard)
        self._last_batch_at = time.monotonic()

    async def _attach_protocol(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._create_protocol, client)
        except OSError:
            client.close()


def _is_closed_by_peer(client: socket.socket) -> bool:
    try:
        return not client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)

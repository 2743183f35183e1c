"""The proxy's front end for one container."""

import asyncio
import logging
import socket
from contextlib import suppress

from workshed.egress.endpoint import TRANSPARENT_ADDRESS, BlockedRequests, Listeners
from workshed.egress.names import normalize_host
from workshed.egress.policy import Policy
from workshed.egress.proxy import dns
from workshed.egress.proxy.connection import Connection, ConnectionContext
from workshed.egress.proxy.context import ProxyContext
from workshed.egress.proxy.streams import Stream, TimeSlicer
from workshed.egress.routes import BlockedError
from workshed.store.egress import EgressRecord, EgressRecorder

# Per container. DNS lookups and certificate generation run on threads that all containers share.
MAX_THREADS = 4

logger = logging.getLogger(__name__)


class Gateway:
    """Serves one container's listeners. They identify the container, so the proxy needs no password."""

    def __init__(self, proxy: ProxyContext, policy: Policy, recorder: EgressRecorder) -> None:
        self.is_transparent = proxy.settings.transparent
        self.blocked_requests = BlockedRequests()
        self._context = ConnectionContext(proxy, policy, asyncio.Semaphore(MAX_THREADS), self._add_record)
        self._recorder = recorder
        self._time_slicer = TimeSlicer()
        self._slots = asyncio.Semaphore(proxy.settings.max_connections)
        self._sockets: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def open(self, listeners: Listeners) -> None:
        for listener in filter(None, listeners):
            listener.setblocking(False)
            self._sockets.append(listener)
            if listener is listeners.dns:
                asyncio.get_running_loop().add_reader(listener, self._serve_dns_query, listener)
            else:
                self._track_task(asyncio.create_task(self._listen(listener, listener is listeners.https)))

    async def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        while self._sockets:
            with self._sockets.pop() as listener:
                asyncio.get_running_loop().remove_reader(listener)
        await self._recorder.flush()

    async def accept_connection(self, accepted_socket: socket.socket, is_tls: bool) -> None:
        loop = asyncio.get_running_loop()
        _, client = await loop.connect_accepted_socket(lambda: Stream(self._time_slicer), accepted_socket)
        try:
            await self._slots.acquire()
        except asyncio.CancelledError:
            client.abort()
            raise
        connection = Connection(self._context, client)
        task = self._track_task(asyncio.create_task(connection.serve(is_tls)))
        # Callbacks, not `finally`, because the task may be cancelled before it starts.
        task.add_done_callback(connection.abort)
        task.add_done_callback(lambda _: self._slots.release())
        if self._is_closed:
            task.cancel()

    def answer_dns_query(self, query: bytes) -> bytes | None:
        question = dns.parse_question(query)
        return dns.build_reply(question, self._resolve_question(question)) if question else None

    async def _listen(self, listener: socket.socket, is_tls: bool) -> None:
        """Accept connections. Those above `max_connections` wait in the kernel's backlog, at no cost to the server."""
        while True:
            try:
                accepted_socket, _ = await asyncio.get_running_loop().sock_accept(listener)
                await self.accept_connection(accepted_socket, is_tls)
            except OSError:
                await asyncio.sleep(0.1)

    def _serve_dns_query(self, listener: socket.socket) -> None:
        with suppress(OSError):
            query, client_address = listener.recvfrom(512)
            if reply := self.answer_dns_query(query):
                listener.sendto(reply, client_address)

    def _resolve_question(self, question: dns.Question) -> str | None:
        try:
            host = normalize_host(question.name)
            self._context.policy.check_target(host)
        except ValueError:
            return None
        except BlockedError as error:
            if question.type == dns.TYPE_A:
                self._add_record(EgressRecord(host, "DNS", refused=True, error=str(error)))
            return None
        return TRANSPARENT_ADDRESS

    def _add_record(self, record: EgressRecord) -> None:
        if record.refused and record.error:
            self.blocked_requests.add(record.error)
        self._recorder.add(record)

    def _track_task(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("A connection of the proxy failed", exc_info=task.exception())

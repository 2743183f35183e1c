"""`/v1/responses` over a WebSocket. Each `stream_id` has its own request queue, and the streams run concurrently."""

import asyncio
import logging
import re
from collections import deque
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec import json, structs
from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from workshed.api.auth import authenticate, check_rate, require_role
from workshed.api.requests import MAX_BODY_BYTES, ApiConnection, check_value_count
from workshed.context.context import Context
from workshed.limits.memory import Reservation, get_reservation
from workshed.runs.task import ForegroundRunTask
from workshed.services.responses import CreateOptions
from workshed.store.replicas import NotOwnerError
from workshed.wire.decoding import decode_object
from workshed.wire.errors import ApiError, ErrorReply, build_internal_error, build_unsupported_error
from workshed.wire.events import WebSocketError
from workshed.wire.request import parse_request
from workshed.wire.sse import SseParser

MAX_STREAMS = 32
MAX_QUEUED_REQUESTS_PER_STREAM = 16
MAX_CONNECTION_SECONDS = 3600

_STREAM_ID = re.compile(r"[A-Za-z0-9_.-]{1,256}")

logger = logging.getLogger(__name__)


class _QueuedRequest(NamedTuple):
    fields: dict[str, Any]
    size_bytes: int
    reservation: Reservation


class _Stream:
    """The requests with one `stream_id`, which run in order. The default stream's `id` is None."""

    def __init__(self, id: str | None) -> None:
        self.id = id
        self.queue: deque[_QueuedRequest] = deque()
        self.worker: asyncio.Task[None] | None = None
        # By response id: the context of the latest response if it has `store=False`. Only this connection has it.
        self.unstored_contexts: dict[str, Context] = {}
        self._context_reservation: Reservation | None = None

    def set_unstored_contexts(self, contexts: dict[str, Context], reservation: Reservation | None) -> None:
        """Replace the contexts, and retain `reservation`, that of the request which created them, while they exist."""
        if self._context_reservation:
            self._context_reservation.release()
        self.unstored_contexts, self._context_reservation = contexts, reservation and reservation.retain()

    def close(self) -> None:
        if self.worker:
            self.worker.cancel()
        while self.queue:
            self.queue.popleft().reservation.release()
        self.set_unstored_contexts({}, None)

    def build_frame(self, event: bytes) -> str:
        """Add the `stream_id` to an encoded event."""
        return (b'%b,"stream_id":"%b"}' % (event[:-1], self.id.encode()) if self.id else event).decode()


class _Session:
    """One WebSocket connection and its streams."""

    def __init__(self, socket: WebSocket, connection: ApiConnection) -> None:
        self._socket = socket
        self._connection = connection
        self._streams: dict[str | None, _Stream] = {}

    async def receive_messages(self) -> None:
        await self._socket.accept()
        try:
            async with asyncio.timeout(MAX_CONNECTION_SECONDS):
                while (message := await self._socket.receive())["type"] == "websocket.receive":
                    with get_reservation().create_sibling():
                        await self._enqueue_request(message.pop("bytes", None) or message.pop("text", "").encode())
        except TimeoutError:
            text = f"This connection has reached its time limit of {MAX_CONNECTION_SECONDS} seconds. Open a new one."
            await self._send_error(ApiError(text, code="websocket_connection_limit_reached"), _Stream(None))
            await self._socket.close()
        finally:
            for stream in self._streams.values():
                stream.close()

    async def _enqueue_request(self, message: bytes) -> None:
        stream = _Stream(None)
        try:
            await check_value_count(message)
            fields = decode_object(message)
            stream = _Stream(_parse_stream_id(fields))
            get_reservation().add_content(len(message))
            if fields.get("type") != "response.create":
                raise build_unsupported_error(f"the event '{str(fields.get('type'))[:100]}'", "type")
            if stream.id and stream.id not in self._streams and sum(map(bool, self._streams)) >= MAX_STREAMS:
                text = f"The connection has {MAX_STREAMS} values of 'stream_id', which is the maximum."
                raise ApiError(text, param="stream_id", code="websocket_stream_limit_reached")
            stream = self._streams.setdefault(stream.id, stream)
            queued_bytes = sum(request.size_bytes for other in self._streams.values() for request in other.queue)
            if len(stream.queue) >= MAX_QUEUED_REQUESTS_PER_STREAM or queued_bytes + len(message) > MAX_BODY_BYTES:
                text = (
                    f"Too many requests are queued; the maximum is {MAX_QUEUED_REQUESTS_PER_STREAM} for each stream, "
                    f"and {MAX_BODY_BYTES} bytes for the connection."
                )
                raise ApiError(text, code="rate_limit_exceeded", status=429)
        except ApiError as error:
            await self._send_error(error, stream)
            return
        stream.queue.append(_QueuedRequest(fields, len(message), get_reservation().retain()))
        if stream.worker is None:
            stream.worker = asyncio.create_task(self._process_queue(stream))

    async def _process_queue(self, stream: _Stream) -> None:
        with suppress(WebSocketDisconnect):
            while stream.queue:
                try:
                    fields, _, reservation = stream.queue.popleft()
                    with reservation:
                        await self._create_response(stream, fields)
                except ApiError as error:
                    await self._send_error(error, stream)
                except WebSocketDisconnect:
                    raise
                except Exception:
                    logger.exception("A WebSocket request failed")
                    await self._send_error(build_internal_error(), stream)
        stream.worker = None

    async def _create_response(self, stream: _Stream, fields: dict[str, Any]) -> None:
        parent = self._take_unstored_context(stream, str(fields.get("previous_response_id")))
        if fields.get("background"):
            raise build_unsupported_error("'background' on a WebSocket", "background")
        # The key may have been revoked since the connection was opened.
        project = (await authenticate(self._socket.scope)).project
        await check_rate(self._connection)
        options = CreateOptions(generates_output=fields.get("generate") is not False, unstored_parent=parent)

        async def create_locally() -> object:
            # Each attempt parses again, because the run modifies the input items, for example by assigning ids.
            request = parse_request({"input": []} | fields | {"stream": True, "generate": True})
            return await self._connection.services.responses.create_response(project, request, options)

        task = await self._connection.forwarder.dispatch_request(
            create_locally,
            partial(self._forward_request, stream, fields),
        )
        if not isinstance(task, ForegroundRunTask):
            return
        try:
            async for batch in task.stream_events():
                for event in batch:
                    await self._socket.send_text(stream.build_frame(event.json))
        finally:
            task.handle_disconnect()
        if context := task.get_unstored_context():
            stream.set_unstored_contexts({task.run.response.id: context}, get_reservation())

    def _take_unstored_context(self, stream: _Stream, response_id: str) -> Context | None:
        """Find a context in any stream. Remove it if `stream` has it, so that a failed continuation ends the chain."""
        for other in self._streams.values():
            if other is not stream and response_id in other.unstored_contexts:
                return other.unstored_contexts[response_id]
        return stream.unstored_contexts.pop(response_id, None)

    async def _forward_request(self, stream: _Stream, fields: dict[str, Any], owner: NotOwnerError) -> Any:
        """Run the request over HTTP on the replica that owns its container. Return None if that is unreachable."""
        if fields.get("generate") is False:
            raise build_unsupported_error("'generate: false' with a container that another replica holds", "generate")
        forwarder, body = self._connection.forwarder, json.encode(fields | {"stream": True})
        reply = await forwarder.send_request(owner, "POST", "/v1/responses", self._connection.forwarding_headers, body)
        if reply and not reply.ok:
            error = json.decode(await reply.read(), type=ErrorReply).error
            raise ApiError(error.message, param=error.param, code=error.code, status=reply.status)
        if reply:
            parser = SseParser()
            async with aclosing(forwarder.iterate_chunks(owner, reply)) as chunks:
                async for chunk in chunks:
                    for event in parser.feed(chunk):
                        if event != b"[DONE]":
                            await self._socket.send_text(stream.build_frame(event))
        return reply

    async def _send_error(self, error: ApiError, stream: _Stream) -> None:
        await self._socket.send_text(stream.build_frame(encode_error_event(error)))


def encode_error_event(error: ApiError) -> bytes:
    # Open Responses requires a code here, though not over HTTP.
    return json.encode(WebSocketError(error.status, structs.replace(error.to_wire(), code=error.code or error.type)))


def _parse_stream_id(fields: dict[str, Any]) -> str | None:
    stream_id = fields.get("stream_id")
    if stream_id is None or (isinstance(stream_id, str) and _STREAM_ID.fullmatch(stream_id)):
        return stream_id
    message = "'stream_id' must have 1 to 256 characters from A-Z, a-z, 0-9, '_', '.' and '-'."
    raise ApiError(message, param="stream_id", code="invalid_stream_id")


async def serve_responses(socket: WebSocket) -> None:
    """Create responses over one connection.

    The client sends a `CreateRequest` with the `type` `response.create`, and optionally `stream_id` and `generate`.
    The server sends each `StreamEvent` of the response, or one `WebSocketError`, with the request's `stream_id`.
    """
    connection = ApiConnection(socket.scope)
    require_role(connection, "member", "operator")
    await check_rate(connection)
    connection.reject_query()
    with suppress(WebSocketDisconnect):
        await _Session(socket, connection).receive_messages()


ROUTES = [WebSocketRoute("/v1/responses", serve_responses)]

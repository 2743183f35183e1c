"""Replies: JSON, file downloads and server-sent events."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO
from urllib.parse import quote

from msgspec import json
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from workshed.limits.memory import get_reservation
from workshed.limits.threads import CHUNK_BYTES, read_chunks
from workshed.wire.builder import Event

BINARY_MEDIA_TYPE = "application/octet-stream"
SSE_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Disables nginx's response buffering.
    (b"x-accel-buffering", b"no"),
)


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.encode(content)


def build_chunked_response(reply: JsonResponse) -> Response:
    """Send `reply` in chunks with backpressure, so that it counts towards the project's memory until it is read."""
    get_reservation().add_buffer(len(reply.body))

    async def iterate_chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(reply.body), CHUNK_BYTES):
            yield bytes(reply.body[start : start + CHUNK_BYTES])

    return StreamingResponse(iterate_chunks(), headers=reply.headers)


def build_download_response(file: BinaryIO, filename: str, media_type: str = BINARY_MEDIA_TYPE) -> Response:
    """Send `file` and close it."""
    size_bytes = os.fstat(file.fileno()).st_size
    return build_stream_download(read_chunks(file, size_bytes), size_bytes, filename, media_type)


def build_stream_download(
    chunks: AsyncIterator[bytes], size_bytes: int | None, filename: str, media_type: str = BINARY_MEDIA_TYPE
) -> Response:
    """Send `chunks` as a file. It is always an attachment, so a browser never runs it in the server's origin."""
    # One chunk here, and one in the transport's buffer.
    get_reservation().add_buffer(2 * (CHUNK_BYTES if size_bytes is None else min(size_bytes, CHUNK_BYTES)))
    headers = {
        **({} if size_bytes is None else {"content-length": str(size_bytes)}),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}",
        "x-content-type-options": "nosniff",
    }
    return StreamingResponse(chunks, headers=headers, media_type=media_type)


class EventStream(Response):
    """Sends each batch of server-sent events in one write. Calls `on_abort` if the stream stops before its end."""

    def __init__(self, batches: AsyncIterable[list[Event]], on_abort: Callable[[], object] = lambda: None) -> None:
        self._batches = batches
        self._on_abort = on_abort

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(SSE_HEADERS)})
        try:
            # A disconnect expires the timeout, which interrupts the wait for the next batch.
            async with asyncio.timeout(None) as timeout:
                with watch_disconnect(receive, lambda: timeout.reschedule(0)):
                    async for batch in self._batches:
                        frames = [b"event: %b\ndata: %b\n\n" % (event.type.encode(), event.json) for event in batch]
                        await send({"type": "http.response.body", "body": b"".join(frames), "more_body": True})
        except BaseException as error:
            self._on_abort()
            if not isinstance(error, TimeoutError):
                raise
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


@contextmanager
def watch_disconnect(receive: Receive, on_disconnect: Callable[[], object]) -> Iterator[None]:
    """Call `on_disconnect` if the client disconnects within the block."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        on_disconnect()

    watcher = asyncio.create_task(wait_for_disconnect())
    try:
        yield
    finally:
        watcher.cancel()

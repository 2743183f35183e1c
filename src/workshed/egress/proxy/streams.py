"""An awaitable byte stream that, unlike asyncio's streams, can start TLS on bytes that were already read."""

import asyncio
import ssl
from collections import deque
from contextlib import suppress
from time import monotonic

BUFFER_BYTES = 2**16
TLS_RECORD_BYTES = 2**14
TIME_SLICE_SECONDS = 0.002


class TimeSlicer:
    """Limits one container's traffic to `TIME_SLICE_SECONDS` per iteration of the shared event loop."""

    def __init__(self) -> None:
        self._slice_deadline = 0.0

    async def wait(self) -> None:
        """Yield to the event loop if the slice is used up. Call it before each unit of work."""
        while self._slice_deadline and monotonic() > self._slice_deadline:
            await asyncio.sleep(0)
        if not self._slice_deadline:
            self._slice_deadline = monotonic() + TIME_SLICE_SECONDS
            asyncio.get_running_loop().call_soon(self._reset_slice)

    def _reset_slice(self) -> None:
        self._slice_deadline = 0.0


class Stream(asyncio.Protocol):
    """A TCP or TLS connection. One task may read while another writes. Each direction buffers at most one read."""

    def __init__(self, time_slicer: TimeSlicer) -> None:
        self.time_slicer = time_slicer
        self.last_active_at = monotonic()
        # The peer will send no more data.
        self.is_eof = False
        # Bytes that a reader put back. The next `read` returns them.
        self.pushback = b""
        self._received: deque[bytes] = deque()
        self._received_bytes = 0
        self._data_waiter: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._closed = asyncio.Event()
        self._is_broken = False
        self._tls: ssl.SSLObject | None = None

    @property
    def is_idle(self) -> bool:
        """True if the stream is open and has no unread data."""
        return not (self.is_eof or self.pushback or self._received or (self._tls and self._incoming.eof))

    async def read(self) -> bytes:
        """Return the next bytes, or an empty result at EOF."""
        if self.pushback:
            await self.time_slicer.wait()
            data, self.pushback = self.pushback, b""
            return data
        if self._tls is None:
            return await self._receive()
        while not (data := self._decrypt(self._tls)):
            if self._incoming.eof or not (received := await self._receive()):
                break
            self._incoming.write(received)
        return data

    async def write(self, data: bytes) -> None:
        if self._tls:
            self._tls.write(data)
            data = self._outgoing.read()
        self._send(data)
        if not self._writable.is_set():
            await self._writable.wait()

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """Perform the handshake as a client of `server_name`, or as the server if that is None."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        while True:
            with suppress(ssl.SSLWantReadError):
                tls.do_handshake()
                break
            self._send(self._outgoing.read())
            if not (received := await self.read()):
                raise ConnectionResetError("the connection closed during the TLS handshake")
            self._incoming.write(received)
        self._send(self._outgoing.read())
        self._tls = tls

    def write_eof(self) -> None:
        if not self._transport.is_closing():
            if self._tls:
                with suppress(ssl.SSLError):
                    self._tls.unwrap()
                self._send(self._outgoing.read())
            self._transport.write_eof()

    async def close(self) -> None:
        """Drain the input, then close. Unread input would cause a reset, and the peer could lose the last data."""
        self.write_eof()
        while await self._receive():
            pass
        self._transport.close()
        await self._closed.wait()

    def abort(self) -> None:
        self._is_broken = True
        self._transport.abort()

    async def _receive(self) -> bytes:
        while not self._received:
            if self._is_broken:
                raise ConnectionResetError("the connection broke")
            if self.is_eof:
                return b""
            self._data_waiter = asyncio.get_running_loop().create_future()
            await self._data_waiter
        await self.time_slicer.wait()
        data = b"".join(self._received)
        self._received.clear()
        if self._received_bytes >= BUFFER_BYTES and not self.is_eof:
            self._transport.resume_reading()
        self._received_bytes = 0
        return data

    def _decrypt(self, tls: ssl.SSLObject) -> bytes:
        parts = []
        try:
            while self._incoming.pending:
                if not (part := tls.read(TLS_RECORD_BYTES)):
                    # The peer sent close_notify, so any further bytes are discarded.
                    self._incoming.read()
                    self._incoming.write_eof()
                parts.append(part)
        except ssl.SSLWantReadError:
            pass
        return b"".join(parts)

    def _send(self, data: bytes) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError("the connection broke")
        self._transport.write(data)

    def _notify_reader(self) -> None:
        if self._data_waiter and not self._data_waiter.done():
            self._data_waiter.set_result(None)

    # asyncio.Protocol callbacks

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self.last_active_at = monotonic()
        self._received.append(data)
        self._received_bytes += len(data)
        if self._received_bytes >= BUFFER_BYTES:
            self._transport.pause_reading()
        self._notify_reader()

    def eof_received(self) -> bool:
        self.is_eof = True
        self._notify_reader()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_broken |= exc is not None and not self.is_eof
        self.eof_received()
        self._writable.set()
        self._closed.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self.last_active_at = monotonic()
        self._writable.set()

"""Decoding of compressed bodies and WebSocket frames, so that their content can be redacted."""

import struct
import zlib
from collections.abc import AsyncIterator

from workshed.egress.proxy.messages import MalformedMessageError, read_required
from workshed.egress.proxy.streams import Stream, TimeSlicer
from workshed.egress.redaction import Redactor

STEP_BYTES = 2**16
INFLATABLE_ENCODINGS = (b"gzip", b"x-gzip", b"deflate")

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_FIN_BIT, _RSV_BITS, _CONTROL_BIT, _OPCODE_BITS, _MASK_BIT = 0x80, 0x70, 0x08, 0x0F, 0x80


async def redact_body(chunks: AsyncIterator[bytes], redactor: Redactor) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        yield redactor.feed(chunk)
    yield redactor.feed(b"", last=True)


async def inflate_body(chunks: AsyncIterator[bytes], time_slicer: TimeSlicer) -> AsyncIterator[bytes]:
    """Decompress in steps of at most `STEP_BYTES`, whatever the ratio. A gzip body may have several members."""
    inflater = None
    async for chunk in chunks:
        output = b""
        while chunk or (inflater and len(output) == STEP_BYTES):
            await time_slicer.wait()
            inflater = inflater or zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                output = inflater.decompress(chunk, STEP_BYTES)
            except zlib.error:
                raise MalformedMessageError("the compressed body is damaged") from None
            chunk, inflater = (inflater.unused_data, None) if inflater.eof else (inflater.unconsumed_tail, inflater)
            yield output
    if inflater:
        raise MalformedMessageError("the compressed body is cut short")


async def redact_websocket_frames(stream: Stream, redactor: Redactor) -> AsyncIterator[bytes]:
    """Yield a server's frames, redacted. A secret is also found if it spans the fragments of a message."""
    while data := await stream.read():
        stream.pushback = data
        first_byte, length = await _read_exactly(stream, 2)
        if first_byte & _RSV_BITS or length & _MASK_BIT or (first_byte & _CONTROL_BIT and length > 125):
            raise MalformedMessageError("a WebSocket frame cannot be read")
        if length > 125:
            length = int.from_bytes(await _read_exactly(stream, 2 if length == 126 else 8))
        if first_byte & _CONTROL_BIT:
            yield _encode_frame(first_byte, redactor.redact(await _read_exactly(stream, length)))
            continue
        opcode = first_byte & _OPCODE_BITS
        while length > STEP_BYTES:
            yield _encode_frame(opcode, redactor.feed(await _read_exactly(stream, STEP_BYTES)))
            opcode, length = 0, length - STEP_BYTES
        payload = redactor.feed(await _read_exactly(stream, length), last=bool(first_byte & _FIN_BIT))
        yield _encode_frame(first_byte & _FIN_BIT | opcode, payload)


async def _read_exactly(stream: Stream, size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += await read_required(stream, size - len(data))
    return data


def _encode_frame(first_byte: int, payload: bytes) -> bytes:
    if len(payload) <= 125:
        return bytes((first_byte, len(payload))) + payload
    layout, marker = (">BBH", 126) if len(payload) < 2**16 else (">BBQ", 127)
    return struct.pack(layout, first_byte, marker, len(payload)) + payload

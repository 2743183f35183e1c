"""The server name (SNI) in a TLS ClientHello, which decides whether the connection is intercepted."""

import io

from workshed.egress.proxy.messages import MalformedMessageError, read_required
from workshed.egress.proxy.streams import Stream

_HANDSHAKE_RECORD_TYPE = 22
_RECORD_HEADER_BYTES = 5
# The message type and length, the version and the random value.
_FIXED_BYTES = 4 + 2 + 32


async def peek_server_name(stream: Stream) -> str | None:
    """Return the server name, and put the ClientHello back into `stream`."""
    data = await read_required(stream)
    if data[0] != _HANDSHAKE_RECORD_TYPE:
        raise MalformedMessageError("port 443 carries only TLS")
    while len(data) < _RECORD_HEADER_BYTES + int.from_bytes(data[3:_RECORD_HEADER_BYTES]):
        data += await read_required(stream)
    stream.pushback = data
    return parse_server_name(data[_RECORD_HEADER_BYTES : _RECORD_HEADER_BYTES + int.from_bytes(data[3:5])])


def parse_server_name(client_hello: bytes) -> str | None:
    message = io.BytesIO(client_hello[_FIXED_BYTES:])
    # Skip the session id, the cipher suites and the compression methods.
    for length_bytes in (1, 2, 1):
        _read_field(message, length_bytes)
    extensions = io.BytesIO(_read_field(message, 2))
    while extension_type := extensions.read(2):
        content = _read_field(extensions, 2)
        if extension_type == b"\0\0":
            # Skip the length of the one-entry name list and the entry's type.
            return _read_field(io.BytesIO(content[3:]), 2).decode("latin-1")
    return None


def _read_field(source: io.BytesIO, length_bytes: int) -> bytes:
    """Read a field that is prefixed with its length."""
    return source.read(int.from_bytes(source.read(length_bytes)))

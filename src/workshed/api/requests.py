"""Requests: their project and services, their query string, and their JSON body.

A body is limited by its size, its number of JSON values and its project's share of memory.
"""

import io
import zlib
from collections.abc import Callable
from compression import zstd
from typing import Any

from msgspec import Struct
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.types import Scope

from workshed.api.forwarding import Forwarder
from workshed.limits.memory import MIB, get_reservation
from workshed.limits.threads import run_transfer
from workshed.services.dependencies import Services
from workshed.wire.decoding import check_names, convert_value, decode_object, drop_nulls
from workshed.wire.errors import ApiError
from workshed.wire.request import check_include

# The SDKs, their Azure variants and Codex add these by default. None of them changes a result.
IGNORED_QUERY_PARAMETERS = frozenset({"api-version", "beta", "client_version", "include_obfuscation"})
# Enough for 50 MiB of inline skills, in base64.
MAX_BODY_BYTES = 80 * MIB
MAX_JSON_VALUES = 400_000
# A value takes two bytes or more, so a body up to this size cannot have too many.
MAX_UNCOUNTED_BYTES = 2 * MAX_JSON_VALUES
BYTES_PER_DECODED_VALUE = 100
DECOMPRESSION_STEP_BYTES = MIB
# Small, because the GIL is held for a whole step.
COUNTING_STEP_BYTES = 2**15

_UNSTRUCTURED_BYTES = bytes(set(range(256)) - set(b'"{[,'))


class ApiConnection(HTTPConnection):
    """An HTTP request or a WebSocket, with typed access to what `Application` puts into its scope."""

    @property
    def services(self) -> Services:
        services: Services = self.scope["services"]
        return services

    @property
    def forwarder(self) -> Forwarder:
        forwarder: Forwarder = self.scope["forwarder"]
        return forwarder

    @property
    def project(self) -> str:
        return str(self.scope["project"])

    @property
    def forwarding_headers(self) -> dict[str, str]:
        return {**self.headers, **self.services.rate_limiter.forwarding_headers}

    def parse_query[T: Struct](self, query_type: type[T]) -> T:
        """Parse the query string as `query_type`. `name[key]=value` sets a key of the dict field `name`.

        Each parameter takes effect, cannot change the result, or gets a 400.
        """
        fields: dict[str, Any] = {}
        for param, value in self.query_params.multi_items():
            name, bracket, key = param.partition("[")
            if name == "include":
                check_include([value])
            elif name not in IGNORED_QUERY_PARAMETERS:
                check_names([name], query_type.__struct_encode_fields__)
                target, key = (fields.setdefault(name, {}), key.removesuffix("]")) if bracket else (fields, name)
                if not isinstance(target, dict) or target.setdefault(key, value) != value:
                    raise ApiError(f"The parameter '{name}' has more than one value.", param=name, code="invalid_value")
        return convert_value(fields, query_type, strict=False)

    def reject_query(self) -> None:
        """Raise a 400 for any query parameter that is not ignored."""
        if self.scope["query_string"]:
            self.parse_query(Struct)


class ApiRequest(ApiConnection, Request):
    @property
    def is_multipart(self) -> bool:
        return self.headers.get("content-type", "").lower().startswith("multipart/form-data")

    @property
    def declared_bytes(self) -> int:
        """The `Content-Length`, or 0 for a chunked body."""
        return int(self.headers.get("content-length", 0))

    async def read_body(self) -> bytes:
        """Return the decompressed body. The scope caches it, since the request may be retried or forwarded."""
        scope = self.scope
        if "body" not in scope:
            scope["body"] = await _receive_body(self)
            scope["is_body_partial"] = False
        if "decompressed_body" not in scope:
            encoding = self.headers.get("content-encoding", "identity").lower()
            if encoding == "identity":
                await check_value_count(scope["body"])
                scope["decompressed_body"] = scope["body"]
            else:
                scope["decompressed_body"] = await _decompress_body(scope["body"], encoding)
        body: bytes = scope["decompressed_body"]
        return body


class ValueCounter:
    """Counts the values of a JSON text, chunk by chunk, without decoding it. An empty array or object counts twice."""

    def __init__(self) -> None:
        self.value_count = 1
        self._is_in_string = False
        self._pending_backslash = b""

    def feed(self, data: bytes) -> None:
        """Raise a 413 as soon as the count exceeds `MAX_JSON_VALUES`."""
        for start in range(0, len(data), COUNTING_STEP_BYTES):
            chunk = self._pending_backslash + data[start : start + COUNTING_STEP_BYTES]
            if b"\\" in chunk:
                chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._pending_backslash = b"\\" if chunk.endswith(b"\\") else b""
            segments = chunk.translate(None, _UNSTRUCTURED_BYTES).replace(b'""', b"").split(b'"')
            self.value_count += sum(map(len, segments[self._is_in_string :: 2]))
            self._is_in_string ^= len(segments) % 2 == 0
            if self.value_count > MAX_JSON_VALUES:
                message = f"The request has {self.value_count} JSON values or more; the maximum is {MAX_JSON_VALUES}."
                raise ApiError(message, code="too_large", status=413)


def parse_struct[T: Struct](body_type: type[T], body: bytes) -> T:
    """Parse a JSON body as `body_type`. Raise a 400 for a top-level field that the type does not have."""
    fields = drop_nulls(decode_object(body))
    value = convert_value(fields, body_type)
    # Clients send whole objects, with their id and type.
    check_names(fields, (*body_type.__struct_encode_fields__, "id", "type"))
    return value


def discard_body(scope: Scope) -> None:
    """Remove the cached body from `scope`, which an idle connection retains until its next request."""
    scope.pop("body", None)
    scope.pop("decompressed_body", None)


async def check_value_count(body: bytes) -> None:
    """Raise a 413 if `body` has too many JSON values, and reserve the memory that decoding them takes."""
    if len(body) > MAX_UNCOUNTED_BYTES:
        counter = ValueCounter()
        await run_transfer(counter.feed, body)
        get_reservation().add_buffer(counter.value_count * BYTES_PER_DECODED_VALUE)


def check_size(size_bytes: int, max_bytes: int, param: str | None = None) -> None:
    if size_bytes > max_bytes:
        message = f"The request has {size_bytes} bytes or more, which exceeds the limit of {max_bytes // MIB} MiB."
        raise ApiError(message, param=param, code="too_large", status=413)


async def _receive_body(request: ApiRequest) -> bytes:
    reservation, declared_bytes = get_reservation(), request.declared_bytes
    check_size(declared_bytes, MAX_BODY_BYTES)
    reservation.add_content(declared_bytes)
    body, request.scope["is_body_partial"] = io.BytesIO(), True
    has_more = True
    while has_more:
        if (message := await request.receive())["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        if not declared_bytes:
            check_size(body.tell() + len(chunk), MAX_BODY_BYTES)
            reservation.add_content(len(chunk))
        body.write(chunk)
    return body.getvalue()


async def _decompress_body(compressed: bytes, encoding: str) -> bytes:
    """Decompress in steps, so that a limit stops it before the memory is allocated."""
    read_step, counter, body = _open_decompressor(compressed, encoding), ValueCounter(), io.BytesIO()

    def decompress_step() -> int:
        counter.feed(chunk := read_step())
        return body.write(chunk)

    step_bytes = DECOMPRESSION_STEP_BYTES
    while step_bytes == DECOMPRESSION_STEP_BYTES:
        try:
            step_bytes = await run_transfer(decompress_step)
        except (zlib.error, zstd.ZstdError, EOFError) as error:
            raise ApiError(f"The request body is not valid {encoding}: {error}.") from None
        check_size(body.tell(), MAX_BODY_BYTES)
        get_reservation().add_content(step_bytes)
    get_reservation().add_buffer(counter.value_count * BYTES_PER_DECODED_VALUE)
    return body.getvalue()


def _open_decompressor(compressed: bytes, encoding: str) -> Callable[[], bytes]:
    """Return a function that reads the next `DECOMPRESSION_STEP_BYTES`, or fewer at the end."""
    source = io.BytesIO(compressed)
    if encoding == "zstd":
        file = zstd.ZstdFile(source)
        return lambda: file.read(DECOMPRESSION_STEP_BYTES)
    if encoding not in ("gzip", "deflate"):
        raise ApiError(f"The content encoding '{encoding[:100]}' is not supported. Use gzip or zstd.", status=415)
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def inflate_step() -> bytes:
        output = b""
        while len(output) < DECOMPRESSION_STEP_BYTES and not inflater.eof:
            data = inflater.unconsumed_tail or source.read(DECOMPRESSION_STEP_BYTES)
            output += inflater.decompress(data, DECOMPRESSION_STEP_BYTES - len(output))
            if not data:
                break
        return output

    return inflate_step

"""The limits on one request: its headers, and what its body expands to."""

import gzip
import json
import socket
from compression import zstd
from contextlib import suppress

import pytest


def exchange_raw(server, request_bytes, timeout_seconds=20):
    """Send `request_bytes` on a new connection, and return all that arrives until the server closes it."""
    received = b""
    with socket.create_connection(("127.0.0.1", server.port), timeout=timeout_seconds) as connection:
        with suppress(ConnectionError):
            connection.sendall(request_bytes)
        with suppress(ConnectionError):
            while chunk := connection.recv(65536):
                received += chunk
    return received


@pytest.mark.parametrize(
    "headers",
    [b"a: " + b"x" * 40_000, b"a: b\r\n" * 200, b"a: " + b"x" * 40_000 + b"\r\n\r\n", b"a: b\r\n" * 200 + b"\r\n"],
    ids=["endless value", "endless list", "long value", "long list"],
)
def test_oversized_headers_return_431(server, headers):
    reply = exchange_raw(server, b"GET /health HTTP/1.1\r\nhost: x\r\n" + headers)
    assert reply.startswith(b"HTTP/1.1 431") and b"32768 bytes" in reply


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"POST /v1/files HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n0\r\na: " + b"x" * 2**20,
        b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n" * 1000,
        b"GET /health HTTP/1.1\r\nhost: x\r\n\r\nGET /health HTTP/1.1\r\na: " + b"x" * 100_000,
    ],
    ids=["trailer", "pipeline", "pipelined header"],
)
def test_unbounded_trailers_and_pipelines_close_connection(server, request_bytes):
    assert exchange_raw(server, request_bytes, timeout_seconds=8).count(b"200 OK") < 100


@pytest.mark.parametrize(
    ("encoding", "compress"), [("identity", bytes), ("gzip", gzip.compress), ("zstd", zstd.compress)]
)
def test_too_many_json_values_return_413(server, encoding, compress):
    body = compress(b'{"input": "Go.", "unknown": [%b0]}' % (b"[]," * 300_000))
    reply = server.request("POST", "/v1/responses", body, {"content-encoding": encoding})
    assert reply.status == 413 and "maximum is 400000" in reply.json["error"]["message"]


def test_too_many_items_return_413(server):
    reply = server.request("POST", "/v1/responses", {"input": [{"role": "user", "content": "a"}] * 20_001})
    assert reply.status == 413 and "20001 items" in reply.json["error"]["message"]


def test_large_compressed_body_is_fully_read(server, model):
    text = '"a",[{1}],\\\n' * 200_000
    model.queue_replies("Read.")
    body = gzip.compress(json.dumps({"model": model.name, "input": text, "store": False}).encode(), 1)
    assert server.request("POST", "/v1/responses", body, {"content-encoding": "gzip"}).status == 200
    assert model.prompt_text == text

"""The targets of the coverage-guided fuzzer: each parser, its seeds, and the errors that it may raise."""

import asyncio
import gzip
import io
import json
import os
import ssl
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import yaml  # noqa: F401 (loaded now, to be instrumented)

from tests.api.support import build_form
from tests.models.dialects import Anthropic, Chat, Responses
from tests.sandbox.test_client import feed_client
from tests.sandbox.test_file_sync import pack_record, wrap_in_root
from tests.skills.bundles import build_manifest, build_skill_zip, build_zip
from tests.support.hosts import build_allowlist
from tests.support.strict import build_shell_tool
from workshed.api.multipart import FormParser
from workshed.egress.policy import Policy, Secret
from workshed.egress.proxy import dns
from workshed.egress.proxy.connection import Connection, ConnectionContext
from workshed.egress.proxy.context import ProxyContext
from workshed.egress.proxy.streams import Stream, TimeSlicer
from workshed.egress.redaction import Redactor, SecretEncodings
from workshed.egress.routes import RouteResolver
from workshed.egress.settings import EgressSettings
from workshed.models.anthropic import MESSAGES
from workshed.models.chat import CHAT
from workshed.models.errors import parse_backend_error
from workshed.models.responses import RESPONSES
from workshed.sandbox.guest.common import file_sync
from workshed.skills.bundle import open_bundle
from workshed.skills.errors import SkillError
from workshed.skills.manifest import parse_manifest
from workshed.store.blobs import BlobStore
from workshed.wire.decoding import decode_object
from workshed.wire.errors import ApiError
from workshed.wire.request import parse_request
from workshed.wire.sse import SseParser

SECRET = Secret("KEY", "api.test", "placeholder_1", "dummy/value")
# Separates the reads in an input.
CHUNK_SEPARATOR = b"|CUT|"

run_coroutine = asyncio.new_event_loop().run_until_complete


class Target(NamedTuple):
    feed: object
    # The modules whose coverage counts.
    module_prefixes: tuple
    seeds: list
    expected_errors: tuple = ()


def encode_lines(*values, prefix=b""):
    return b"".join(v if isinstance(v, bytes) else prefix + json.dumps(v).encode() + b"\n" for v in values)


def fuzz_request(data):
    msgspec.json.encode(parse_request(decode_object(data)))


def fuzz_bundle(data):
    with open_bundle(data) as bundle, tempfile.TemporaryDirectory() as directory:
        msgspec.json.encode(bundle.verify_files())
        bundle.unpack_files(Path(directory, "a", "b"))
        assert os.listdir(directory) == ["a"] and os.listdir(Path(directory, "a")) == ["b"]


def fuzz_multipart(data):
    with tempfile.TemporaryDirectory() as directory, ExitStack() as temporary_files:
        parser = FormParser(b"cut", BlobStore(Path(directory)), temporary_files, max_bytes=1000, min_free_mib=0)
        for chunk in data.split(CHUNK_SEPARATOR):
            parser.feed(chunk)
        msgspec.json.encode([parser.fields, [upload[:2] for upload in parser.uploads]])


class FakeStream(Stream):
    """Returns its chunks and then EOF, and records what is written to it. It is its own transport."""

    def __init__(self, data):
        super().__init__(TimeSlicer())
        self._chunks = [chunk for chunk in data.split(CHUNK_SEPARATOR) if chunk]
        self.written = b""

    async def _receive(self):
        self.is_eof = not self._chunks
        return self._chunks.pop(0) if self._chunks else b""

    async def write(self, data):
        self.written += data

    async def start_tls(self, *_):
        self.pushback = b""

    async def close(self):
        pass

    def abort(self):
        pass

    write_eof = abort


class FakeConnection(Connection):
    """A proxy connection whose upstream host is also a `FakeStream`, so it never opens a socket."""

    PROXY = ProxyContext(settings := EgressSettings(), RouteResolver(settings))

    def __init__(self, client_data, host_data):
        self.records = []
        context = ConnectionContext(
            self.PROXY, Policy(["api.test", "plain.test"], [SECRET]), asyncio.Semaphore(), self.records.append
        )
        self.client, self.host = FakeStream(client_data), FakeStream(host_data)
        super().__init__(context, self.client)

    async def _connect_upstream(self, target, should_start_tls):
        assert target.host in ("api.test", "plain.test") and target.port in (80, 443)
        return self.host

    def replay(self, is_tls=False):
        run_coroutine(self.serve(is_tls))
        self.abort()
        msgspec.json.encode(self.records)


def fuzz_proxy_request(data):
    for is_tls in (False, True):
        FakeConnection(data, (b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\na" + CHUNK_SEPARATOR) * 3).replay(is_tls)


def fuzz_proxy_reply(data):
    for header in (b"A: b", b"Range: bytes=3-20", b"Upgrade: websocket"):
        connection = FakeConnection(b"GET https://api.test/ HTTP/1.1\r\n%b\r\n\r\n" % header, data)
        connection.replay()
        assert SECRET.value.encode() not in connection.client.written + msgspec.json.encode(connection.records)


def fuzz_redaction(data):
    secret, *chunks = data.decode("latin-1").split(CHUNK_SEPARATOR.decode())
    if secret and "*" not in secret:
        redactor, chunks = Redactor(SecretEncodings([secret])), [chunk.encode() for chunk in chunks]
        redacted = b"".join(map(redactor.feed, chunks)) + redactor.feed(b"", last=True)
        assert len(redacted) == len(b"".join(chunks)) and secret.encode() not in redacted


def fuzz_dns(data):
    if question := dns.parse_question(data):
        assert len(dns.build_reply(question, "127.0.0.2")) <= len(data) + 16


def fuzz_supervisor(data):
    result, _ = run_coroutine(feed_client(*data.split(CHUNK_SEPARATOR)))
    assert len(result.stdout + result.stderr) < 200


def fuzz_file_sync(data):
    with tempfile.TemporaryDirectory() as directory:
        os.mkdir(root := f"{directory}/root")
        try:
            file_sync.SyncReceiver(io.BytesIO(data), 2**20, 50).receive([file_sync.SyncRoot("0", root)])
        finally:
            assert os.listdir(directory) == ["root"]


def fuzz_model_stream(dialect, data):
    reader, parser = dialect.reader_class(parse_backend_error), SseParser()
    for chunk in data.split(CHUNK_SEPARATOR):
        msgspec.json.encode(reader.read(parser.feed(chunk)))
        reader.raise_if_failed()
    *_, finish_event = events = reader.finish(b"{}")
    msgspec.json.encode(events)
    # The counts are summed and stored.
    assert 0 <= finish_event.usage.input_tokens <= finish_event.usage.total_tokens < 2**63


def build_model_target(dialect, server):
    replies = (
        server.build_reply("Text.", "Thought.", [("f", '{"a": 1}'), ("g", "{}")]),
        server.build_reply("Cut", ending="length"),
    )
    streams = [*(reply.steps for reply in replies), [server.mid_stream_error]]
    seeds = [encode_lines(*steps, prefix=b"data: ") for steps in streams]
    return Target(partial(fuzz_model_stream, dialect), ("workshed.models",), seeds, (ApiError,))


def build_client_hello():
    with suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(
            ssl.MemoryBIO(), client_data := ssl.MemoryBIO(), False, "api.test"
        ).do_handshake()
    return client_data.read()


ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}, {"type": "input_file", "file_id": "b"}]},
    {"role": "assistant", "content": [{"type": "output_text", "text": "a", "annotations": [{}]}]},
    {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "a"}]},
    {"type": "additional_tools", "tools": [{"type": "function", "name": "f", "parameters": {}}]},
    {"id": "msg_1"},
]
TOOLS = [build_shell_tool(network_policy=build_allowlist("a.test", K=("a.test", "v"))), {"type": "web_search"}]
REQUESTS = [
    {"model": "m", "input": ITEMS, "conversation": "c", "text": {"format": {"type": "text"}}, "include": ["a"]},
    {"input": "a", "tools": TOOLS[:1], "tool_choice": {"type": "allowed_tools", "tools": TOOLS[1:]}, "store": True},
]
ECHO = b"<%b>" % SECRET.value.encode()
PROXY_REQUESTS = [
    b"POST /a?b HTTP/1.1\r\nHost: plain.test\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
    b"PUT https://api.test/ HTTP/1.1\r\nAuthorization: Basic YTokS0VZ\r\nK: ${KEY}\r\nContent-Length: 1\r\n\r\na",
    b"CONNECT api.test:443 HTTP/1.1\r\n\r\n"
    + CHUNK_SEPARATOR
    + build_client_hello()
    + CHUNK_SEPARATOR
    + b"GET / HTTP/1.1\r\nHost: [::1]\r\n\r\n",
    build_client_hello() + CHUNK_SEPARATOR + b"GET / HTTP/1.0\r\nRange: bytes=-5\r\nUpgrade: websocket\r\n\r\n",
]
PROXY_REPLIES = [
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 %b\r\nEcho: %b\r\nContent-Length: 13\r\n\r\n%b" % (ECHO, ECHO, ECHO),
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\n%b\r\n9\r\n%b\r\n0\r\n\r\n" % (ECHO[:4], ECHO[4:]),
    b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(ECHO),
    b"HTTP/1.1 206 Partial\r\nContent-Range: bytes 0-25/26\r\n\r\n" + ECHO * 2,
    b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n\x01\x04%b\x89\0\x80\x09%b"
    % (ECHO[:4], ECHO[4:]),
]
FORM, _ = build_form({"purpose": "user_data"}, [("file", "a.txt", b"a"), ("files[]", "x", b"b")])
ENCODED_NAMES = b"*=utf-8''%C3%A9", b"*=utf-7''+AOk-", b"*0=a; filename*1*=%41"
SUPERVISOR_MESSAGES = encode_lines(["ready"], ["output", 1, 0, "a", ""], ["result", 1, 0, "a", "", None, 1, 0])
DIRECTORY_RECORDS = pack_record(file_sync.ENTER, b"d") + pack_record(file_sync.FILE, b"f", b"content") + file_sync.END
SYNC_RECORDS = wrap_in_root(
    pack_record(file_sync.LINK, b"d", b".."),
    DIRECTORY_RECORDS,
    pack_record(file_sync.LINK, b"l", b"d"),
    pack_record(file_sync.DELETE, b"d"),
)
EGRESS = ("workshed.egress",)

TARGETS = {
    "request": Target(fuzz_request, ("workshed.wire",), [encode_lines(request) for request in REQUESTS], (ApiError,)),
    "bundle": Target(
        fuzz_bundle,
        ("workshed.skills", "zipfile"),
        [build_skill_zip(run=b"#!/bin/sh\r\n"), build_zip({"SKILL.md": build_manifest()}, 0)],
        (SkillError,),
    ),
    "manifest": Target(
        lambda data: msgspec.json.encode(parse_manifest(data)),
        ("workshed.skills", "yaml"),
        [
            build_manifest(),
            build_manifest('&a "b\\u00e9"', ">-\n  one: two\nmore: [*a, {? b: !!c d}]"),
            build_manifest("a: b", "'c"),
        ],
        (SkillError,),
    ),
    "multipart": Target(
        fuzz_multipart,
        ("workshed.api.multipart", "python_multipart"),
        [FORM, *(FORM.replace(b'="x"', name) for name in ENCODED_NAMES)],
        (ApiError,),
    ),
    "proxy_request": Target(fuzz_proxy_request, EGRESS, PROXY_REQUESTS),
    "proxy_reply": Target(fuzz_proxy_reply, EGRESS, PROXY_REPLIES),
    "redaction": Target(fuzz_redaction, EGRESS, [CHUNK_SEPARATOR.join([b"abab/c", b"xaba", b"bab", b"/c YWJhYi9j"])]),
    "dns": Target(fuzz_dns, EGRESS, [b"id\1\0\0\1" + bytes(6) + b"\3api\4test\0\0\1\0\1"]),
    "supervisor": Target(fuzz_supervisor, ("workshed.sandbox.client",), [SUPERVISOR_MESSAGES]),
    "file_sync": Target(
        fuzz_file_sync,
        ("workshed.sandbox.guest.common.file_sync",),
        [SYNC_RECORDS + file_sync.END],
        (file_sync.SyncError, ConnectionResetError),
    ),
    "chat": build_model_target(CHAT, Chat()),
    "anthropic": build_model_target(MESSAGES, Anthropic()),
    "responses": build_model_target(RESPONSES, Responses()),
}

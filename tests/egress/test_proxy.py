"""The proxy on loopback listeners, without a sandbox, so that tests control each byte and its timing."""

import asyncio
import hashlib
import os
import socket
import ssl
import threading
from contextlib import AsyncExitStack, suppress

import pytest
import uvloop
import websockets
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.hosts import MockHost
from workshed.egress import routes
from workshed.egress.client import EgressClient
from workshed.egress.endpoint import Listeners
from workshed.egress.policy import Policy, Secret
from workshed.egress.proxy.context import ProxyContext
from workshed.egress.proxy.gateway import Gateway
from workshed.egress.proxy.messages import CHUNKED, MalformedMessageError, read_body, read_request
from workshed.egress.proxy.streams import Stream, TimeSlicer
from workshed.egress.routes import RouteResolver
from workshed.egress.settings import EgressSettings
from workshed.store.database import Database
from workshed.store.egress import RECORDS_PER_ROW, EgressRecord, EgressStore
from workshed.store.engines import create_database_engine
from workshed.store.migrate import migrate_database
from workshed.wire.resources import PageQuery

SECRET = Secret("KEY", "api.test", "placeholder_1", "dummy-value")


class ProxyHarness:
    """A gateway with its listeners. It is also the gateway's recorder."""

    def __init__(self, settings, secrets):
        self.records = []
        self.listeners = Listeners(*(socket.create_server(("127.0.0.1", 0)) for _ in range(3)))
        context = ProxyContext(settings, RouteResolver(settings))
        self.tls_context = ssl.create_default_context(cadata=context.authority.pem.decode())
        self.gateway = Gateway(context, Policy(["*.test"], secrets), self)
        self.gateway.open(self.listeners)

    def add(self, record):
        self.records.append(record)

    async def flush(self):
        pass

    def connect(self, server_name=None):
        if server_name:
            return asyncio.open_connection(
                *self.listeners.https.getsockname(), ssl=self.tls_context, server_hostname=server_name
            )
        return asyncio.open_connection(*self.listeners.proxy.getsockname())

    async def send(self, data, server_name=None):
        """Send `data`, and return all that is received until the proxy closes the connection."""
        reader, writer = await self.connect(server_name)
        writer.write(data)
        try:
            return await reader.read()
        finally:
            writer.close()


@pytest.fixture
async def start_proxy(private_ca, hosts):
    async with AsyncExitStack() as stack:

        def start_proxy(secrets=(), **options):
            pins = {host.names[0]: f"127.0.0.1:{host.server_port}" for host in vars(hosts).values()}
            harness = ProxyHarness(EgressSettings(**{"ca_file": private_ca.pem_path, "hosts": pins} | options), secrets)
            stack.push_async_callback(harness.gateway.close)
            return harness

        yield start_proxy


def build_request(start="GET /", *headers, host="plain.test", close=True):
    return "\r\n".join(
        [f"{start} HTTP/1.1", f"Host: {host}", *headers, *["Connection: close"] * close, "\r\n"]
    ).encode()


async def test_pipelined_requests_share_upstream_connection(start_proxy, hosts):
    hosts.api.pages["/none"] = lambda request: request.wfile.write(b"HTTP/1.1 204 No Content\r\n\r\n")
    first_requests = [build_request(start, host="api.test", close=False) for start in ("HEAD /", "GET /none")]
    reply = await start_proxy().send(b"".join(first_requests) + build_request(host="api.test"), "api.test")
    assert reply.count(b"HTTP/1.1 20") == 3 and reply.count(b"hello") == 1
    assert len({request.client_address for request in hosts.api.requests}) == 1


@pytest.mark.parametrize("secrets", [(), [SECRET]])
async def test_request_and_response_bodies_stream_concurrently(start_proxy, hosts, secrets):
    hosts.api.pages["/"] = lambda request: request.reply(request.read_chunks())
    reader, writer = await start_proxy(secrets).connect("api.test")
    writer.write(build_request("POST /", "Transfer-Encoding: chunked", host="api.test"))
    for word in (b"one\n", b"two\n"):
        writer.write(b"4\r\n%b\r\n" % word)
        await reader.readuntil(word)
    writer.write(b"0\r\n\r\n")
    assert (await reader.read()).endswith(b"0\r\n\r\n")


async def test_expect_continue_is_relayed(start_proxy, hosts):
    hosts.plain.pages["/"] = lambda request: request.reply(request.read_body().upper())
    reader, writer = await start_proxy().connect()
    writer.write(build_request("PUT /", "Expect: 100-continue", "Content-Length: 4"))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"body")
    assert (await reader.read()).endswith(b"BODY")


async def test_early_response_reaches_uploading_client(start_proxy, hosts):
    hosts.plain.pages["/"] = lambda request: request.reply(b"too large", 413)
    reply = await start_proxy().send(build_request("PUT /", "Content-Length: 99999999", close=False) + bytes(1000))
    assert reply.startswith(b"HTTP/1.1 413") and reply.endswith(b"too large")


@pytest.mark.parametrize("secrets", [(), [SECRET]])
async def test_large_bodies_arrive_intact(start_proxy, hosts, secrets):
    content = os.urandom(5_000_000)
    hosts.api.pages["/"] = lambda request: request.reply(request.read_body())
    upload = build_request("PUT /", f"Content-Length: {len(content)}", host="api.test") + content
    reply = await start_proxy(secrets).send(upload, "api.test")
    assert hashlib.sha256(reply.partition(b"\r\n\r\n")[2]).digest() == hashlib.sha256(content).digest()


@pytest.mark.parametrize(
    ("requested_range", "content_range", "expected"),
    [
        ("98-104", "98-104/211", b"..*****"),
        ("105-", "105-210/211", b"******" + b"," * 100),
        ("-102", "109-210/211", b"**" + b"," * 100),
        ("0-0", "0-0/211", b"."),
        ("209-999", "209-210/211", b",,"),
        ("211-", "*/211", b""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_range_cannot_split_secret(start_proxy, hosts, requested_range, content_range, expected):
    content = b"." * 100 + SECRET.value.encode() + b"," * 100

    def serve_range(request):
        first, _, last = request.headers["range"].removeprefix("bytes=").partition("-")
        span = range(len(content))[slice(int(first), int(last or 999) + 1) if first else slice(-int(last), None)]
        request.reply(content[span.start : span.stop], 206, content_range=f"bytes {span[0]}-{span[-1]}/211")

    hosts.api.pages["/"] = serve_range
    reply = await start_proxy([SECRET]).send(
        build_request("GET /", f"Range: bytes={requested_range}", host="api.test"), "api.test"
    )
    head, _, body = reply.partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 206" if expected else b"HTTP/1.1 416")
    assert f"bytes {content_range}\r\nContent-Length: {len(expected)}\r\n".encode() in head and body == expected


LONG_SECRET = Secret("KEY", "api.test", "placeholder_1", "dummy-value-of-some-length")
SIGNATURE_ERROR = b"<Error><Code>SignatureDoesNotMatch</Code></Error>"


@pytest.mark.parametrize(
    ("host_name", "error_body", "expected_status", "expected_body"),
    [
        ("other", SIGNATURE_ERROR, 206, b".." + b"*" * 26 + b",,"),
        ("other", b"Slow down.", 403, b"Slow down."),
        ("api", SIGNATURE_ERROR, 403, SIGNATURE_ERROR),
    ],
    ids=["signed", "another error", "the secret's own host"],
)
async def test_range_is_unchanged_only_after_signature_error(
    start_proxy, hosts, host_name, error_body, expected_status, expected_body
):
    def serve_signed_range(request):
        if request.headers["range"] == "bytes=98-127":
            request.reply(f"..{LONG_SECRET.value},,".encode(), 206, content_range="bytes 98-127/226")
        else:
            request.reply(error_body, 403)

    getattr(hosts, host_name).pages["/"] = serve_signed_range
    domain = f"{host_name}.test"
    reply = await start_proxy([LONG_SECRET]).send(build_request("GET /", "Range: bytes=98-127", host=domain), domain)
    assert reply.startswith(b"HTTP/1.1 %d" % expected_status) and reply.partition(b"\r\n\r\n")[2] == expected_body


async def test_signed_range_that_may_split_secret_is_blocked(start_proxy, hosts):
    secret = LONG_SECRET.value.encode()
    content = b"\n" * 100_000 + secret + b"\n" * 100
    start, end = 100_000, 100_000 + len(secret)

    def serve_signed_range(request):
        if request.headers["range"] != request.headers["x-signed-range"]:
            request.reply(SIGNATURE_ERROR, 403)
            return
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        request.reply(content[first : last + 1], 206, content_range=f"bytes {first}-{last}/{len(content)}")

    hosts.other.pages["/"] = serve_signed_range
    proxy = start_proxy([LONG_SECRET])

    async def read_range(first, stop):
        headers = "\r\n".join(f"{name}: bytes={first}-{stop - 1}" for name in ("Range", "X-Signed-Range"))
        reply = await proxy.send(build_request("GET /", headers, host="other.test"), "other.test")
        return int(reply.split()[1]), reply.partition(b"\r\n\r\n")[2]

    for first, stop in [(start + 10, start + 11), (start - 200, start + 8), (start - 2, end - 1), (end - 8, end + 99)]:
        status, body = await read_range(first, stop)
        assert status == 403 and b"may cut a secret" in body
    status, body = await read_range(0, end - 1)
    assert status == 206 and not body.strip()
    assert await read_range(5, 9) == (206, b"\n" * 4)
    assert await read_range(0, start) == (206, content[:start])
    assert await read_range(1, end + 1) == (206, content.replace(secret, b"*" * len(secret))[1 : end + 1])


async def test_signed_range_cannot_reveal_the_user_part_of_a_secret(start_proxy, hosts):
    secret = Secret("KEY", "api.test", "placeholder_1", "dummy-user:dummy-value-0123")

    def serve_signed_range(request):
        if request.headers["range"] == "bytes=101-128":
            request.reply(f"{secret.value[1:]},,".encode(), 206, content_range="bytes 101-128/226")
        else:
            request.reply(SIGNATURE_ERROR, 403)

    hosts.other.pages["/"] = serve_signed_range
    request = build_request("GET /", "Range: bytes=101-128", host="other.test")
    assert b"may cut a secret" in await start_proxy([secret]).send(request, "other.test")


def test_edge_check_ignores_middle_of_secret():
    redactor = Policy(["other.test"], [LONG_SECRET]).get_host_secrets("other.test").create_redactor()
    assert redactor.may_end_in_secret(b"dummy-value") == redactor.may_end_in_secret(b"dummy-vXXXX")
    assert redactor.may_start_in_secret(b"some-length") == redactor.may_start_in_secret(b"XXme-length")


async def test_forged_signature_header_does_not_bypass_widening(start_proxy, hosts):
    content = b"." * 100 + LONG_SECRET.value.encode() + b"," * 100

    def serve_range(request):
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        request.reply(content[first : last + 1], 206, content_range=f"bytes {first}-{last}/{len(content)}")

    hosts.other.pages["/"] = serve_range
    headers = "Range: bytes=98-104\r\nAuthorization: AWS4-HMAC-SHA256 SignedHeaders=host;range, Signature=00"
    reply = await start_proxy([LONG_SECRET]).send(build_request("GET /", headers, host="other.test"), "other.test")
    assert reply.endswith(b"\r\n\r\n..*****")


async def test_slow_client_applies_backpressure_to_host(start_proxy, hosts):
    host_blocked = threading.Event()

    def send_large_body(request):
        request.connection.settimeout(0.3)
        try:
            request.reply(bytes(2**20) for _ in range(200))
        except TimeoutError:
            host_blocked.set()
            raise

    hosts.plain.pages["/"] = send_large_body
    _, writer = await start_proxy().connect()
    writer.write(build_request())
    assert await asyncio.to_thread(host_blocked.wait, 10)
    writer.close()


async def test_truncated_body_has_no_final_chunk(start_proxy, hosts):
    def send_truncated_body(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
        request.close_connection = True

    hosts.plain.pages["/"] = send_truncated_body
    proxy = start_proxy()
    assert (await proxy.send(build_request())).endswith(b"half\r\n")
    assert "middle of a message" in proxy.records[0].error


async def test_http_1_0_body_ends_at_close(start_proxy, hosts):
    def send_http_1_0(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nall of it")
        request.close_connection = True

    hosts.plain.pages["/"] = send_http_1_0
    proxy = start_proxy()
    assert (await proxy.send(b"GET http://plain.test HTTP/1.0\r\n\r\n")).endswith(b"\r\n\r\nall of it")
    two_responses = await proxy.send(build_request(close=False) + build_request())
    assert two_responses.count(b"9\r\nall of it\r\n0\r\n\r\n") == 2


async def test_absolute_url_and_plain_connect_are_served(start_proxy):
    proxy = start_proxy()
    assert b"hello from api.test" in await proxy.send(build_request("GET https://api.test/", host="api.test"))
    assert b"hello from plain.test" in await proxy.send(
        build_request("CONNECT plain.test:80", close=False) + build_request()
    )


@pytest.mark.parametrize("secrets", [(), [SECRET]])
async def test_websocket_messages_are_relayed_and_redacted(start_proxy, private_ca, secrets):
    async def echo(connection):
        key = connection.request.headers["key"]
        await connection.send(["<", key[:4], key[4:], ">"])
        async for message in connection:
            await connection.send(message)

    async with websockets.serve(echo, "127.0.0.1", 0, ssl=private_ca.create_server_context("api.test")) as server:
        proxy = start_proxy(secrets, hosts={"api.test": f"127.0.0.1:{server.sockets[0].getsockname()[1]}"})
        proxy_url = "http://{}:{}".format(*proxy.listeners.proxy.getsockname())
        options = {"ssl": proxy.tls_context, "proxy": proxy_url, "additional_headers": {"key": "$KEY"}}
        async with websockets.connect("wss://api.test/", **options) as connection:
            assert await connection.recv() == ("<***********>" if secrets else "<$KEY>")
            # The first message ends with a prefix of the secret, and must not wait for the second.
            for message in ("a dummy", "é" * 200, os.urandom(200_000), ""):
                await connection.send(message)
                assert await connection.recv() == message
            await (await connection.ping())


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"SSH-2.0-OpenSSH\r\n",
        b"\r\n\r\n",
        b"GET / HTTP/1.1\nHost: plain.test\n\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        build_request("POST /", "Content-Length: 1", "Transfer-Encoding: chunked"),
        build_request("POST /", "Content-Length: 1", "Content-Length: 2"),
        build_request("POST /", "Content-Length: -1"),
        build_request("POST /", "Transfer-Encoding: gzip, chunked"),
        build_request("GET /", "Host: other.test"),
        build_request("GET /", "Name : value"),
        build_request("GET /", "A: b\rHost: other.test"),
        build_request("GET /", "Long: " + "a" * 70_000),
        build_request("GET http://other.test@plain.test/"),
        build_request("TRACE /"),
    ],
    ids=lambda request_bytes: repr(request_bytes[-50:]),
)
async def test_malformed_request_reaches_no_host(start_proxy, hosts, request_bytes):
    proxy = start_proxy()
    assert (await proxy.send(request_bytes))[:12] in (b"HTTP/1.1 400", b"HTTP/1.1 403")
    assert not hosts.plain.requests and proxy.records[0].error


async def test_allowed_name_with_private_address_is_not_dialled(start_proxy, monkeypatch):
    async def resolve_host(_):
        return ["127.0.0.1"]

    dial_calls = []
    monkeypatch.setattr(routes, "resolve_host", resolve_host)
    monkeypatch.setattr(routes.Route, "dial", lambda *arguments: dial_calls.append(arguments))
    proxy = start_proxy()
    assert b"inward.test has a private address" in await proxy.send(build_request(host="inward.test"))
    assert not dial_calls and "private address" in proxy.gateway.blocked_requests.report_since(0)[0]


async def test_connection_limit_affects_only_its_container(start_proxy):
    saturated_proxy, other_proxy = start_proxy(max_connections=2, idle_seconds=0.3), start_proxy()
    slow_connections = [await saturated_proxy.connect() for _ in range(2)]
    slow_connections[0][1].write(b"GET / HT")
    queued_request = asyncio.create_task(saturated_proxy.send(build_request()))
    assert b"hello" in await other_proxy.send(build_request())
    assert b"hello" in await queued_request
    # The queued request got a slot only after a slow connection timed out.
    assert any(reader.at_eof() or reader.exception() for reader, _ in slow_connections)
    assert [await reader.read() for reader, _ in slow_connections] == [b"", b""]


async def test_parent_proxy_carries_all_but_pinned_hosts(start_proxy, hosts, private_ca, monkeypatch):
    async def resolve_host(_):
        raise socket.gaierror

    def serve_tunnel(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(hosts.api.server_address) as upstream:
            threading.Thread(target=copy_stream, args=(request.connection, upstream), daemon=True).start()
            copy_stream(upstream, request.connection)

    def copy_stream(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    monkeypatch.setattr(routes, "resolve_host", resolve_host)
    monkeypatch.setenv("WORKSHED_PARENT_PROXY_AUTH", "me:dummy")
    with MockHost() as parent:
        parent.pages = {"api.test:443": serve_tunnel, "http://far.test/": b"from afar"}
        pins = {"plain.test": f"127.0.0.1:{hosts.plain.server_port}"}
        options = {"parent_proxy": f"http://127.0.0.1:{parent.server_port}", "hosts": pins}
        proxy = start_proxy(**options)
        assert b"hello from api.test" in await proxy.send(build_request(host="api.test"), "api.test")
        assert b"from afar" in await proxy.send(build_request(host="far.test"))
        assert b"hello from plain.test" in await proxy.send(build_request())
        assert b"parent proxy answered 404" in await proxy.send(build_request(host="far.test"), "far.test")
        client = EgressClient(EgressSettings(ca_file=private_ca.pem_path, **options))
        assert await client.fetch("https://api.test/", 100, "url") == b"hello from api.test\n"
        assert await client.fetch("http://far.test/", 100, "url") == b"from afar"
    assert [request.headers["proxy-authorization"] for request in parent.requests] == ["Basic bWU6ZHVtbXk="] * 5
    assert not any(request.headers["proxy-authorization"] for request in hosts.api.requests + hosts.plain.requests)


class ScriptedStream(Stream):
    def __init__(self, data, read_size):
        super().__init__(TimeSlicer())
        self._reads = (data[start : start + read_size] for start in range(0, len(data), read_size))

    async def _receive(self):
        return next(self._reads, b"")


@settings(max_examples=60)
@given(st.lists(st.binary(min_size=1, max_size=20), max_size=4), st.integers(1, 90), st.integers(0, 8))
def test_message_parses_the_same_at_any_read_size(chunks, read_size, missing_bytes):
    request_bytes = build_request("POST /a?b", "Transfer-Encoding: chunked")
    request_bytes += b"".join(b"%x;x=y\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks) + b"0\r\nA: b\r\n\r\n"

    async def read():
        stream = ScriptedStream(request_bytes[: len(request_bytes) - missing_bytes], read_size)
        head = await read_request(stream)
        return head.target, head.get_body_length(0), b"".join([chunk async for chunk in read_body(stream, CHUNKED)])

    if missing_bytes:
        with pytest.raises(MalformedMessageError):
            uvloop.run(read())
    else:
        assert uvloop.run(read()) == (b"/a?b", CHUNKED, b"".join(chunks))


@pytest.mark.parametrize("order", ["asc", "desc"])
async def test_egress_store_retains_and_pages_newest_records(tmp_path, order):
    migrate_database(engine := create_database_engine(f"sqlite:///{tmp_path}/database"))
    store = EgressStore(database := Database(engine), max_records=250)
    recorder = store.get_recorder("default", "cntr_1")
    for count in (7, 400, 30, 120):
        for _ in range(count):
            recorder.add(EgressRecord("api.test", "GET"))
        await recorder.flush()
    numbers, after, has_more = [], None, True
    while has_more:
        page = await store.list_page("cntr_1", PageQuery(after=after, limit=33, order=order))
        numbers, after, has_more = numbers + [record.number for record in page.data], page.last_id, page.has_more
    assert 250 <= len(numbers) < 250 + RECORDS_PER_ROW
    assert numbers == sorted(range(558 - len(numbers), 558), reverse=order == "desc")
    await store.remove("cntr_1")
    assert not (await store.list_page("cntr_1", PageQuery())).data
    await database.close()

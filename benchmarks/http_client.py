"""A minimal HTTP client, which leaves the CPU to the server under test."""

import asyncio
import time
from statistics import median

import httptools
from msgspec import json

API_KEY = "sk-local-bench-0123456789abcdef"
HELLO_REQUEST = {"model": "mock", "input": "Say hello."}
STREAM_REQUEST = HELLO_REQUEST | {"stream": True}
BACKGROUND_REQUEST = STREAM_REQUEST | {"background": True}
SHELL_TOOL = {"type": "shell", "environment": {"type": "container_auto"}}


def build_agent_request(step_count, **fields):
    """Return a request for which `instant_model` makes `step_count` shell calls."""
    return HELLO_REQUEST | {"input": f"steps={step_count}", "tools": [SHELL_TOOL]} | fields


class HttpClient(asyncio.Protocol):
    """One connection, with one request at a time."""

    @classmethod
    async def connect(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport):
        self.transport, self.parser, self.completion = transport, httptools.HttpResponseParser(self), None

    def data_received(self, data):
        self.parser.feed_data(data)

    def connection_lost(self, error):
        if self.completion and not self.completion.done():
            self.completion.set_exception(ConnectionError("the server closed the connection"))

    def on_body(self, data):
        self.chunks.append(data)
        if self.on_data:
            self.on_data(data)

    def on_message_complete(self):
        self.completion.set_result(None)

    async def send_request(
        self, body=None, path="/v1/responses", on_data=None, key=API_KEY, method=None, content_type="application/json"
    ):
        """Return the response body. Any status except 200 raises, so that a fast rejection is never measured."""
        self.chunks, self.on_data, self.completion = [], on_data, asyncio.get_running_loop().create_future()
        content = body if isinstance(body, bytes) else json.encode(body) if body else b""
        method = method or ("POST" if body else "GET")
        headers = f"host: localhost\r\nauthorization: Bearer {key}\r\ncontent-type: {content_type}\r\n"
        head = f"{method} {path} HTTP/1.1\r\n{headers}content-length: {len(content)}\r\n\r\n"
        self.transport.write(head.encode() + content)
        await self.completion
        reply = b"".join(self.chunks)
        if self.parser.get_status_code() != 200:
            raise RuntimeError(f"{self.parser.get_status_code()}: {reply[:300]}")
        return reply

    async def create_object(self, body, path="/v1/responses"):
        """POST `body`, and return the new object's id."""
        return json.decode(await self.send_request(body, path))["id"]

    async def time_request(self, *arguments, **options):
        """Return the duration in milliseconds, and the response body."""
        start = time.perf_counter()
        reply = await self.send_request(*arguments, **options)
        return (time.perf_counter() - start) * 1000, reply

    async def measure_median_ms(self, *arguments, repeat_count=21):
        return median([(await self.time_request(*arguments))[0] for _ in range(repeat_count)])


async def measure_throughput(port, body, client_count=32, duration_seconds=3.0, **options):
    """Return the requests per second that `client_count` concurrent clients complete."""
    clients = [await HttpClient.connect(port) for _ in range(client_count)]
    content, start = json.encode(body), time.perf_counter()

    async def send_requests(client):
        request_count = 0
        while time.perf_counter() - start < duration_seconds:
            assert b'"completed"' in await client.send_request(content, **options)
            request_count += 1
        client.transport.close()
        return request_count

    return sum(await asyncio.gather(*map(send_requests, clients))) / (time.perf_counter() - start)

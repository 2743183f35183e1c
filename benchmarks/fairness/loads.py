"""The hostile loads. Each sends one round of its requests, and returns the outcomes that it observed."""

import asyncio
import base64
import gzip
from contextlib import suppress
from functools import cache

import aiohttp
from msgspec import json

from benchmarks.http_client import SHELL_TOOL
from tests.support.pdfs import build_pdf
from tests.support.scripted_model import Reply, build_calls_reply, build_text_reply

PDF_BASE64 = base64.b64encode(build_pdf(b"(word) Tj " * 2000, page_count=2000)).decode()


class HostileClient:
    def __init__(self, session, port):
        self.session = session
        self.port = port
        self.fixtures = {}

    async def create_response(self, model="answer", timeout_seconds=60, **fields):
        """Return the status code, or "timed out" if there was no reply within `timeout_seconds`."""
        try:
            async with asyncio.timeout(timeout_seconds):
                return await self.post_body(json.encode({"model": f"hostile/{model}", "input": "Go."} | fields))
        except TimeoutError:
            return "timed out"

    async def post_body(self, body, **headers):
        try:
            async with self.session.post("/v1/responses", data=body, headers=headers) as reply:
                await reply.read()
                return reply.status
        except aiohttp.ClientError:
            return "disconnected"

    async def create_once(self, path, build_arguments):
        if path not in self.fixtures:
            async with self.session.post(path, **build_arguments()) as reply:
                self.fixtures[path] = await reply.json()
        return self.fixtures[path]


def add_scripts(backend):
    large_output_call = ("shell", {"commands": ["yes 'a line of output' | head -c 32000"] * 25})

    def build_flood_reply(request):
        messages = request["messages"]
        is_first_step = request.get("tools") and "<earlier>" not in str(messages) and messages[-1]["role"] != "tool"
        return build_calls_reply(*[large_output_call] * 40) if is_first_step else build_text_reply("Done.")

    backend.create_script("answer").default_reply = build_text_reply("Done.")
    backend.create_script("slow").default_reply = Reply([30.0, *build_text_reply("Done.").steps])
    backend.create_script("comments").default_reply = Reply([b": keep-alive\n\n", 0.05] * 2000)
    backend.create_script("flood").default_reply = build_flood_reply


@cache
def build_gzipped_items(item_count=1_000_000):
    items = b",".join([b'{"role":"user","content":"a"}'] * item_count)
    return gzip.compress(b'{"model":"hostile/answer","input":[%b]}' % items)


async def send_slow_pdfs(client):
    content = [{"type": "input_file", "filename": "a.pdf", "file_data": PDF_BASE64}]
    request = {"input": [{"role": "user", "content": content}], "timeout_seconds": 2}
    return await asyncio.gather(*(client.create_response(**request) for _ in range(6)))


async def send_endless_headers(client):
    _, writer = await asyncio.open_connection("127.0.0.1", client.port)
    try:
        writer.write(b"GET /v1/models HTTP/1.1\r\n")
        for _ in range(1000):
            writer.write(b"x-filler: %b\r\n" % (b"a" * 50) * 1000)
            await writer.drain()
        return ["accepted"]
    except OSError:
        return ["disconnected"]
    finally:
        writer.close()


async def open_silent_connections(client):
    connections = []
    with suppress(OSError):
        while len(connections) < 3000:
            connections.append(await asyncio.open_connection("127.0.0.1", client.port))
    await asyncio.sleep(3)
    outcomes = ["disconnected" if reader.at_eof() else "open" for reader, _ in connections]
    for _, writer in connections:
        writer.close()
    return outcomes


async def reference_upload_repeatedly(client):
    def build_form():
        form = aiohttp.FormData({"purpose": "user_data"})
        form.add_field("file", b"word \n" * (5 * 2**20), filename="a.txt")
        return {"data": form}

    upload = await client.create_once("/v1/files", build_form)
    content = [{"type": "input_file", "file_id": upload["id"]}] * 20
    return [await client.create_response(input=[{"role": "user", "content": content}])]


async def reference_item_repeatedly(client):
    items = [{"role": "user", "content": "word " * (2**20 // 5)}]
    conversation = await client.create_once("/v1/conversations", lambda: {"json": {"items": items}})
    if "item" not in client.fixtures:
        async with client.session.get(f"/v1/conversations/{conversation['id']}/items") as reply:
            client.fixtures["item"] = (await reply.json())["data"][0]["id"]
    return [await client.create_response(input=[{"type": "item_reference", "id": client.fixtures["item"]}] * 250)]


async def send_gzipped_items(client):
    return [await client.post_body(build_gzipped_items(), **{"content-encoding": "gzip"})]


async def fill_background_queue(client):
    return [await client.create_response("slow", background=True) for _ in range(200)]


async def wait_on_comments(client):
    return await asyncio.gather(*(client.create_response("comments") for _ in range(64)))


async def flood_one_step(client):
    return [await client.create_response("flood", tools=[SHELL_TOOL])]


LOADS = {
    "Six PDFs of 2,000 pages, abandoned after 2 s": send_slow_pdfs,
    "Headers without end, and no key": send_endless_headers,
    "3,000 silent connections": open_silent_connections,
    "A 30 MiB upload, named 20 times": reference_upload_repeatedly,
    "A 1 MiB item, referred to 250 times": reference_item_repeatedly,
    "A million items in gzip": send_gzipped_items,
    "Background runs that fill the queue": fill_background_queue,
    "64 runs on a backend that sends only comments": wait_on_comments,
    "One step of 1,000 commands, each printing 32 kB": flood_one_step,
}

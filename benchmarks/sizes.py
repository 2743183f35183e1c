"""The cost of each type of request at a typical size, and at ten times that size.

Usage: python -m benchmarks.sizes [--postgres] [PART...]
"""

import sys
from statistics import median

import uvloop
from msgspec import json

from benchmarks import processes
from benchmarks.http_client import HELLO_REQUEST, HttpClient
from tests.support.services import get_postgres


def build_history(message_count):
    return [
        {"role": ("user", "assistant")[index % 2], "content": f"{index} " + "word " * 100}
        for index in range(message_count)
    ]


async def measure_codex_request(client, scale):
    schema = {
        "type": "object",
        "properties": {f"field{index}": {"type": "string", "description": "word " * 30} for index in range(10)},
    }
    tools = [{"type": "function", "name": f"tool{index}", "parameters": schema} for index in range(10 * scale)]
    rules = {"role": "developer", "content": "Follow the rules. " * 1100 * scale}
    body = HELLO_REQUEST | {"input": [rules, *build_history(1)], "tools": tools, "store": False, "stream": True}
    yield "A request like Codex's, of 40 kB", await client.measure_median_ms(json.encode(body))


async def measure_histories(client, scale):
    request = HELLO_REQUEST | {"input": build_history(200 * scale + 1)}
    body = json.encode(request)
    yield "A stateless history of 200 messages", await client.measure_median_ms(json.encode(request | {"store": False}))
    yield "Counting its tokens", await client.measure_median_ms(body, "/v1/responses/input_tokens")
    yield "Compacting it", await client.measure_median_ms(body, "/v1/responses/compact", repeat_count=5)
    yield "Storing it", await client.measure_median_ms(body, repeat_count=5)
    paths = [f"/v1/responses/{await client.create_object(body)}" for _ in range(5)]
    yield "Retrieving that response", await client.measure_median_ms(None, paths[0])
    yield "A page of its input items", await client.measure_median_ms(None, f"{paths[0]}/input_items")
    yield "Listing five such", await client.measure_median_ms(None, "/v1/responses?limit=5")
    yield "Deleting it", median([(await client.time_request(None, path, method="DELETE"))[0] for path in paths])


async def measure_conversations(client, scale):
    conversation_id = await client.create_object(b"{}", "/v1/conversations")
    path, turn = f"/v1/conversations/{conversation_id}/items", HELLO_REQUEST | {"conversation": conversation_id}
    add_items_ms = await client.measure_median_ms({"items": build_history(20)}, path, repeat_count=10 * scale)
    yield "Adding 20 items to a conversation of 200", add_items_ms
    yield "A page of its items", await client.measure_median_ms(None, path)
    yield "A turn of it", await client.measure_median_ms(turn)
    durations = []
    for _ in range(5):
        await client.send_request({"items": build_history(1)}, path)
        durations.append((await client.time_request(turn))[0])
    yield "A turn after an item was added", median(durations)


async def measure_files(client, scale):
    body = (
        b'--edge\r\ncontent-disposition: form-data; name="purpose"\r\n\r\nuser_data\r\n'
        b'--edge\r\ncontent-disposition: form-data; name="file"; filename="table.csv"\r\n\r\n%b\r\n--edge--\r\n'
    ) % (b"a,b,c,12\r\n" * 100_000 * scale)
    uploads = [
        await client.time_request(body, "/v1/files", content_type="multipart/form-data; boundary=edge")
        for _ in range(5)
    ]
    yield "Uploading 1 MB", median(duration_ms for duration_ms, _ in uploads)
    path = f"/v1/files/{json.decode(uploads[0][1])['id']}/content"
    yield "Downloading it", await client.measure_median_ms(None, path, repeat_count=5)


async def measure_workspaces(client, scale):
    container_id = await client.create_object({"name": "many"}, "/v1/containers")
    await client.send_request({"command": f"touch {{1..{1000 * scale}}}.txt"}, f"/v1/containers/{container_id}/exec")
    tool = {"type": "shell", "environment": {"type": "container_reference", "container_id": container_id}}
    body = HELLO_REQUEST | {"input": "steps=1", "tools": [tool]}
    yield "A one-step run in a workspace of 1,000 files", await client.measure_median_ms(body, repeat_count=5)
    yield (
        "Listing those files",
        await client.measure_median_ms(None, f"/v1/containers/{container_id}/files", repeat_count=5),
    )


PARTS = {
    "codex": measure_codex_request,
    "histories": measure_histories,
    "conversations": measure_conversations,
    "files": measure_files,
    "workspaces": measure_workspaces,
}


async def run_parts(server, part_names):
    client = await HttpClient.connect(server.port)
    print("| ms | Usual | Ten times the size | Ratio |\n|---|---:|---:|---:|")
    for name, measure in PARTS.items():
        if not part_names or name in part_names:
            baseline_ms = {label: duration_ms async for label, duration_ms in measure(client, 1)}
            async for label, duration_ms in measure(client, 10):
                ratio = duration_ms / baseline_ms[label]
                print(f"| {label} | {baseline_ms[label]:.1f} | {duration_ms:.1f} | {ratio:.1f}x |", flush=True)


def main(arguments):
    flags = ["--database", get_postgres().create_database()] if "--postgres" in arguments else []
    with (
        processes.start_instant_model() as model_port,
        processes.start_server("Workshed", model_port, *flags) as server,
    ):
        uvloop.run(run_parts(server, set(arguments) - {"--postgres"}))


if __name__ == "__main__":
    main(sys.argv[1:])

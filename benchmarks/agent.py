"""The cost of an agent step, of 1,000 slow streams, of each interface, and of a store with a million items.

Usage: python -m benchmarks.agent [PART...]
"""

import asyncio
import re
import sqlite3
import subprocess
import sys
import time
from statistics import median, quantiles

import uvloop
from msgspec import json
from websockets.asyncio.client import connect

from benchmarks import processes
from benchmarks.http_client import (
    API_KEY,
    BACKGROUND_REQUEST,
    HELLO_REQUEST,
    STREAM_REQUEST,
    HttpClient,
    build_agent_request,
    measure_throughput,
)
from tests.support.server import WORKSHED


def print_row(label, value, unit="ms"):
    print(f"| {label} | {value:,.{0 if value >= 100 else 1}f} {unit} |", flush=True)


async def measure_steps(server, client):
    await client.send_request(build_agent_request(1))
    duration_ms = await client.measure_median_ms(build_agent_request(100), repeat_count=3)
    print_row("One step of 100 in a row", duration_ms / 100)
    path = f"/v1/responses/{await client.create_object(build_agent_request(999))}"
    model_steps = json.decode(await client.send_request(path=f"{path}/steps"))["data"][::2]
    for first, last in ((5, 55), (949, 999)):
        step_seconds = (model_steps[last]["started_at"] - model_steps[first]["started_at"]) / (last - first)
        print_row(f"Steps {first} to {last}, sending the history included", step_seconds * 1000)
    print_row("Retrieving that response", await client.measure_median_ms(None, path, repeat_count=5))
    duration_ms = await client.measure_median_ms(build_agent_request(100, background=True, stream=True), repeat_count=3)
    print_row("One step of 100, in the background and streamed", duration_ms / 100)


async def measure_slow_streams(server, model_port, token_count=250):
    """Measure the latency that the server adds to each token. The baseline connects directly to the model."""
    request = STREAM_REQUEST | {"input": f"tokens={token_count} pace=0.02"}

    async def measure_p99_latency_ms(stream_count, port, path):
        latencies, spans = [], []

        async def read_stream(index):
            arrival_times = []

            def record_chunk(data):
                if b"delta" in data and b".done" not in data:
                    arrival_times.append(now := time.monotonic())
                    latencies.extend(now - float(send_time) for send_time in re.findall(rb"<([\d.]+)>", data))

            await asyncio.sleep(index / stream_count * 2)
            client = await HttpClient.connect(port)
            reply = await client.send_request(request, path, record_chunk)
            assert b"[DONE]" in reply and b"response.failed" not in reply
            client.transport.close()
            spans.append((arrival_times[0], arrival_times[-1]))

        await asyncio.gather(*map(read_stream, range(stream_count)))
        # Otherwise a server that accepts slowly would have fewer concurrent streams, and a better result.
        assert max(first for first, _ in spans) < min(last for _, last in spans), "the streams did not all overlap"
        return quantiles(latencies, n=100)[-1] * 1000

    for stream_count in (250, 500, 1000):
        baseline_ms = await measure_p99_latency_ms(stream_count, model_port, "/v1/chat/completions")
        added_ms = await measure_p99_latency_ms(stream_count, server.port, "/v1/responses") - baseline_ms
        print_row(f"{stream_count:,} streams at 50 tokens/s: added at p99", added_ms)


async def measure_interfaces(server, client):
    print_row("JSON", await client.measure_median_ms(HELLO_REQUEST))
    print_row("SSE, whole", await client.measure_median_ms(STREAM_REQUEST))
    print_row("Background, streamed to its end", await client.measure_median_ms(BACKGROUND_REQUEST))
    async with connect(
        f"ws://127.0.0.1:{server.port}/v1/responses", additional_headers={"authorization": f"Bearer {API_KEY}"}
    ) as socket:
        durations = []
        for _ in range(21):
            start = time.perf_counter()
            await socket.send(json.encode(HELLO_REQUEST | {"type": "response.create"}), text=True)
            while "response.completed" not in await socket.recv():
                pass
            durations.append((time.perf_counter() - start) * 1000)
    print_row("WebSocket, whole", median(durations))
    key_command = [*WORKSHED, "keys", "create", "--project", "p", "--data-dir", server.data_directory]
    project_key = subprocess.check_output(key_command, text=True).strip()
    for label, key in (("default key", API_KEY), ("a project's key", project_key)):
        print_row(f"32 clients, {label}", await measure_throughput(server.port, HELLO_REQUEST, key=key), "a second")
    start = time.perf_counter()
    subprocess.run([*WORKSHED, "--help"], capture_output=True, check=True)
    print_row("`workshed --help`", (time.perf_counter() - start) * 1000)


async def measure_large_store(server, client, response_count=500_000):
    """Insert `response_count` copies of a response with two items, and then time requests."""
    response_id = await client.create_object(HELLO_REQUEST)
    with sqlite3.connect(server.data_directory / "workshed.db") as database:
        for table, id_column in (("responses", "id"), ("log", "response_id")):
            columns = [name for _, name, *_ in database.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(
                f"substr({id_column}, 1, 19) || printf('%018x', n)" if name == id_column else name for name in columns
            )
            numbers = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)"
            insert = f"INSERT INTO {table} SELECT {values} FROM {table}, numbers WHERE {id_column} = ?"
            database.execute(f"{numbers} {insert}", (response_count, response_id))
    database.close()
    path = f"/v1/responses/{response_id}"
    print_row("With a million items stored: create", await client.measure_median_ms(HELLO_REQUEST))
    print_row("With a million items stored: retrieve", await client.measure_median_ms(None, path))
    print_row("With a million items stored: list", await client.measure_median_ms(None, "/v1/responses"))


PARTS = {
    "steps": measure_steps,
    "slow_streams": measure_slow_streams,
    "interfaces": measure_interfaces,
    "large_store": measure_large_store,
}


async def run_parts(server, model_port, part_names):
    client = await HttpClient.connect(server.port)
    print("| | |\n|---|---:|")
    for name, measure in PARTS.items():
        if not part_names or name in part_names:
            await measure(server, model_port if measure is measure_slow_streams else client)


if __name__ == "__main__":
    with processes.start_instant_model() as model_port, processes.start_server("Workshed", model_port) as server:
        uvloop.run(run_parts(server, model_port, sys.argv[1:]))

"""The server's memory as its caches fill. It must reach a plateau.

Usage: python -m benchmarks.memory [ROUNDS]
"""

import asyncio
import itertools
import sys

import uvloop

from benchmarks import processes
from benchmarks.http_client import HELLO_REQUEST, HttpClient

CLIENT_COUNT = 8
ITERATIONS_PER_ROUND = 80
REQUESTS_PER_ITERATION = 6
TOOLS = [{"type": "function", "name": "look"}]

_numbers = itertools.count()


async def run_iteration(client):
    """Create a response chain, a conversation and a request fingerprint, all of which the server caches."""
    request = HELLO_REQUEST | {"input": f"{next(_numbers)} " + "word " * 100}
    response_id = await client.create_object(request | {"tools": TOOLS})
    await client.send_request(request | {"previous_response_id": response_id, "stream": True})
    await client.send_request(path=f"/v1/responses/{response_id}")
    conversation_id = await client.create_object(b"{}", "/v1/conversations")
    await client.send_request(request | {"conversation": conversation_id, "background": True, "stream": True})
    await client.send_request(path=f"/v1/conversations/{conversation_id}/items")


async def measure_memory(server, round_count):
    async def run_iterations(client):
        for _ in range(ITERATIONS_PER_ROUND):
            await run_iteration(client)

    clients = [await HttpClient.connect(server.port) for _ in range(CLIENT_COUNT)]
    idle_mib = processes.get_resident_mib(server.pid)
    print(f"| Requests | MiB | Of idle |\n|---:|---:|---:|\n| 0 | {idle_mib:.1f} | 1.00x |")
    for round_number in range(1, round_count + 1):
        await asyncio.gather(*map(run_iterations, clients))
        request_count, current_mib = (
            round_number * CLIENT_COUNT * ITERATIONS_PER_ROUND * REQUESTS_PER_ITERATION,
            processes.get_resident_mib(server.pid),
        )
        print(f"| {request_count:,} | {current_mib:.1f} | {current_mib / idle_mib:.2f}x |", flush=True)


if __name__ == "__main__":
    with processes.start_instant_model() as model_port, processes.start_server("Workshed", model_port) as server:
        uvloop.run(measure_memory(server, int(sys.argv[1]) if sys.argv[1:] else 12))

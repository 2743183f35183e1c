"""Compares a server on PostgreSQL with one on SQLite, in alternating rounds. Both commit durably.

PostgreSQL's data is in the temporary directory. If that is a tmpfs, set TMPDIR to a directory on disk.
"""

from statistics import median

import uvloop
from msgspec import json

from benchmarks import processes
from benchmarks.http_client import (
    BACKGROUND_REQUEST,
    HELLO_REQUEST,
    STREAM_REQUEST,
    HttpClient,
    build_agent_request,
    measure_throughput,
)
from tests.support.services import get_postgres

ROUND_COUNT = 3


async def measure_turn_100_ms(client):
    previous, durations = {}, []
    for _ in range(104):
        duration_ms, reply = await client.time_request(HELLO_REQUEST | {"input": "word " * 200} | previous)
        durations.append(duration_ms)
        previous = {"previous_response_id": json.decode(reply)["id"]}
    return median(durations[-9:])


async def measure_server(server):
    client = await HttpClient.connect(server.port)
    response_id = await client.create_object(HELLO_REQUEST)
    conversation_request = HELLO_REQUEST | {"conversation": await client.create_object(b"{}", "/v1/conversations")}
    return {
        "Requests/s, 32 clients": await measure_throughput(server.port, HELLO_REQUEST, duration_seconds=2),
        "One request, ms": await client.measure_median_ms(HELLO_REQUEST),
        "One streamed request, ms": await client.measure_median_ms(STREAM_REQUEST),
        "A background stream, ms": await client.measure_median_ms(BACKGROUND_REQUEST),
        "Turn 100 of a chain, ms": await measure_turn_100_ms(client),
        "A turn of a conversation, ms": await client.measure_median_ms(conversation_request),
        "One step of an agent, ms": await client.measure_median_ms(build_agent_request(50), repeat_count=1) / 50,
        "Retrieve, ms": await client.measure_median_ms(None, f"/v1/responses/{response_id}"),
        "List, ms": await client.measure_median_ms(None, "/v1/responses"),
    }


def main():
    database_url = get_postgres().create_database()
    with (
        processes.start_instant_model() as model_port,
        processes.start_server("Workshed", model_port) as sqlite_server,
        processes.start_server("Workshed", model_port, "--database", database_url) as postgres_server,
    ):
        servers = sqlite_server, postgres_server
        rounds = [[uvloop.run(measure_server(server)) for server in servers] for _ in range(ROUND_COUNT)]
    print("| | SQLite | PostgreSQL | Ratio |\n|---|---:|---:|---:|")
    for row in rounds[0][0]:
        sqlite, postgres = (median(sample[row] for sample in samples) for samples in zip(*rounds, strict=True))
        digits = 0 if sqlite >= 100 else 2
        print(f"| {row} | {sqlite:,.{digits}f} | {postgres:,.{digits}f} | {postgres / sqlite:.2f}x |")


if __name__ == "__main__":
    main()

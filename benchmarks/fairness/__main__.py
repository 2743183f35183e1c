"""Usage: python -m benchmarks.fairness [WORD...]. It runs the loads whose title contains a word, or all loads."""

import asyncio
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import quantiles

import aiohttp
import uvloop
from msgspec import json

from benchmarks import processes
from benchmarks.fairness.loads import LOADS, HostileClient, add_scripts
from benchmarks.http_client import SHELL_TOOL, HttpClient
from tests.support.scripted_model import ScriptedBackend
from tests.support.server import KEY, WORKSHED, Server

PHASE_SECONDS = 8
PAUSE_SECONDS = 0.01
MEMORY_CAP_BYTES = 2**30
CONFIG = """
[model.backends.hostile]
url = "http://127.0.0.1:{port}/v1"
context_window = 32_000
stall_seconds = 3
"""


def run_load(title, connection):
    """Repeat the load `title` at low priority, so that the client's own CPU time does not distort the result."""
    os.nice(19)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def repeat_load(port, key):
        outcomes, headers = Counter(), {"authorization": f"Bearer {key}"}
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers) as session:
            client = HostileClient(session, port)
            while not connection.poll():
                outcomes.update(await LOADS[title](client))
        return outcomes

    with ScriptedBackend() as backend:
        add_scripts(backend)
        connection.send(backend.server_port)
        connection.send(uvloop.run(repeat_load(*connection.recv())))


async def measure_p99_ms(port, container_id):
    """Return the p99 duration of a response with one shell step: two model calls and `echo`."""
    tool = SHELL_TOOL | {"environment": {"type": "container_reference", "container_id": container_id}}
    client, durations, deadline = await HttpClient.connect(port), [], time.monotonic() + PHASE_SECONDS
    while time.monotonic() < deadline or len(durations) < 2:
        async with asyncio.timeout(60):
            duration, reply = await client.time_request({"model": "mock", "input": "steps=1", "tools": [tool]}, key=KEY)
        assert json.decode(reply)["output"][1]["output"][0]["stdout"] == "hi\n"
        durations.append(duration)
        await asyncio.sleep(PAUSE_SECONDS)
    return quantiles(durations, n=100, method="inclusive")[98]


def measure_load(title, model_port, directory):
    context = multiprocessing.get_context("fork")
    connection, child_connection = context.Pipe()
    (load_process := context.Process(target=run_load, args=(title, child_connection), daemon=True)).start()
    program = ["prlimit", f"--data={MEMORY_CAP_BYTES}", *WORKSHED]
    config = CONFIG.format(port=connection.recv())
    server = Server(directory, f"http://127.0.0.1:{model_port}/v1", config, program=program)
    try:
        hostile_key, container_id = server.create_key("hostile"), server.client.containers.create(name="quiet").id
        baseline_ms = uvloop.run(measure_p99_ms(server.port, container_id))
        connection.send((server.port, hostile_key))
        loaded_ms = uvloop.run(measure_p99_ms(server.port, container_id))
        connection.send("stop")
        outcomes = ", ".join(f"{count:,} of {outcome}" for outcome, count in connection.recv().most_common())
        peak_mib = processes.read_proc_field(server.process.pid, "VmHWM") / 1024
    finally:
        load_process.kill()
        server.kill()
    ratio = loaded_ms / baseline_ms
    print(f"| {title} | {baseline_ms:.1f} | {loaded_ms:.1f} | {ratio:.1f}x | {peak_mib:.0f} | {outcomes} |", flush=True)


def main(words):
    print("| Load | Quiet p99, ms | Under load, ms | Ratio | Server's peak, MiB | The load's replies |")
    print("|---|---:|---:|---:|---:|---|")
    processes.CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with processes.start_instant_model() as model_port:
        for title in LOADS:
            if not words or any(word in title for word in words):
                with tempfile.TemporaryDirectory(dir=processes.CACHE_DIRECTORY) as directory:
                    measure_load(title, model_port, Path(directory))


if __name__ == "__main__":
    main(sys.argv[1:])

"""Compares a command with SWE-ReX, and a cold start with Anthropic's sandbox-runtime. Needs npm, socat and ripgrep."""

import asyncio
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import uvloop
from msgspec import json

from benchmarks import processes
from benchmarks.http_client import API_KEY, HttpClient
from benchmarks.sandbox import measure_latency
from tests.support.services import find_free_port
from workshed.sandbox.backends.bubblewrap.backend import BubblewrapBackend
from workshed.sandbox.settings import SandboxSettings

SANDBOX_RUNTIME_PACKAGE = "@anthropic-ai/sandbox-runtime@0.0.78"


async def measure_median_ms(action, repeat_count):
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        assert "hi" in str(await action())
        durations.append((time.perf_counter() - start) * 1000)
    return median(durations)


async def measure_workshed_ms(directory):
    backend = BubblewrapBackend(SandboxSettings(), processes.CACHE_DIRECTORY / "workshed")
    try:
        cold_seconds, warm_seconds, _ = await measure_latency(backend, directory)
    finally:
        await backend.close()
    return cold_seconds * 1000, warm_seconds * 1000


async def measure_swe_rex_ms():
    """Time a command through SWE-ReX's HTTP server, its route into a container. It provides no isolation itself."""
    port = find_free_port()
    command = [processes.install_peer("SWE-ReX") / "swerex-remote", "--host", "127.0.0.1", "--port", str(port)]
    with processes.start_process([*command, "--auth-token", API_KEY], port, "/is_alive"):
        client = await HttpClient.connect(port)
        # SWE-ReX reads its key from `x-api-key`.
        key = f"{API_KEY}\r\nx-api-key: {API_KEY}"
        return await measure_median_ms(
            lambda: client.send_request({"command": ["bash", "-c", "echo hi"]}, "/execute", key=key), 200
        )


async def measure_sandbox_runtime_ms(directory):
    prefix = processes.CACHE_DIRECTORY / "sandbox-runtime"
    if not prefix.exists():
        subprocess.run(
            [
                "npm",
                "install",
                "--prefix",
                prefix,
                "--no-package-lock",
                "--no-audit",
                "--silent",
                SANDBOX_RUNTIME_PACKAGE,
            ],
            check=True,
        )
    settings = {
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": [], "denyWrite": []},
    }
    (directory / "settings.json").write_bytes(json.encode(settings))
    command = [prefix / "node_modules/.bin/srt", "--settings", directory / "settings.json", "echo", "hi"]
    return await measure_median_ms(lambda: asyncio.to_thread(subprocess.check_output, command, cwd=directory), 7)


async def main(directory):
    cold_ms, warm_ms = await measure_workshed_ms(directory)
    swe_rex_ms, runtime_ms = await measure_swe_rex_ms(), await measure_sandbox_runtime_ms(directory)
    print(f"warm command    {warm_ms:.2f} ms; SWE-ReX {swe_rex_ms:.2f} ms, {swe_rex_ms / warm_ms:.1f}x as long")
    print(f"cold container  {cold_ms:.1f} ms; sandbox-runtime {runtime_ms:.0f} ms, {runtime_ms / cold_ms:.1f}x as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        uvloop.run(main(Path(directory)))

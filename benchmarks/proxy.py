"""Compares the egress proxy with mitmdump over TLS: small requests on keep-alive connections, and large downloads.

All rows use the same client script and origin server. For Workshed, the client runs in a real container.
The first run installs mitmdump into its own environment.
"""

import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import uvloop

from benchmarks.processes import install_peer, read_proc_field
from benchmarks.scripted_server import start_scripted_server
from tests.support.hosts import CertificateAuthority, build_allowlist, build_egress_config
from tests.support.server import wait_until
from tests.support.services import find_free_port
from tests.support.strict import ResponseFactory, build_shell_tool, get_command_outputs

DURATION_SECONDS = 3
# Both are keyed by request path.
BODY_SIZES_BYTES = {"small": 1000, "large": 16 * 2**20}
CONNECTION_COUNTS = {"small": 8, "large": 1}

CLIENT_SCRIPT = f"""
import json, os, socket, ssl, sys, threading, time
target, path = sys.argv[1:]
proxy = os.environ["HTTPS_PROXY"].removeprefix("http://").split(":")
context, counts = ssl.create_default_context(), []
request = f"GET /{{path}} HTTP/1.1\\r\\nHost: {{target}}\\r\\nAuthorization: Bearer $KEY\\r\\n\\r\\n".encode()
def send_requests():
    tcp_socket = socket.create_connection((proxy[0], int(proxy[1])))
    tcp_socket.sendall(f"CONNECT {{target}} HTTP/1.1\\r\\nHost: {{target}}\\r\\n\\r\\n".encode())
    assert b" 200 " in tcp_socket.recv(1000)
    connection = context.wrap_socket(tcp_socket, server_hostname=target.split(":")[0])
    buffer, count = bytearray(2**16), 0
    while time.monotonic() < start_time + {DURATION_SECONDS}:
        connection.sendall(request)
        head, _, body = connection.recv(2**16).partition(b"\\r\\n\\r\\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        remaining_bytes = {BODY_SIZES_BYTES}[path] - len(body)
        while remaining_bytes:
            remaining_bytes -= connection.recv_into(buffer) or sys.exit("the reply is truncated")
        count += 1
    counts.append(count)
start_time = time.monotonic()
threads = [threading.Thread(target=send_requests) for _ in range({CONNECTION_COUNTS}[path])]
[thread.start() for thread in threads], [thread.join() for thread in threads]
assert len(counts) == len(threads)
print(json.dumps([sum(counts), time.monotonic() - start_time]))
"""


def serve_host(listener, authority):
    bodies = {f"/{path}".encode(): os.urandom(size) for path, size in BODY_SIZES_BYTES.items()}

    async def handle_connection(reader, writer):
        try:
            while True:
                body = memoryview(bodies[(await reader.readuntil(b"\r\n\r\n")).split()[1]])
                head = b"HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\nContent-Length: %d\r\n\r\n"
                for start in range(0, len(body), 2**18):
                    writer.write((b"" if start else head % len(body)) + body[start : start + 2**18])
                    await writer.drain()
        except OSError, asyncio.IncompleteReadError:
            writer.close()

    async def run_server():
        server = await asyncio.start_server(
            handle_connection, sock=listener, ssl=authority.create_server_context("bench.test", "localhost")
        )
        await server.serve_forever()

    uvloop.run(run_server())


def read_cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_proxy(pid, run_client):
    """Return, for each path, the requests per second and the proxy's CPU seconds per request."""
    results = {}
    for path in BODY_SIZES_BYTES:
        before = read_cpu_seconds(pid)
        request_count, seconds = json.loads(run_client(path))
        results[path] = request_count / seconds, (read_cpu_seconds(pid) - before) / request_count
    return results


def measure_mitmdump(directory, authority, host_port):
    port = find_free_port()
    options = {"confdir": directory, "stream_large_bodies": "64k", "ssl_verify_upstream_trusted_ca": authority.pem_path}
    command = [install_peer("mitmproxy") / "mitmdump", "-q", "--listen-host", "127.0.0.1", "-p", str(port)]
    client_env = {"HTTPS_PROXY": f"http://127.0.0.1:{port}", "SSL_CERT_FILE": str(directory / "mitmproxy-ca-cert.pem")}

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def run_client(path):
        return subprocess.check_output(
            [sys.executable, "-c", CLIENT_SCRIPT, f"localhost:{host_port}", path], env=client_env
        )

    with subprocess.Popen([*command, *(f"--set={name}={value}" for name, value in options.items())], env={}) as process:
        try:
            wait_until(lambda: is_listening() and Path(client_env["SSL_CERT_FILE"]).exists(), 60)
            return measure_proxy(process.pid, run_client)
        finally:
            process.kill()


def measure_workshed(create_response, policy):
    container = create_response.server.client.containers.create(name="benchmark", network_policy=policy)
    create_response.run_commands(f"cat > client.py <<'END'{CLIENT_SCRIPT}END", tools=[build_shell_tool(container.id)])

    def run_client(path):
        [result] = get_command_outputs(
            create_response.run_commands(
                f"python3 client.py bench.test:443 {path}", tools=[build_shell_tool(container.id)]
            )
        )
        assert result.outcome.exit_code == 0, result.stderr
        return result.stdout

    return measure_proxy(create_response.server.process.pid, run_client)


def print_row(name, results, baseline):
    (requests, request_cpu), (downloads, download_cpu) = results.values()
    (base_requests, base_request_cpu), (base_downloads, base_download_cpu) = baseline.values()
    print(
        f"{name:24}{requests:7.0f} requests/s {requests / base_requests:5.1f}x "
        f"({base_request_cpu / request_cpu:4.1f}x by CPU) "
        f"{downloads * BODY_SIZES_BYTES['large'] / 1e6:7.0f} MB/s {downloads / base_downloads:4.1f}x "
        f"({base_download_cpu / download_cpu:3.1f}x by CPU)"
    )


def main():
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as listener:
        directory, port = Path(name), listener.getsockname()[1]
        authority = CertificateAuthority(directory)
        host = multiprocessing.get_context("fork").Process(target=serve_host, args=(listener, authority), daemon=True)
        host.start()
        baseline = measure_mitmdump(directory, authority, port)
        print_row("mitmdump", baseline, baseline)
        config = build_egress_config(authority, SimpleNamespace(names=["bench.test"], server_port=port))
        with start_scripted_server(config) as (server, model):
            create_response, idle_kib = ResponseFactory(server, model), read_proc_field(server.process.pid, "VmRSS")
            print_row("Workshed", measure_workshed(create_response, build_allowlist("bench.test")), baseline)
            policy = build_allowlist("bench.test", KEY=("bench.test", f"dummy-{os.urandom(17).hex()}"))
            print_row("Workshed, with a secret", measure_workshed(create_response, policy), baseline)
            growth_mib = (read_proc_field(server.process.pid, "VmHWM") - idle_kib) / 1024
            print(f"Targets: 4x and 2x. The server's memory peaked {growth_mib:.0f} MiB over idle.")


if __name__ == "__main__":
    main()

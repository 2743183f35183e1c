"""One container sends the proxy malformed and excessive traffic, while another uses it normally."""

import gzip
import os
import threading
from pathlib import Path

from tests.egress.conftest import NetworkShell, hosts, mock_hosts, network_server, private_ca, sh  # noqa: F401
from tests.support.hosts import build_allowlist
from tests.support.server import wait_until

POLICY = build_allowlist("api.test", "plain.test", KEY=("api.test", "dummy-value"))
TRAFFIC_SCRIPT = r"""
import contextlib, random, socket, ssl, threading, time
deadline, generator, tls = time.time() + 8, random.Random(1), ssl.create_default_context()
hello = ssl.MemoryBIO()
with contextlib.suppress(ssl.SSLError):
    tls.wrap_bio(ssl.MemoryBIO(), hello, server_hostname="api.test").do_handshake()
upload = b"POST / HTTP/1.1\r\nHost: plain.test\r\nTransfer-Encoding: chunked\r\n\r\n"
samples = [hello.read(), upload + b"1\r\na\r\n" * 9, b"CONNECT api.test:443 HTTP/1.1\r\n\r\n",
           b"GET http://plain.test:80/ HTTP/1.1\r\nRange: bytes=1-2\r\nUpgrade: websocket\r\nContent-Length: 0\r\n\r\n"]
def corrupt_sample():
    data = bytearray(generator.choice(samples))
    for _ in range(generator.randrange(3)):
        data[generator.randrange(min(len(data), 200))] = generator.randrange(256)
    return data[: generator.choice([None, None, generator.randrange(len(data))])]
def connect(port): return socket.create_connection(("plain.test", port), 0.3)
def connect_tls(): return tls.wrap_socket(connect(443), server_hostname="api.test")
def send_corrupt_data():
    with generator.choice([lambda: connect(80), lambda: connect(443), connect_tls])() as connection:
        connection.sendall(corrupt_sample()); connection.shutdown(socket.SHUT_WR); connection.recv(100)
def send_tiny_chunks():
    with connect(80) as connection: connection.sendall(upload + b"1\r\na\r\n" * 200000)
def download_bomb():
    with connect_tls() as connection:
        connection.sendall(b"GET /bomb HTTP/1.1\r\nHost: api.test\r\n\r\n")
        while time.time() < deadline and connection.recv(65536): pass
def send_dns_query():
    with socket.socket(type=socket.SOCK_DGRAM) as connection:
        query = b"id\1\0\0\1" + bytes(6) + b"\1" + generator.randbytes(1) + b"\4test\0\0\1\0\1"
        connection.sendto(query, ("plain.test", 53))
def hold_connections():
    time.sleep(5)
    connections = [connect(80) for _ in range(400)]
    time.sleep(2)
def repeat_action(action):
    while time.time() < deadline:
        with contextlib.suppress(OSError): action()
for action in (send_corrupt_data, send_corrupt_data, send_tiny_chunks, download_bomb, send_dns_query, hold_connections):
    threading.Thread(target=repeat_action, args=[action]).start()
"""


def test_malformed_traffic_affects_neither_server_nor_other_container(sh, hosts, backend):  # noqa: F811
    compressed_body = gzip.compress(bytes(2**24)) * 100
    hosts.api.pages["/bomb"] = lambda request: request.reply(compressed_body, content_encoding="gzip")
    sh("true", policy=POLICY)

    def count_sockets():
        descriptors = Path(f"/proc/{sh.server.process.pid}/fd").iterdir()
        return sum("socket:" in os.path.realpath(descriptor) for descriptor in descriptors)

    initial_socket_count, noisy_shell = count_sockets(), NetworkShell(sh.server, backend.create_script())
    command = f"python3 - <<'END'\n{TRAFFIC_SCRIPT}\nEND"
    thread = threading.Thread(target=noisy_shell.read_stdout, args=[command], kwargs={"policy": POLICY})
    thread.start()
    while thread.is_alive():
        result = sh("curl -sS https://api.test/; sleep 0.5", policy=POLICY, previous_response_id=sh.response.id)[0]
        assert (result.stdout, result.stderr) == ("hello from api.test\n", "")
    assert noisy_shell.list_records("limit=1")[0]["number"] > 100
    sh.server.client.containers.delete(noisy_shell.container_id)
    # The test's own client has opened another connection.
    wait_until(lambda: count_sockets() <= initial_socket_count + 1)
    assert "Traceback" not in sh.server.log_path.read_text()

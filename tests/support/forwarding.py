"""Forwards a port to a loopback mock, so that a server in a container or a pod can reach it."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def forward_port(address, port):
    """Listen on the local `address`, forward connections to `port` on loopback, and yield the listening port."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as mock:
                threading.Thread(target=_copy_stream, args=(self.request, mock), daemon=True).start()
                _copy_stream(mock, self.request)

    with socketserver.ThreadingTCPServer((address, 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def _copy_stream(source, target):
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)

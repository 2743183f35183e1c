"""The entry point of a pod's containers. The manifest embeds this source, so any image with Python can run it."""

import hashlib
import marshal
import os
import socket
import sys
import time

TOKEN_BYTES = 32
# Keepalive closes a connection whose peer has not responded for a minute.
TCP_OPTIONS = (socket.TCP_NODELAY, 1), (socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 3)


def set_socket_options(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in TCP_OPTIONS:
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def is_valid_token(token: bytes, token_digest: str) -> bool:
    """Check `token`. The pod holds only its digest, so it contains no credential."""
    return hashlib.sha256(token).hexdigest() == token_digest


def accept_server(listener: socket.socket, token_digest: str, timeout_seconds: float) -> socket.socket:
    """Return the first connection that sends the token. On timeout the container exits, and is reaped as an orphan."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        listener.settimeout(max(0.001, deadline - time.monotonic()))
        connection = listener.accept()[0]
        try:
            connection.settimeout(5)
            if is_valid_token(connection.recv(TOKEN_BYTES), token_digest):
                connection.settimeout(None)
                set_socket_options(connection)
                return connection
        except OSError:
            pass
        connection.close()


def receive_exactly(connection: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        data += connection.recv(length - len(data)) or sys.exit()
    return data


def main(port: str, token_digest: str, timeout_seconds: str) -> None:
    """Receive files and a program from the server, write the files, and exec the program."""
    is_dual_stack = socket.has_dualstack_ipv6()
    listener = socket.create_server(
        ("", int(port)),
        family=socket.AF_INET6 if is_dual_stack else socket.AF_INET,
        dualstack_ipv6=is_dual_stack,
        backlog=256,
    )
    connection = accept_server(listener, token_digest, float(timeout_seconds))
    length = int.from_bytes(receive_exactly(connection, 4), "big")
    files, program = marshal.loads(receive_exactly(connection, length))
    for path, content in files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
            file.write(content)
    connection.set_inheritable(True)
    listener.set_inheritable(True)
    arguments = [str(connection.fileno()), str(listener.fileno()), token_digest]
    os.execv(sys.executable, [sys.executable, "-ISc", program, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])

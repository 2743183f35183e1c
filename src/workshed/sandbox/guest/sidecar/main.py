"""Serves the server's requests in a pod's sidecar container."""

from __future__ import annotations

import compileall
import marshal
import os
import shlex
import signal
import socket
import sys
import threading
from contextlib import suppress

from ..common.change_tracker import ChangeTracker
from ..common.file_sync import END, SyncReceiver, SyncRoot, SyncSender
from ..common.pod_boot import accept_server
from .protocol import DONE, EVENT_HEADER, PROBE_CONNECTED, TERMINATING, VOLUME


class Sidecar:
    """Handles the control connection. A request names a public method, and gets its return value or `DONE`."""

    def __init__(self, control_connection: socket.socket, listener: socket.socket, token_digest: str) -> None:
        self._stream = control_connection.makefile("rwb")
        self._listener = listener
        self._token_digest = token_digest
        self._event_connection = accept_server(listener, token_digest, 60)
        self._change_tracker = ChangeTracker(is_enabled=False)
        self._roots: list[SyncRoot] = []
        self._writable_roots: list[SyncRoot] = []
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def serve_requests(self) -> None:
        while length := int.from_bytes(self._stream.read(4), "big"):
            method_name, *arguments = marshal.loads(self._stream.read(length))
            self._stream.write(getattr(self, method_name)(*arguments) or DONE)
            self._stream.flush()

    def install_python(self, python_path: str) -> None:
        """Compile the guest package, and make the image's Python available at `python_path` in the workload."""
        compileall.compile_dir(os.path.dirname(os.path.dirname(__file__)), quiet=2, stripdir=VOLUME, prependdir="/")
        # A script, because a symlink would bypass a virtual environment.
        os.makedirs(VOLUME + os.path.dirname(python_path))
        with open(os.open(VOLUME + python_path, os.O_WRONLY | os.O_CREAT, 0o755), "w") as script:
            script.write(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')

    def probe_address(self, host: str, port: int, timeout_seconds: float) -> bytes:
        """Test whether the pod can connect to `host` and `port`, which its network isolation must prevent."""
        with suppress(OSError), socket.create_connection((host, port), timeout_seconds):
            return PROBE_CONNECTED
        return DONE

    def configure(self, files: dict[str, bytes], mounts: dict[str, bool], can_use_inotify: bool) -> None:
        """Create the workload's `files` and `mounts`. The value of a mount is whether it is writable."""
        for path, content in files.items():
            os.makedirs(VOLUME + os.path.dirname(path), exist_ok=True)
            # Overwritten in place, because the workload has this inode mounted.
            with open(VOLUME + path, "wb") as file:
                file.write(content)
        for path in mounts:
            os.makedirs(VOLUME + path, exist_ok=True)
        self._change_tracker = ChangeTracker(can_use_inotify)
        self._roots = [SyncRoot(str(index), VOLUME + path) for index, path in enumerate(mounts)]
        self._writable_roots = [
            root for root, is_writable in zip(self._roots, mounts.values(), strict=True) if is_writable
        ]

    def start_relay(self, tcp_addresses: list[tuple[str, int]], udp_addresses: list[tuple[str, int]]) -> None:
        # Importing asyncio would add 50% to the memory of a pod that has no network.
        from .relay import Relay

        relay = Relay(self._event_connection, self._listener, self._token_digest, tcp_addresses, udp_addresses)
        threading.Thread(target=relay.run, daemon=True).start()

    def receive_files(self) -> None:
        SyncReceiver(self._stream).receive(self._roots)

    def send_files(self, is_full_scan: bool) -> bytes:
        SyncSender(self._stream, self._change_tracker).send(self._writable_roots, is_full_scan)
        return END

    def _on_sigterm(self, *_: object) -> None:
        """Notify the server, which has until the end of the pod's grace period to fetch the files."""
        with suppress(OSError):
            self._event_connection.send(EVENT_HEADER.pack(TERMINATING, 0, 0, 0))


def main(control_fd: int, listener_fd: int, token_digest: str) -> None:
    control_connection = socket.socket(fileno=control_fd)
    control_connection.sendall(DONE)
    with suppress(ConnectionError):
        Sidecar(control_connection, socket.socket(fileno=listener_fd), token_digest).serve_requests()

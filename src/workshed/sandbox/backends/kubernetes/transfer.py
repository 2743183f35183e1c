"""The server's end of the sidecar's control connection."""

import errno
import os
import shutil
import socket
from contextlib import suppress
from typing import Any

from workshed.sandbox.base import Mount
from workshed.sandbox.client import encode_frame
from workshed.sandbox.guest.common.change_tracker import ChangeTracker
from workshed.sandbox.guest.common.file_sync import END, SyncReceiver, SyncRoot, SyncSender, TooLargeError
from workshed.sandbox.guest.sidecar.protocol import DONE

SOCKET_TIMEOUT_SECONDS = 120
# The disk watchdog cannot interrupt a transfer, so a transfer must leave this much of the disk free.
MIN_FREE_BYTES = 256 * 2**20


class FileTransfer:
    """Synchronises `mounts` with a pod. Its methods block: call them on a thread, one at a time."""

    def __init__(
        self,
        control_socket: socket.socket,
        mounts: list[Mount],
        change_tracker: ChangeTracker,
        max_bytes: int,
        max_files: int,
    ) -> None:
        control_socket.settimeout(SOCKET_TIMEOUT_SECONDS)
        self._stream = control_socket.makefile("rwb")
        self._change_tracker = change_tracker
        self._max_bytes = max_bytes
        self._max_files = max_files
        self._roots = [SyncRoot(str(index), str(mount.source)) for index, mount in enumerate(mounts)]
        self._writable_roots = [root for root, mount in zip(self._roots, mounts, strict=True) if mount.is_writable]

    def send_request(self, *request: Any) -> None:
        """Call the `Sidecar` method that `request[0]` names, with the remaining arguments."""
        self._write_and_confirm(encode_frame(*request))

    def push_files(self) -> None:
        if SyncSender(self._stream, self._change_tracker, encode_frame("receive_files")).send(self._roots):
            self._write_and_confirm(END)

    def pull_files(self, is_full_scan: bool) -> None:
        self._stream.write(encode_frame("send_files", is_full_scan))
        self._stream.flush()
        available_bytes = self._max_bytes
        if self._writable_roots:
            available_bytes = min(
                available_bytes, max(0, shutil.disk_usage(self._writable_roots[0].path).free - MIN_FREE_BYTES)
            )
        try:
            SyncReceiver(self._stream, available_bytes, self._max_files).receive(self._writable_roots)
        except TooLargeError:
            if available_bytes < self._max_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
            raise

    def close(self) -> None:
        for root in self._roots:
            self._change_tracker.remove_watches(root)
        with suppress(OSError):
            self._stream.close()

    def _write_and_confirm(self, request: bytes) -> None:
        self._stream.write(request)
        self._stream.flush()
        if self._stream.read(1) != DONE:
            raise ConnectionResetError("the connection closed")

"""Locks the data directory for a backup. The server's `/backup` route describes the exchange with a running server."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from workshed.backup.format import BackupError
from workshed.data_directory import DataDirectory

START_TIMEOUT_SECONDS = 60


class BackupSession:
    """The backup's side of the exchange. `connection` is None if no server is running."""

    def __init__(self, connection: ClientConnection | None) -> None:
        self._connection = connection
        self.paused_ids: list[str] = json.loads(connection.recv()) if connection else []

    def send(self, message: list[str] | str | None) -> None:
        if self._connection:
            self._connection.send(json.dumps(message))

    def poll_requested_id(self) -> str | None:
        """Return the id of a container that a request is waiting for, if there is one."""
        with suppress(TimeoutError):
            return json.loads(self._connection.recv(timeout=0)) if self._connection else None
        return None

    def confirm(self) -> None:
        """Raise unless the server has held its backup lock until now."""
        self.send(None)
        while self._connection and json.loads(self._connection.recv()) is not None:
            pass


@contextmanager
def lock_data_directory(data_directory: DataDirectory) -> Iterator[BackupSession]:
    """Open a session with the running server, or else take the directory's lock so that none can start."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not (server := data_directory.find_running_server()):
        if data_directory.acquire_lock():
            yield BackupSession(None)
            return
        if time.monotonic() > deadline:
            raise BackupError(f"Another process is using {data_directory.path}, and is not serving requests.")
        time.sleep(0.1)
    try:
        with connect(
            f"{server.url.replace('http', 'ws', 1)}/backup",
            additional_headers={"authorization": f"Bearer {server.key}"},
            proxy=None,
            # The server answers once the deletions in progress have ended.
            open_timeout=None,
            max_size=None,
            max_queue=None,
        ) as connection:
            yield (session := BackupSession(connection))
            session.confirm()
    except InvalidStatus as error:
        reason = error.response.body.decode(errors="replace")
        with suppress(ValueError, KeyError):
            reason = json.loads(reason)["error"]["message"]
        raise BackupError(f"The server at {server.url} refused the backup: {reason}") from None
    except (WebSocketException, ConnectionError) as error:
        raise BackupError(f"The connection to the server at {server.url} failed: {error}") from None

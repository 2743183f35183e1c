"""The layout of the data directory, and its lock. Client commands import this module, so it imports little."""

import fcntl
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

# The bytes of the server file that a server locks. Until it has locked the second, the content may be stale.
OWNER_BYTE, READY_BYTE = 0, 1


class RunningServer(NamedTuple):
    """What a server publishes, so that commands on the same machine can connect to it."""

    url: str
    # Valid only until that server stops.
    key: str
    upstream: str | None = None
    # The embedded model's configured name: "" for the default, or None if the server uses a backend.
    model: str | None = None


class DataDirectory:
    """The paths in a data directory. One server at a time owns the directory, by locking its `server` file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "workshed.db"
        self.blobs = path / "blobs"
        self.blob_cache = path / "blob-cache"
        self.replica_id = path / "replica"
        self.installation_id = path / "installation-id"
        self.containers = path / "containers"
        self.skills = path / "skills"
        self.api_key = path / "api-key"
        self.secret_key = path / "secret-key"
        self._server_file = path / "server"
        self._locked_file: IO[str] | None = None

    def create(self) -> None:
        """Create the directory, and set the umask so that new files are private whatever the directory's mode."""
        os.umask(0o077)
        self.path.mkdir(parents=True, exist_ok=True)

    def acquire_lock(self) -> bool:
        """Lock the directory until this process exits. Return False if another server has locked it."""
        file = self._server_file.open("a")
        if not _try_lock(file, fcntl.LOCK_EX, OWNER_BYTE):
            file.close()
            return False
        file.truncate(0)
        self._locked_file = file
        return True

    def publish_server(self, server: RunningServer) -> None:
        assert self._locked_file
        print(json.dumps(server), file=self._locked_file, flush=True)
        # This blocks, because `find_running_server` holds the lock briefly.
        fcntl.lockf(self._locked_file, fcntl.LOCK_EX, 1, READY_BYTE)

    def find_running_server(self) -> RunningServer | None:
        """Return the server that owns the directory. It must not call this itself: closing the file unlocks it."""
        with suppress(FileNotFoundError), self._server_file.open() as file:
            if not _try_lock(file, fcntl.LOCK_SH, READY_BYTE) and (text := file.read()).endswith("\n"):
                return RunningServer(*json.loads(text))
        return None


def _try_lock(file: IO[str], lock_type: int, offset: int) -> bool:
    try:
        fcntl.lockf(file, lock_type | fcntl.LOCK_NB, 1, offset)
    except OSError:
        return False
    return True

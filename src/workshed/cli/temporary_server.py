"""The server that a command starts if none is running: `workshed serve`, until no command uses it.

Each command holds a shared lock while it runs. The kernel releases it even if the command is killed.
"""

import fcntl
import os
import signal
import sys
import threading
from pathlib import Path

CLIENTS_LOCK_FILE = "users.lock"
LOG_FILE = "server.log"


def main(data_dir: str, *flags: str) -> None:
    from workshed.cli import serve

    threading.Thread(target=_stop_when_unused, args=(Path(data_dir),), daemon=True).start()
    serve.run_serve([f"--data-dir={data_dir}", "--host=127.0.0.1", "--port=0", "--temporary", *flags])


def _stop_when_unused(data_dir: Path) -> None:
    # Download progress and errors go to the terminal until the command closes this process's stdin.
    os.read(0, 1)
    try:
        os.dup2(os.open(data_dir / LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), 2)
        # The lock is never released, so a new command waits until this server has exited.
        fcntl.flock(os.open(data_dir / CLIENTS_LOCK_FILE, os.O_RDWR), fcntl.LOCK_EX)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A container's directories on the host. Creation and removal block, so call them on a thread."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from workshed.sandbox.base import HOME, WORKSPACE, Mount
from workshed.sandbox.guest.common import spool

# A read-only mount with the files that the server provides to the model.
PROVIDED_MOUNT = "/opt/workshed"
# Under `PROVIDED_MOUNT`: the text that compactions dropped.
HISTORY_DIRECTORY_NAME = "history"

# /tmp is on disk because a tmpfs counts as memory, which killing processes would not free.
WRITABLE_MOUNTS = {"data": WORKSPACE, "home": HOME, "tmp": "/tmp", "output": spool.SPOOL_DIRECTORY}

# In a container's root. This one exists while its directories are being filled from a snapshot, or are removed.
INCOMPLETE_FILE = "incomplete"
# With replicas: the digest of the last snapshot that the directories include.
HEAD_FILE = "head"

STAGING_PREFIX = "incoming-"
# Distinguishes this process's staging paths from those that a crashed process left.
_PROCESS_STAGING_PREFIX = f"{STAGING_PREFIX}{os.urandom(4).hex()}-"


class ContainerPaths:
    """The directories of one container. The writable ones belong to `host_uid`, or to the server's user if None."""

    def __init__(self, root: Path, host_uid: int | None) -> None:
        self.root = root
        self.data = root / "data"
        self.output = root / "output"
        self.provided = root / "provided"
        self.history = self.provided / HISTORY_DIRECTORY_NAME
        self.host_uid = host_uid

    def has_files(self) -> bool:
        """Return whether the directories hold the container's files. Otherwise only its head snapshot does."""
        return self.data.exists() and not (self.root / INCOMPLETE_FILE).exists()

    def list_mounts(self) -> list[Mount]:
        writable = [Mount(self.root / name, target, is_writable=True) for name, target in WRITABLE_MOUNTS.items()]
        return [*writable, Mount(self.provided, PROVIDED_MOUNT)]

    def generate_staging_path(self) -> Path:
        """Return an unused path for a temporary file or directory. It is outside the mounts, so no command sees it."""
        return self.root / f"{_PROCESS_STAGING_PREFIX}{os.urandom(8).hex()}"

    def create_provided_directory(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.provided.mkdir(exist_ok=True)
        self.provided.chmod(0o755)

    def create_directories(self) -> None:
        """Create the directories, and repair modes and owners that a command, a restore or a new uid has changed."""
        self.create_provided_directory()
        for directory in (self.root / name for name in WRITABLE_MOUNTS):
            directory.mkdir(exist_ok=True)
            directory.chmod(0o755)
            if self.host_uid is not None and directory.stat().st_uid != self.host_uid:
                _change_owner(directory, self.host_uid)

    def remove_directories(self) -> None:
        """Remove all directories. The sandbox must have stopped."""
        self.remove_subdirectories([""])

    def remove_subdirectories(self, names: Iterable[str]) -> None:
        """Remove directories below the root.

        This uses `rm`, since commands can make directories unreadable, or nest them deeper than Python can walk.
        """
        paths = [path for name in names if (path := self.root / name).exists()]
        if paths and subprocess.run(["rm", "-rf", *paths], stderr=subprocess.DEVNULL).returncode:
            subprocess.run(["chmod", "-R", "u+rwx", *filter(Path.exists, paths)], check=False)
            subprocess.run(["rm", "-rf", *paths], check=True)


def remove_staged(paths: Iterable[Path]) -> None:
    """Remove files and directories, which need not exist."""
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def remove_abandoned_staging_paths(containers_directory: Path) -> int:
    """Remove what earlier processes had staged in any container, and return the number of paths."""
    all_paths = containers_directory.glob(f"cntr_*/{STAGING_PREFIX}*")
    paths = [path for path in all_paths if not path.name.startswith(_PROCESS_STAGING_PREFIX)]
    remove_staged(paths)
    return len(paths)


def _change_owner(directory: Path, uid: int) -> None:
    if os.listdir(directory):
        subprocess.run(["chown", "-R", "-P", "--no-dereference", f"+{uid}:+{uid}", directory], check=True)
    else:
        os.chown(directory, uid, uid)

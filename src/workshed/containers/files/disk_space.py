"""Free space and disk usage. The module-level functions block, so call them on a thread."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from workshed.limits.disk import check_free_space

# Empty files can exhaust a disk's inodes. ext4 has one inode per this many bytes.
BYTES_PER_INODE = 16384


class DiskReserve:
    """Keeps the server's own copies into containers from using the last `min_free_mib` of the disk."""

    def __init__(self, directory: Path, min_free_mib: int) -> None:
        self._directory = directory
        self._min_free_mib = min_free_mib
        self._pending_bytes = 0

    @asynccontextmanager
    async def reserve_space(self, size_bytes: int) -> AsyncIterator[None]:
        """Wrap a copy of `size_bytes`. Raise a 507 unless it fits beside the copies that are in progress."""
        self._pending_bytes += size_bytes
        try:
            await asyncio.to_thread(check_free_space, self._directory, self._pending_bytes, self._min_free_mib)
            yield
        finally:
            self._pending_bytes -= size_bytes


def get_free_bytes(directory: Path) -> tuple[int, int]:
    """Return the free space by blocks, and by inodes converted to bytes if the file system counts them."""
    stats = os.statvfs(directory)
    free_bytes = stats.f_bavail * stats.f_frsize
    return free_bytes, stats.f_favail * BYTES_PER_INODE if stats.f_files else free_bytes


def measure_disk_usage(directories: list[Path]) -> dict[Path, int]:
    """Return the bytes that each directory uses, by blocks or by inodes, whichever is greater.

    `du` follows no symlink, handles any depth, and does not hold the GIL.
    """
    usage_bytes: dict[Path, int] = {}
    for option, unit_bytes in (("--block-size=1", 1), ("--inodes", BYTES_PER_INODE)):
        command = ["du", "--summarize", "--null", option, "--", *map(str, directories)]
        output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout
        for line in output.split(b"\0")[:-1]:
            count, _, name = line.partition(b"\t")
            directory = Path(os.fsdecode(name))
            usage_bytes[directory] = max(usage_bytes.get(directory, 0), int(count) * unit_bytes)
    return usage_bytes

"""The minimum of free disk space that uploads must leave."""

import os
from pathlib import Path

from workshed.limits.memory import MIB
from workshed.wire.errors import ApiError


def check_free_space(directory: Path, size_bytes: int, min_free_mib: int) -> None:
    """Raise a 507 if writing `size_bytes` in `directory` would leave less than `min_free_mib` free. It blocks."""
    file_system = os.statvfs(directory)
    free_bytes = file_system.f_bavail * file_system.f_frsize
    if free_bytes - size_bytes < min_free_mib * MIB:
        raise ApiError(
            f"The server's disk is full: it has {free_bytes // MIB} MiB free, and storing {size_bytes} more bytes "
            f"would leave less than containers.min_free_mib ({min_free_mib}).",
            code="disk_full",
            status=507,
            headers={"x-should-retry": "false"},
        )

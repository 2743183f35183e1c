"""Finds a sandbox's processes from the host, by a command line that no other test uses."""

import random
from contextlib import suppress
from pathlib import Path


def build_sleep_command():
    return f"sleep 600.{random.SystemRandom().randrange(10**12):012}"


def find_process_ids(command):
    """Return the ids of the processes whose command line is exactly `command`."""
    expected_cmdline = command.replace(" ", "\0").encode() + b"\0"
    process_ids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes() == expected_cmdline:
                process_ids.append(int(path.parent.name))
    return process_ids

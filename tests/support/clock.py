"""Shifts a server's wall clock. libfaketime would also break Python's sleeps and timed waits."""

from pathlib import Path


def build_clock_offset_env(offset_seconds):
    """Return the environment variables for a process whose wall clock is `offset_seconds` ahead."""
    return {
        "PYTHONPATH": str(Path(__file__).with_name("clock_hook")),
        "WORKSHED_TEST_CLOCK_OFFSET": str(offset_seconds),
    }

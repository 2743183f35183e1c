"""`workshed doctor`."""

import sys
from typing import Any

import click

from workshed.cli import options
from workshed.cli.terminal import Terminal, print_json

STATUS_COLORS = {"ok": "green", "best effort": "yellow", "note": "yellow", "FAILED": "red"}


@click.command("doctor")
@options.as_json
@options.data_dir
@options.config
def run_doctor(as_json: bool, **flags: Any) -> None:
    """Test isolation in a real sandbox, and report how to fix any failure."""
    import asyncio

    from workshed.cli.health_checks import run_checks
    from workshed.settings import load_settings

    with options.handle_settings_errors():
        results = asyncio.run(run_checks(load_settings(**flags)))
    is_healthy = all(result.verdict != "FAILED" for result in results)
    if as_json:
        print_json({"healthy": is_healthy, "findings": [result._asdict() for result in results]})
    else:
        terminal = Terminal()
        for topic, status, detail in results:
            terminal.write(f"{status:13}", fg=STATUS_COLORS[status])
            terminal.write(f"{topic:13}" + detail.replace("\n", "\n" + " " * 26) + "\n")
    sys.exit(0 if is_healthy else 1)

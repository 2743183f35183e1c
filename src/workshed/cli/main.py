"""The `workshed` command."""

import errno
import os
import pkgutil
import sys
from typing import Any

import click

COMMANDS = {
    "serve": "serve:run_serve",
    "run": "run:run_task",
    "chat": "run:run_chat",
    "apply": "apply:run_apply",
    "doctor": "doctor:run_doctor",
    "keys": "keys:group",
    "containers": "containers:group",
    "skills": "skills:group",
    "image": "image:group",
    "backup": "backup:run_backup",
    "restore": "backup:run_restore",
    "move": "move:run_move",
}


class _LazyGroup(click.Group):
    """Imports a command's module on first use, and reports a full disk without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"{__package__}.{COMMANDS[cmd_name]}")
        return command

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            # Otherwise Python flushes stdout again at exit, and fails again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            sys.exit(f"Error: A write failed: {error.strerror}.")


@click.group(cls=_LazyGroup)
@click.version_option(package_name="workshed")
def main() -> None:
    """A self-hosted Responses API with a computer."""

"""`workshed apply`."""

import sys
from pathlib import Path
from typing import Any

import click

from workshed.cli import options
from workshed.cli.connection import build_path, connect
from workshed.cli.terminal import CommandError, Terminal, print_json


@click.command("apply")
@click.argument("response_id", metavar="RESPONSE")
@click.option(
    "--dir",
    "directory",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory that `run` or `chat` sent, or a copy of it.",
)
@options.as_json
@options.data_dir
@options.config
def run_apply(response_id: str, directory: Path, as_json: bool, **flags: Any) -> None:
    """Write the changes of a response, and of the turns before it, to a directory.

    A file that has changed locally is not touched, and makes the exit status 1.
    """
    from workshed.cli.changes import Change, combine_changes, list_changes
    from workshed.cli.directory.sync import DirectorySync

    terminal = Terminal(err=as_json)
    with connect(**flags, needs_model=False) as client:
        changes: list[Change] = []
        next_id: str | None = response_id
        is_complete = True
        while next_id:
            try:
                response = client.request_json("GET", build_path("responses", next_id))
                changes[:0] = list_changes(client, next_id)
            except CommandError as error:
                if next_id == response_id:
                    raise
                CommandError(f"The changes of earlier turns are not available: {error.message}").show()
                is_complete = False
                break
            next_id = response["previous_response_id"]
        sync = DirectorySync(directory, terminal, server_flags=[])
        selected_changes, omissions = sync.add_changes(combine_changes(changes))
        omissions.print_report(terminal, "Left out")
        if not selected_changes:
            terminal.write_line("There are no changes to apply.")
        entries = sync.apply_changes()
    if as_json:
        print_json({"changes": entries, "left_out": omissions.to_json()})
    sys.exit(int(sync.has_failed or not is_complete))

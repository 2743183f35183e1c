"""`workshed serve`."""

import os
import shlex
from typing import Any

import click

from workshed.cli import options
from workshed.data_directory import DataDirectory, RunningServer


@click.command("serve")
@options.upstream
@options.model
@click.option("--context-window", "model__context_window", type=int, metavar="N", help="The window size, in tokens.")
@click.option("--host", help="[default: 127.0.0.1]")
@click.option("--port", type=int, help="0 selects a free port. [default: 8700]")
@options.data_dir
@options.config
@options.database
@click.option("--blobs", metavar="URL", help="A bucket to use instead of the data directory's files.")
@click.option("--temporary", "is_temporary", is_flag=True, hidden=True)
def run_serve(is_temporary: bool, **flags: Any) -> None:
    """Serve the API."""
    from workshed.server.main import run_server
    from workshed.settings import load_settings

    def print_client_settings(server: RunningServer) -> None:
        # Print a reference to the key, since stdout may be logged.
        key_file = shlex.quote(str(DataDirectory(settings.data_dir).api_key))
        key = "$WORKSHED_API_KEY" if os.environ.get("WORKSHED_API_KEY") else f"$(cat {key_file})"
        click.echo("Workshed is serving. For a client:\n")
        click.echo(f'  export OPENAI_BASE_URL={server.url}/v1\n  export OPENAI_API_KEY="{key}"\n')
        click.echo(f"The console is at {server.url}/ and takes the same key.")

    with options.handle_settings_errors():
        settings = load_settings(**flags)
        run_server(settings, print_client_settings, is_temporary)

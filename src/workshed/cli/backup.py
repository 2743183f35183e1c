"""`workshed backup` and `workshed restore`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from workshed.cli import options


@click.command("backup")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.data_dir
@options.config
def run_backup(file: Path, **flags: Any) -> None:
    """Back up a data directory to FILE, a .tar.zst. Its server may be running."""
    from workshed.backup.create import create_backup
    from workshed.settings import load_settings

    with _handle_backup_errors(f"The backup to {file} failed"):
        create_backup(load_settings(**flags), file, lambda message: click.echo(f"Warning: {message}", err=True))
    click.echo(f"Wrote {file} ({file.stat().st_size / 2**20:,.1f} MiB). It holds keys, so keep it private.")


@click.command("restore")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.data_dir
@options.config
def run_restore(file: Path, **flags: Any) -> None:
    """Restore the backup in FILE to a new or empty data directory."""
    from workshed.backup.restore import restore_backup
    from workshed.settings import load_settings

    with _handle_backup_errors(f"Restoring {file} failed"):
        settings = load_settings(**flags)
        restore_backup(settings, file)
    click.echo(f"Restored to {settings.data_dir}. Unfinished responses will fail, and will not be resumed.")


@contextmanager
def _handle_backup_errors(message_prefix: str) -> Iterator[None]:
    """Report errors without a traceback, and convert SIGTERM to `SystemExit` so that partial files are deleted."""
    import sqlite3

    from workshed.backup.format import BackupError

    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        with options.handle_settings_errors():
            yield
    except BackupError as error:
        raise click.ClickException(str(error)) from None
    except (OSError, sqlite3.Error) as error:
        raise click.ClickException(f"{message_prefix}: {error}") from None

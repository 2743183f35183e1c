"""`workshed move`."""

from typing import Any

import click

from workshed.cli import options


@click.command("move")
@click.option("--database", "target_database", required=True, metavar="URL", help="An empty PostgreSQL database.")
@click.option("--blobs", "target_blobs", metavar="URL", help="A bucket. [default: store files in the database]")
@options.data_dir
@options.config
def run_move(target_database: str, target_blobs: str | None, **flags: Any) -> None:
    """Copy a data directory to PostgreSQL and S3. The directory stays usable."""
    import asyncio

    from workshed.server.data_transfer import transfer_data
    from workshed.settings import load_settings

    with options.handle_settings_errors():
        settings = load_settings(**flags)
        asyncio.run(transfer_data(settings, target_database, target_blobs, click.echo))
    click.echo(
        f"Done. Unless you set your own, give each replica the WORKSHED_SECRET_KEY in {settings.data_dir}/secret-key"
    )
    click.echo(f"and the WORKSHED_API_KEY in {settings.data_dir}/api-key.")

"""`workshed keys`. It writes to the database, so a change applies immediately to a running server."""

import re
import time
from collections.abc import Awaitable, Callable
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import click

from workshed.cli import options
from workshed.cli.terminal import Columns, CommandError, print_list

if TYPE_CHECKING:
    from workshed.store.keys import KeyStore, Role

COLUMNS: Columns = {
    "ID": itemgetter("id"),
    "KEY": lambda key: f"...{key['ending']}",
    "CREATED": lambda key: time.strftime("%Y-%m-%d", time.localtime(key["created_at"])),
    "ROLE": itemgetter("role"),
    "PROJECT": itemgetter("project"),
}


@click.group("keys")
def group() -> None:
    """Manage API keys."""


@group.command("create")
@click.option("--project", help="The project whose data the key can access.")
@click.option(
    "--role",
    type=click.Choice(["member", "metrics"]),
    default="member",
    help="A member uses the API in its project. A metrics key needs no project, and reads only /metrics.",
)
@options.data_dir
@options.config
@options.database
def create_key(project: str | None, role: Role, **flags: Any) -> None:
    """Create a key and print it. It cannot be shown again."""
    if project is None and role == "member":
        raise click.UsageError("Missing option '--project'.")
    if project is not None and not re.fullmatch(r"\w[\w.-]{0,63}", project):
        raise click.BadParameter("use up to 64 letters, digits, dots, hyphens and underscores.", param_hint="--project")
    click.echo(_call_key_store(flags, lambda keys: keys.create(project or "", role)))


@group.command("list")
@options.as_json
@options.data_dir
@options.config
@options.database
def list_keys(as_json: bool, **flags: Any) -> None:
    """List the keys, except for the server's default key."""
    records = _call_key_store(flags, lambda keys: keys.list_keys())
    print_list([key._asdict() for key in records], as_json, COLUMNS)


@group.command("revoke")
@click.argument("key")
@options.data_dir
@options.config
@options.database
def revoke_key(key: str, **flags: Any) -> None:
    """Revoke a key. KEY is its id or the key itself. The project's data is not deleted."""
    if not (key.isascii() and _call_key_store(flags, lambda keys: keys.revoke(key))):
        raise CommandError("There is no such key. `workshed keys list` shows their ids.")


def _call_key_store[T](flags: dict[str, Any], operation: Callable[[KeyStore], Awaitable[T]]) -> T:
    """Open the database that `flags` select, and return the result of `operation` on its key store."""
    import asyncio

    from workshed.server.storage import open_database
    from workshed.settings import load_settings
    from workshed.store.keys import KeyStore

    async def run_operation() -> T:
        settings = load_settings(**flags)
        try:
            database = open_database(settings, is_command=True)
        except OSError as error:
            raise CommandError(f"The data directory {settings.data_dir} cannot be used: {error.strerror}.") from None
        try:
            return await operation(KeyStore(database))
        finally:
            await database.close()

    with options.handle_settings_errors():
        return asyncio.run(run_operation())

"""Builds the container setup of `run` and `chat` from their options: skills, domains and secrets."""

import base64
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from workshed.cli.terminal import CommandError, Terminal

if TYPE_CHECKING:
    from workshed.skills.manifest import Manifest


def build_container_setup(
    skills: tuple[Path, ...], allowed_domains: tuple[str, ...], secrets: tuple[str, ...]
) -> dict[str, Any]:
    """Return a new container's skills and network policy. It needs no server, so an invalid option fails early."""
    setup: dict[str, Any] = {}
    if skills:
        setup["skills"] = [_build_inline_skill(path) for path in skills]
    domain_secrets = [_parse_secret(text) for text in secrets]
    if domains := list(dict.fromkeys([*allowed_domains, *(secret["domain"] for secret in domain_secrets)])):
        setup["network_policy"] = {
            "type": "allowlist",
            "allowed_domains": domains,
            "domain_secrets": domain_secrets,
        }
    return setup


def pack_skill(path: Path) -> tuple[bytes, Manifest]:
    """Return the validated zip and the manifest of the skill at `path`, and print its warnings."""
    from workshed.skills.bundle import open_bundle
    from workshed.skills.errors import SkillError
    from workshed.skills.layout import is_credential_path
    from workshed.skills.pack import pack_directory

    omitted_names: list[str] = []
    try:
        archive = pack_directory(path, omitted_names.append)
        with open_bundle(archive) as bundle:
            manifest = bundle.verify_files()
    except SkillError as error:
        raise CommandError(f"{path}: {error}") from None
    warnings = [
        *manifest.warnings,
        *(f"'{name}' may hold credentials, and is left out. Pass a zip to include it." for name in omitted_names),
        *(
            f"'{name}' may hold credentials, and the model can read it."
            for name in filter(is_credential_path, bundle.files)
        ),
    ]
    for warning in warnings:
        Terminal(err=True).write_line(f"{path}: warning: {warning}", fg="yellow")
    return archive, manifest


def _build_inline_skill(path: Path) -> dict[str, Any]:
    archive, manifest = pack_skill(path)
    source = {"type": "base64", "media_type": "application/zip", "data": base64.b64encode(archive).decode()}
    return {"type": "inline", "name": manifest.name, "description": manifest.description, "source": source}


def _parse_secret(text: str) -> dict[str, str]:
    """Parse `NAME@DOMAIN`, and read the value from the environment variable NAME."""
    name, _, domain = text.rpartition("@")
    if not (name.isidentifier() and domain):
        raise click.BadParameter("use NAME@DOMAIN, where NAME is an environment variable.", param_hint="--secret")
    if not (value := os.environ.get(name)):
        raise click.BadParameter(f"the environment variable {name} is not set.", param_hint="--secret")
    return {"domain": domain, "name": name, "value": value}

"""Installs programs from conda-forge, on a machine that has no conda.

`scripts/setup.sh` runs this file on the system's Python, to get a newer one, so it imports nothing from Workshed.
"""

import argparse
import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path

import rattler


async def install_packages(prefix: Path, specs: Sequence[str], runtime_prefix: str | None) -> None:
    """Install `specs` into `prefix`. `runtime_prefix` is the path at which they will run, if it differs."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    # On the same file system as `prefix`, so that the packages' files are hard-linked and not copied.
    with tempfile.TemporaryDirectory(prefix=".conda-", dir=prefix.parent) as cache_directory:
        gateway = rattler.Gateway(Path(cache_directory))
        records = await rattler.solve(["conda-forge"], specs, gateway, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(
            records,
            prefix,
            cache_dir=Path(cache_directory),
            show_progress=False,
            alternative_target_prefix=runtime_prefix,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--runtime-prefix")
    arguments = parser.parse_args()
    asyncio.run(install_packages(arguments.prefix.absolute(), arguments.specs, arguments.runtime_prefix))

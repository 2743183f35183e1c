"""Selecting a backend, and initialising it lazily."""

import asyncio

import pytest

from workshed.sandbox.async_once import AsyncOnce
from workshed.sandbox.backends.bubblewrap.backend import BubblewrapBackend
from workshed.server.bootstrap import open_sandbox_backend
from workshed.settings import SettingsError, load_settings

KUBERNETES_SECTION = '[kubernetes]\nimage = "image"'


def open_backend(directory, config):
    (directory / "workshed.toml").write_text(f"[sandbox]\ncgroups = false\n{config}")
    return open_sandbox_backend(load_settings(data_dir=directory))


@pytest.mark.parametrize("config", ["", 'backend = "bubblewrap"', f'backend = "bubblewrap"\n{KUBERNETES_SECTION}'])
def test_bubblewrap_is_selected_by_default_or_by_name(tmp_path, config):
    assert isinstance(open_backend(tmp_path, config), BubblewrapBackend)


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ('backend = "other"', "'other'; it must be one of: bubblewrap, kubernetes"),
        ('backend = "kubernetes"', r"needs a \[kubernetes\] section"),
        # This error shows that the section selected pods, and comes before any connection to a cluster.
        (f'path = ["/opt/bin"]\n{KUBERNETES_SECTION}', "Pods take their programs from `image`"),
    ],
)
def test_invalid_backend_settings_are_rejected(tmp_path, config, expected_message):
    with pytest.raises(SettingsError, match=expected_message):
        open_backend(tmp_path, config)


async def test_initialization_is_shared_and_retried_only_after_failure():
    attempt_count = 0

    async def initialize():
        nonlocal attempt_count
        attempt_count += 1
        await asyncio.sleep(0.01)
        if attempt_count == 1:
            raise OSError
        return attempt_count

    once = AsyncOnce(initialize)
    with pytest.raises(OSError):
        await once.get()
    cancelled_caller = asyncio.create_task(once.get())
    await asyncio.sleep(0)
    cancelled_caller.cancel()

    assert await asyncio.gather(once.get(), once.get()) == [2, 2]
    assert await once.get() == 2

"""The contract of `SandboxBackend`: a test that uses a sandbox runs once for each name in `BACKEND_NAMES`.

To add a backend, define the fixture `NAME_backend` and list its name.
"""

import asyncio
import os

import pytest

from tests.sandbox.support import SandboxHarness, build_settings, create_bubblewrap_backend

# The first two are bubblewrap, with and without cgroups. `scripts/cluster run` sets the variable.
BACKEND_NAMES = ["cgroups", "watchdog", *(["kubernetes"] if os.environ.get("WORKSHED_CLUSTER") else [])]


def pytest_generate_tests(metafunc):
    if "sandbox_backend" in metafunc.fixturenames:
        excluded = {name for marker in metafunc.definition.iter_markers("exclude_backends") for name in marker.args}
        metafunc.parametrize("sandbox_backend", [name for name in BACKEND_NAMES if name not in excluded], indirect=True)


@pytest.fixture(scope="session")
def cgroups_backend():
    backend = create_bubblewrap_backend(use_cgroups=True)
    if not backend.cgroups:
        pytest.skip("this user cannot create cgroups")
    yield backend
    asyncio.run(backend.close())


@pytest.fixture(scope="session")
def watchdog_backend():
    backend = create_bubblewrap_backend(use_cgroups=False)
    yield backend
    asyncio.run(backend.close())


@pytest.fixture
async def kubernetes_backend(tmp_path):
    from tests.long.cluster.support import create_backend

    backend = create_backend(tmp_path, build_settings())
    yield backend
    await backend.close()


@pytest.fixture
def sandbox_backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


@pytest.fixture
async def start_sandbox(sandbox_backend, tmp_path):
    """A function that starts a sandbox. Its directories are below a private one, as they are in many homes."""
    tmp_path.chmod(0o700)
    harnesses = []

    async def start_sandbox(**spec_fields):
        harnesses.append(await SandboxHarness(sandbox_backend, tmp_path, **spec_fields).start())
        return harnesses[-1]

    yield start_sandbox
    for harness in harnesses:
        await harness.stop()
        harness.paths.remove_directories()


@pytest.fixture
async def sandbox(start_sandbox):
    return await start_sandbox()

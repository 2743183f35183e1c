"""Fixtures for tests that need the cluster of `scripts/cluster up`."""

import pytest

from tests.long.cluster.support import NODE, create_backend
from tests.sandbox.conftest import kubernetes_backend, sandbox, start_sandbox  # noqa: F401
from tests.support.forwarding import forward_port


@pytest.fixture(scope="session", autouse=True)
def cluster():
    if not NODE:
        pytest.skip("see scripts/cluster")


@pytest.fixture(scope="session")
def upstream(backend):
    with forward_port(NODE, backend.server_port) as port:
        yield f"http://{NODE}:{port}/v1"


@pytest.fixture
async def open_backend(tmp_path):
    backends = []

    def open_backend(**settings):
        backends.append(create_backend(tmp_path, **settings))
        return backends[-1]

    yield open_backend
    for backend in backends:
        await backend.close()


@pytest.fixture
def sandbox_backend(kubernetes_backend):  # noqa: F811
    return kubernetes_backend

import pytest

from tests.support.scripted_model import ScriptedBackend
from workshed.models import endpoint
from workshed.models.backend import Backend
from workshed.models.settings import ModelSettings


@pytest.fixture
def upstream():
    """A scripted backend for one test, whose pages the test may change."""
    with ScriptedBackend() as backend:
        yield backend


@pytest.fixture
async def open_backend(upstream, monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_BACKOFF_SECONDS", 0.001)
    backends = []

    def open_backend(url=None, key=None, **settings):
        backends.append(Backend(ModelSettings(**settings), url or upstream.url, key))
        return backends[-1]

    yield open_backend
    for backend in backends:
        await backend.close()

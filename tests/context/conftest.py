import pytest

from tests.context.support import SMALL_WINDOW
from tests.support.server import Server
from tests.support.strict import ResponseFactory


@pytest.fixture(scope="package")
def small_window_server(backend, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("small"), backend.url, SMALL_WINDOW)
    yield server
    server.stop()


@pytest.fixture
def create_in_small_window(small_window_server, model):
    return ResponseFactory(small_window_server, model)

import os
import signal

import hypothesis
import pytest

from tests.support.scripted_model import ScriptedBackend
from tests.support.server import Server
from tests.support.strict import ResponseFactory

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell starts background jobs with SIGINT ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def restore_umask():
    """Opening a data directory sets the process's umask."""
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture(scope="session")
def backend():
    with ScriptedBackend() as backend:
        yield backend


@pytest.fixture
def model(backend):
    return backend.create_script()


@pytest.fixture(scope="session")
def server(backend, tmp_path_factory):
    """One server with default settings, shared by all tests that neither stop nor configure it."""
    server = Server(tmp_path_factory.mktemp("server"), backend.url)
    yield server
    server.stop()


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def create_response(server, model):
    return ResponseFactory(server, model)


@pytest.fixture
def start_server(backend, tmp_path_factory):
    """Return a function that starts a separate server from the text of a config file."""
    servers = []

    def start(config="", upstream=backend.url, **options):
        servers.append(Server(tmp_path_factory.mktemp("server"), upstream, config, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()

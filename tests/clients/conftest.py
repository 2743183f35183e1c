"""Runs the real clients that `scripts/install-clients` installs. The tests are skipped without them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hosts import MockHost
from tests.support.server import KEY

SUITE_DIRECTORY = Path(__file__).parent
INSTALL_DIRECTORY = SUITE_DIRECTORY.parents[1] / ".cache" / "clients"
BIN_DIRECTORY = INSTALL_DIRECTORY / "node_modules" / ".bin"


class Clients:
    """Runs client programs in `directory`, with an environment that points them at `server`."""

    def __init__(self, server, directory, proxy_sink):
        self.server = server
        self.directory = directory
        proxy_url = f"http://127.0.0.1:{proxy_sink.server_port}"
        self.env = {
            "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
            "HOME": str(directory),
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_KEY": KEY,
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "DO_NOT_TRACK": "1",
            # A request to any other host goes to `proxy_sink`, which fails the test.
            "HTTP_PROXY": proxy_url,
            "HTTPS_PROXY": proxy_url,
            "NO_PROXY": "127.0.0.1",
            "NODE_USE_ENV_PROXY": "1",
        }

    def execute(self, *command, **env):
        options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 100}
        result = subprocess.run(command, cwd=self.directory, env=self.env | env, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def run(self, path, *arguments):
        """Run the program at `path`, relative to this suite, with the interpreter that its name implies."""
        if path.endswith(".mjs"):
            # Node resolves packages relative to the program's path.
            program = shutil.copy(SUITE_DIRECTORY / path, self.directory)
            return self.execute(BIN_DIRECTORY / "node", program, *arguments)
        python = INSTALL_DIRECTORY / "python/bin/python" if "agents" in path else sys.executable
        return self.execute(python, SUITE_DIRECTORY / path, *arguments)

    def run_scenario(self, program, name, model):
        return json.loads(self.run(f"programs/{program}", name, model.name))


@pytest.fixture
def proxy_sink():
    with MockHost() as proxy_sink:
        yield proxy_sink
    assert [request.path for request in proxy_sink.requests] == []


@pytest.fixture
def clients(request, tmp_path, proxy_sink):
    if not (INSTALL_DIRECTORY / "installed").exists():
        pytest.skip("run scripts/install-clients first")
    (tmp_path / "node_modules").symlink_to(INSTALL_DIRECTORY / "node_modules")
    return Clients(request.getfixturevalue("server"), tmp_path, proxy_sink)


@pytest.fixture
def mcp_server(clients, start_server):
    """An MCP server at http://shop.test/mcp. The clients are redirected to a server that can reach it."""
    from tests.tools.mcp_server import Shop

    with Shop("shop.test") as mcp_server:
        server = start_server(f'[egress.hosts]\n"shop.test" = "127.0.0.1:{mcp_server.server_port}"')
        clients.env["OPENAI_BASE_URL"] = f"{server.url}/v1"
        yield mcp_server

"""A shared server whose test host names are all pinned to mock hosts on loopback."""

from types import SimpleNamespace

import pytest

from tests.support.hosts import CertificateAuthority, MockHost, build_allowlist, build_egress_config
from tests.support.server import Server
from tests.support.strict import ResponseFactory, build_shell_tool, get_command_outputs, get_container_id


@pytest.fixture(scope="session")
def private_ca(tmp_path_factory):
    return CertificateAuthority(tmp_path_factory.mktemp("private_ca"))


@pytest.fixture(scope="session")
def mock_hosts(private_ca, tmp_path_factory):
    untrusted_ca = CertificateAuthority(tmp_path_factory.mktemp("untrusted_ca"))
    with (
        MockHost("api.test", "a.wild.test", authority=private_ca) as api,
        MockHost("other.test", authority=private_ca) as other,
        MockHost("tunnel.test", authority=private_ca) as tunnel,
        MockHost("forged.test", authority=untrusted_ca) as forged,
        MockHost("plain.test") as plain,
    ):
        yield SimpleNamespace(api=api, other=other, tunnel=tunnel, forged=forged, plain=plain)


@pytest.fixture
def hosts(mock_hosts):
    """The mock hosts, reset to one page each."""
    for host in vars(mock_hosts).values():
        host.requests.clear()
        host.pages = {"/": f"hello from {host.names[0]}\n".encode()}
    return mock_hosts


@pytest.fixture(scope="session")
def network_server(backend, private_ca, mock_hosts, tmp_path_factory):
    config = build_egress_config(
        private_ca, *vars(mock_hosts).values(), allowed_domains=["*.test"], tunnel_domains=["tunnel.test"]
    )
    server = Server(tmp_path_factory.mktemp("server"), backend.url, config)
    yield server
    server.stop()


class NetworkShell:
    """Runs shell commands through a response, in a container with a network policy."""

    def __init__(self, server, model):
        self.server = server
        self.create_response = ResponseFactory(server, model)

    def __call__(self, *commands, policy=None, file_ids=None, **request):
        policy = policy or build_allowlist("api.test", "plain.test", "tunnel.test")
        request.setdefault("tools", [build_shell_tool(network_policy=policy, file_ids=file_ids)])
        self.response = self.create_response.run_commands(*commands, **request)
        self.container_id = get_container_id(self.response)
        return get_command_outputs(self.response)

    def read_stdout(self, command, **options):
        [result] = self(command, **options)
        assert result.outcome.exit_code == 0, result
        return result.stdout

    def list_records(self, query="order=asc&limit=100"):
        return self.server.request("GET", f"/v1/containers/{self.container_id}/egress?{query}").json["data"]


@pytest.fixture
def sh(network_server, hosts, model):
    return NetworkShell(network_server, model)

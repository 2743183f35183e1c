"""Slow network tests: heavy clients, and servers with their own settings."""
# ruff: noqa: F811

import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.egress.conftest import NetworkShell, hosts, mock_hosts, network_server, private_ca, sh  # noqa: F401
from tests.egress.test_guest_programs import (
    GREETINGS,
    REQUESTS,
    UNSET_PROXY_VARIABLES,
    URLS,
    repeat_without_proxy_variables,
    require_program,
)
from tests.egress.test_secrets import POLICY, SECRET_VALUE, SEND_SECRET_COMMAND, list_key_headers
from tests.support.hosts import build_allowlist, build_egress_config
from tests.support.server import Server
from tests.support.strict import build_shell_tool


@pytest.mark.parametrize(
    ("library", "dependencies"),
    [
        ("requests", ["urllib3", "idna", "certifi", "charset_normalizer"]),
        ("httpx", ["httpcore", "h11", "idna", "certifi", "anyio"]),
    ],
)
def test_python_library_with_own_trust_store_uses_proxy(sh, tmp_path, library, dependencies):
    for name in (library, *dependencies):
        shutil.copytree(Path(pytest.importorskip(name).__file__).parent, tmp_path / "libraries" / name)
    archive = Path(shutil.make_archive(tmp_path / "libraries", "tar", tmp_path / "libraries"))
    upload = sh.server.client.files.create(file=archive, purpose="user_data")
    command = repeat_without_proxy_variables(f"python3 -c '{REQUESTS.replace('requests', library)}' {URLS}")
    assert sh.read_stdout(f"tar xf libraries.tar; {command}", file_ids=[upload.id]) == GREETINGS * 2


@require_program("npm")
def test_npm_installs_from_registry(sh, hosts):
    manifest = {"name": "greeting", "version": "1.0.0"}
    package = io.BytesIO()
    with tarfile.open(fileobj=package, mode="w:gz") as archive:
        for name, content in {"package.json": json.dumps(manifest), "index.js": "console.log('installed')"}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content.encode()))
    version = manifest | {"dist": {"tarball": "https://tunnel.test/greeting.tgz"}}
    package_metadata = {"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    hosts.api.pages["/greeting"] = json.dumps(package_metadata).encode()
    hosts.tunnel.pages["/greeting.tgz"] = package.getvalue()
    install_command = "npm install -s --no-audit --no-update-notifier --registry https://api.test greeting"
    assert sh.read_stdout(f"{install_command} && node node_modules/greeting") == "installed\n"


@pytest.fixture(scope="module")
def non_transparent_server(backend, private_ca, mock_hosts, tmp_path_factory):
    config = build_egress_config(private_ca, mock_hosts.api, mock_hosts.plain, transparent=False)
    server = Server(tmp_path_factory.mktemp("server"), backend.url, config)
    yield server
    server.stop()


@require_program("curl")
def test_proxy_variables_work_without_transparent_mode(non_transparent_server, hosts, model):
    command = "curl -sS https://api.test/ http://plain.test/"
    with_variables, without_variables = NetworkShell(non_transparent_server, model)(
        command, UNSET_PROXY_VARIABLES + command, policy=build_allowlist("api.test", "plain.test")
    )
    assert with_variables.stdout == "hello from api.test\nhello from plain.test\n"
    assert "Could not resolve" in without_variables.stderr


@require_program("curl")
def test_restart_keeps_placeholders_and_records_and_applies_narrower_allowlist(start_server, private_ca, hosts, model):
    sh = NetworkShell(start_server(build_egress_config(private_ca, hosts.api, hosts.other)), model)
    explicit_container = sh.server.client.containers.create(name="kept", network_policy=POLICY)
    command = f"{SEND_SECRET_COMMAND} https://api.test/; echo $TOKEN"
    tools = (
        build_shell_tool(explicit_container.id),
        build_shell_tool(network_policy=build_allowlist("api.test", TOKEN=("api.test", SECRET_VALUE))),
    )
    first_runs = [(tool, sh.read_stdout(command, tools=[tool]), sh.response.id) for tool in tools]
    sh.server.stop()
    narrower_config = '[egress]\nallowed_domains = ["api.test", "plain.test", "unused.test"]'
    sh.server.config.write_text(sh.server.config.read_text().replace("[egress]", narrower_config))
    sh.server.start()
    for tool, expected_stdout, response_id in first_runs:
        assert sh.read_stdout(command, tools=[tool], previous_response_id=response_id) == expected_stdout
        assert [record["number"] for record in sh.list_records()] == [1, 2]
    assert list_key_headers(hosts.api) == [SECRET_VALUE] * 4
    [blocked_result] = sh("curl -s https://other.test/", tools=[build_shell_tool(explicit_container.id)])
    assert (
        "other.test is not an allowed domain" in blocked_result.stderr
        and "only api.test, plain.test." in model.prompt_text
    )

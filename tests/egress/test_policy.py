"""Network policies end to end: validation, enforcement, and what is reported to the model and the client."""

import openai
import pytest
from openai.types import ContainerCreateResponse

from tests.egress.test_guest_programs import UNSET_PROXY_VARIABLES, require_program
from tests.support.hosts import build_allowlist
from tests.support.scripted_model import build_shell_reply
from tests.support.strict import build_shell_tool, get_command_outputs, validate_type

pytestmark = require_program("curl")
BLOCKED_MESSAGE = "[Blocked by the network policy: other.test is not an allowed domain.]\n"


@pytest.mark.parametrize("setup", [{}, {"network_policy": {"type": "disabled"}}])
def test_no_allowlist_means_no_network(sh, hosts, model, setup):
    direct = f"curl -sS http://127.0.0.1:{hosts.plain.server_port}/"
    results = sh("curl -sS http://plain.test/", direct, "env | grep -i proxy", tools=[build_shell_tool(**setup)])
    assert [result.outcome.exit_code for result in results] == [6, 7, 1]
    assert not hosts.plain.requests
    assert "No network access." in model.prompt_text


def test_container_cannot_bypass_proxy(sh, hosts):
    direct, local = sh(
        f"curl -sS http://127.0.0.1:{hosts.plain.server_port}/",
        "python3 -m http.server 8080 &>/dev/null & curl -sI --retry 9 --retry-connrefused localhost:8080; kill $!",
    )
    assert direct.outcome.exit_code == 7 and not hosts.plain.requests
    assert "200 OK" in local.stdout


def test_blocked_request_is_reported_in_command_stderr(sh, hosts, model):
    command = "curl -s https://other.test/"
    results = sh(command, "curl -s https://api.test/", UNSET_PROXY_VARIABLES + command, "curl -s http://other.test/")
    assert [result.stderr for result in results] == [BLOCKED_MESSAGE, "", BLOCKED_MESSAGE, BLOCKED_MESSAGE]
    assert results[3].stdout == "Blocked: other.test is not an allowed domain.\n"
    assert BLOCKED_MESSAGE.strip() in model.tool_results[0] and not hosts.other.requests
    blocked_records = [(record["host"], record["method"]) for record in sh.list_records() if record["refused"]]
    assert blocked_records == [("other.test", "CONNECT"), ("other.test", "DNS"), ("other.test", "GET")]


def test_blocked_request_is_reported_in_stream(sh, model):
    model.queue_replies(build_shell_reply("curl -s https://other.test/"), "Done.")
    events = sh.create_response.stream_events(tools=[build_shell_tool(network_policy=build_allowlist("api.test"))])
    [done] = [event for event in events if event["type"] == "response.shell_call_output_content.done"]
    assert done["output"][0]["stderr"] == BLOCKED_MESSAGE


def test_blocked_redirect_is_distinguished_from_host_403(sh, hosts):
    hosts.api.pages["/moved"] = lambda request: request.reply(status=302, location="https://other.test/")
    hosts.api.pages["/private"] = lambda request: request.reply(b"no", 403)
    moved, private = sh("curl -sL https://api.test/moved", "curl -s https://api.test/private")
    assert (moved.stderr, private.stdout, private.stderr) == (BLOCKED_MESSAGE, "no", "")


def test_wildcard_matches_only_subdomains(sh):
    subdomain, apex = sh(
        UNSET_PROXY_VARIABLES + "curl -s https://A.wild.test./",
        "curl -s https://wild.test/",
        policy=build_allowlist("*.Wild.test"),
    )
    assert subdomain.stdout == "hello from api.test\n" and "wild.test is not an allowed" in apex.stderr


@pytest.mark.parametrize("command_prefix", ["", UNSET_PROXY_VARIABLES])
def test_domain_fronting_is_blocked(sh, hosts, command_prefix):
    results = sh(
        f"{command_prefix}curl -s https://api.test/ -H 'Host: other.test'",
        f"{command_prefix}curl -s https://unlisted.test/ --connect-to ::api.test:",
        f"{command_prefix}curl -s https://unlisted.test/ --connect-to ::tunnel.test:",
        f"{command_prefix}curl -s http://plain.test/ --request-target http://plain.test/ -H 'Host: other.test'",
        policy=build_allowlist("api.test", "other.test", "tunnel.test", "plain.test"),
    )
    assert all("Blocked by the network policy" in result.stderr for result in results)
    assert not any(host.requests for host in vars(hosts).values())


def test_ports_other_than_80_and_443_are_blocked(sh, hosts):
    [result] = sh(f"curl -s https://api.test:{hosts.api.server_port}/")
    assert "is not on port 80 or 443" in result.stderr and not hosts.api.requests


def test_host_with_untrusted_certificate_gets_no_request(sh, hosts):
    [result] = sh("curl -sk https://forged.test/", policy=build_allowlist("forged.test"))
    assert "forged.test: its certificate is not trusted" in result.stdout and not result.stderr
    assert not hosts.forged.requests


@pytest.mark.parametrize(
    ("policy", "param", "expected_message"),
    [
        (build_allowlist("api.test", "example.org"), "allowed_domains[1]", "'example.org' is outside"),
        (build_allowlist("*"), "allowed_domains[0]", "'*' is outside"),
        (build_allowlist("https://api.test"), "allowed_domains[0]", "without scheme"),
        (
            build_allowlist("api.test", KEY=("other.test", "dummy")),
            "domain_secrets[0].domain",
            "not in allowed_domains",
        ),
        (build_allowlist("*.wild.test", KEY=("*.wild.test", "dummy")), "domain_secrets[0].domain", "one host"),
        (build_allowlist("tunnel.test", KEY=("tunnel.test", "dummy")), "domain_secrets[0].domain", "unread"),
        (build_allowlist("api.test", KEY=("api.test", "dummy\n")), "domain_secrets[0].value", "line break"),
        (build_allowlist("api.test", KEY=("api.test", "")), "domain_secrets[0].value", "fit in a header"),
        (build_allowlist("api.test", KEY=("api.test", "1234")), "domain_secrets[0].value", "needs 16 characters"),
        (build_allowlist("api.test", https_proxy=("api.test", "dummy")), "domain_secrets[0].name", "needs for itself"),
        (build_allowlist("api.test", **{"dummy-1": ("api.test", "KEY")}), "domain_secrets[0].name", "such as API_KEY"),
    ],
)
def test_invalid_policy_error_names_parameter(sh, model, policy, param, expected_message):
    with pytest.raises(openai.BadRequestError) as raised:
        sh.create_response(tools=[build_shell_tool(network_policy=policy)])
    assert raised.value.param == f"tools[0].environment.network_policy.{param}"
    assert expected_message in raised.value.body["message"] and "dummy" not in raised.value.message
    assert not model.requests


def test_reused_container_has_policy_of_current_request(sh, model):
    command = "curl -s https://api.test/; cat kept; grep -ls '^sleep' /proc/*/cmdline | wc -l"
    sh("echo kept > kept; sleep 600 &", policy=build_allowlist("api.test"))
    first_container_id = sh.container_id

    def run_follow_up(**setup):
        return sh.read_stdout(command, tools=[build_shell_tool(**setup)], previous_response_id=sh.response.id)

    assert run_follow_up(network_policy=build_allowlist("API.test")) == "hello from api.test\nkept\n1\n"
    assert run_follow_up() == "kept\n0\n"
    assert run_follow_up(network_policy=build_allowlist("api.test")) == "hello from api.test\nkept\n0\n"
    assert sh.container_id == first_container_id
    network_lines = [line for line in model.prompt_text.splitlines() if "etwork access" in line]
    assert network_lines == ["Network access: only api.test.", "No network access.", "Network access: only api.test."]


def test_fork_has_policy_of_its_own_request(sh):
    sh("true", policy=build_allowlist("api.test"))
    root_response_id, original_container_id = sh.response.id, sh.container_id
    sh("true", policy=build_allowlist("api.test"), previous_response_id=root_response_id)
    command = "curl -s https://api.test/; curl -s https://other.test/; true"
    assert (
        sh.read_stdout(command, policy=build_allowlist("other.test"), previous_response_id=root_response_id)
        == "hello from other.test\n"
    )
    assert sh.container_id != original_container_id
    assert sh.read_stdout(command, tools=[build_shell_tool(original_container_id)]) == "hello from api.test\n"


def test_explicit_container_returns_domains_without_secrets(sh):
    policy = build_allowlist("api.test", KEY=("api.test", "dummy-value"))
    created_container = validate_type(
        ContainerCreateResponse, sh.server.client.containers.create(name="net", network_policy=policy)
    )
    for container in (created_container, sh.server.client.containers.retrieve(created_container.id)):
        assert container.to_dict()["network_policy"] == build_allowlist("api.test")
    response = sh.create_response.run_commands(
        "curl -s https://api.test/", tools=[build_shell_tool(created_container.id)]
    )
    assert get_command_outputs(response)[0].stdout.startswith("hello")


def test_server_fetches_file_url_for_container_without_network(sh, hosts):
    hosts.api.pages["/notes.txt"] = b"linked\n"
    message = {"role": "user", "content": [{"type": "input_file", "file_url": "https://api.test/notes.txt"}]}
    assert sh.read_stdout("cat notes.txt", tools=[build_shell_tool()], input=[message]) == "linked\n"


def test_egress_records_are_stored_and_scoped_to_project(sh):
    sh("""curl -s -d 12345 -H "Key: $KEY" 'https://api.test/?signature=1'; curl -s https://tunnel.test/""",
       policy=build_allowlist("api.test", "tunnel.test", KEY=("api.test", "dummy-value")))  # fmt: skip
    request, tunnel = sh.list_records()
    assert request | {"id": "", "created_at": 0} == {
        "object": "container.egress",
        "id": "",
        "number": 1,
        "created_at": 0,
        "host": "api.test",
        "method": "POST",
        "path": "/",
        "status": 200,
        "request_bytes": 5,
        "response_bytes": 20,
        "secrets": ["KEY"],
        "refused": False,
        "error": None,
    }
    assert (tunnel["host"], tunnel["method"]) == ("tunnel.test", "TLS") and tunnel["response_bytes"] > 20
    path = f"/v1/containers/{sh.container_id}/egress"
    assert sh.server.request("GET", path, key=sh.server.create_key("other-project")).status == 404
    sh.server.client.containers.delete(sh.container_id)
    assert sh.server.request("GET", path).status == 404

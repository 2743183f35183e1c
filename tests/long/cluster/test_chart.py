"""`helm install`, and then the product through its API."""

import base64
import json
import subprocess
from contextlib import ExitStack

import openai
import pytest
import yaml

from tests.long.cluster.chart import CHART, Release, create_volume
from tests.long.cluster.support import NODE, run_kubectl
from tests.support.forwarding import forward_port
from tests.support.hosts import CertificateAuthority, MockHost, build_allowlist
from tests.support.scripted_model import build_call_reply, build_shell_reply
from tests.support.server import wait_until
from tests.support.strict import build_shell_tool, get_citations, get_command_outputs, get_container_id
from tests.test_main_job import SALES_CSV, SUM_COMMAND
from workshed.settings import load_settings
from workshed.skills.pack import pack_directory

pytestmark = pytest.mark.timeout(600)

SECRET = "the-real-secret-value"


@pytest.fixture(scope="module")
def release(upstream, tmp_path_factory):
    private_ca = CertificateAuthority(tmp_path_factory.mktemp("company"))
    with ExitStack() as stack:
        api = stack.enter_context(MockHost("api.test", authority=private_ca))
        port = stack.enter_context(forward_port(NODE, api.server_port))
        values = {
            "upstream": upstream,
            "files": {"ca.pem": private_ca.pem_path.read_text()},
            "config": {"egress": {"ca_file": "ca.pem", "hosts": {"api.test": f"{NODE}:{port}"}}},
            **create_volume("single", tmp_path_factory.mktemp("volume")),
        }
        release = stack.enter_context(Release("single", values))
        release.api = api
        yield release


@pytest.fixture
def create_response(release, model):
    return lambda **request: release.client.responses.create(model=model.name, input="Go.", **request)


def test_spreadsheet_example_runs_in_a_pod(release, model, create_response):
    files = release.client.containers.files
    upload = release.client.files.create(file=("sales.csv", SALES_CSV), purpose="user_data")
    model.queue_replies(build_shell_reply(SUM_COMMAND), "See [the totals](sandbox:/mnt/data/totals.csv).")

    response = create_response(tools=[build_shell_tool(file_ids=[upload.id])])

    [citation] = get_citations(response)
    assert (
        files.content.retrieve(citation.file_id, container_id=citation.container_id).read().endswith(b"12\nsouth,5\n")
    )
    assert "region,revenue\nnorth,10" in model.prompt_text
    assert "pandas" in model.requests[0]["tools"][0]["function"]["description"]
    assert release.find_pod(citation.container_id)

    # Continuing the same response twice makes a branch, with the files of that response.
    model.queue_replies(build_shell_reply("rm totals.csv"), "Done.", build_shell_reply("echo *"), "Done.")
    create_response(tools=[build_shell_tool()], previous_response_id=response.id)
    fork = create_response(tools=[build_shell_tool()], previous_response_id=response.id)
    assert get_container_id(fork) != citation.container_id
    assert get_command_outputs(fork)[0].stdout == "sales.csv totals.csv\n"


def test_secret_is_injected_outside_the_pod_and_other_hosts_are_blocked(release, model, create_response):
    release.api.pages = {"/": b"hello\n", "/large": b"x" * 20_000_000}
    fetch_command = 'curl -fsS -H "Authorization: Bearer $TOKEN" https://api.test/'
    concurrent_command = "seq 40 | xargs -P 20 -I @ curl -fsS https://api.test/ | wc -l"
    commands = (
        fetch_command,
        f"{fetch_command} --noproxy '*'",
        f"{fetch_command}large | wc -c",
        concurrent_command,
        "curl -fsS https://other.test/",
        "env",
    )
    model.queue_replies(build_shell_reply(*commands), "Done.")

    response = create_response(
        tools=[build_shell_tool(network_policy=build_allowlist("api.test", TOKEN=("api.test", SECRET)))]
    )

    proxied, direct, large, concurrent, blocked, environment = get_command_outputs(response)
    assert [result.stdout for result in (proxied, direct, large, concurrent)] == [
        *["hello\n"] * 2,
        "20000000\n",
        "40\n",
    ]
    assert [request.headers["authorization"] for request in release.api.requests[:2]] == [f"Bearer {SECRET}"] * 2
    assert blocked.outcome.exit_code != 0 and "other.test" in model.tool_results[-1]
    pod = wait_until(lambda: release.find_pod(get_container_id(response)))
    assert "TOKEN=" in environment.stdout and SECRET not in environment.stdout + json.dumps(pod)
    egress_records = release.client.get(f"/containers/{get_container_id(response)}/egress?limit=100", cast_to=object)[
        "data"
    ]
    assert {record["host"] for record in egress_records} == {"api.test", "other.test"}


def test_pod_deleted_between_steps_loses_no_file(release, model, create_response):
    container_id = release.client.containers.create(name="lasting").id

    def delete_pod(_request):
        pod = wait_until(lambda: release.find_pod(container_id))
        run_kubectl("delete", "pod", "-n", release.sandbox_namespace, pod["metadata"]["name"], "--grace-period=1")
        return build_shell_reply("cat a/b ~/c /tmp/d; whoami")

    model.queue_replies(build_shell_reply("mkdir a; echo 1 > a/b; echo 2 > ~/c; echo 3 > /tmp/d"), delete_pod, "Done.")
    assert get_command_outputs(create_response(tools=[build_shell_tool(container_id)]))[1].stdout == "1\n2\n3\nuser\n"


def test_skills_and_code_interpreter_work(model, create_response, tmp_path):
    (tmp_path / "SKILL.md").write_text("---\nname: greet\ndescription: Greets.\n---\nSay hello.\n")
    source = {
        "type": "base64",
        "media_type": "application/zip",
        "data": base64.b64encode(pack_directory(tmp_path)).decode(),
    }
    skill = {"type": "inline", "name": "greet", "description": "Greets.", "source": source}
    model.queue_replies(
        build_shell_reply("tail -1 /opt/workshed/skills/*/SKILL.md", "touch /opt/workshed/skills/*/SKILL.md"), "Done."
    )
    read, written = get_command_outputs(create_response(tools=[build_shell_tool(skills=[skill])]))
    assert read.stdout == "Say hello.\n" and "Read-only" in written.stderr

    model.queue_replies(
        build_call_reply("python", code="x = 41"),
        build_call_reply("python", code="open('x', 'w').write('.') + x"),
        "Done.",
    )
    create_response(tools=[{"type": "code_interpreter", "container": {"type": "auto"}}])
    assert "42" in model.tool_results[-1]


def test_doctor_checks_a_pod(release):
    doctor = "workshed", "doctor", "--config", "/etc/workshed/workshed.toml"
    report = run_kubectl("exec", "-n", release.name, f"deploy/{release.name}", "--", *doctor)
    assert "A sandbox runs commands" in report and "FAILED" not in report


def test_server_role_covers_only_pods_in_their_namespace(release):
    def list_permissions(*arguments):
        account = f"system:serviceaccount:{release.name}:{release.name}"
        return run_kubectl("auth", "can-i", "--list", "--as", account, *arguments)

    assert [
        line.split()[0] for line in list_permissions("-n", release.sandbox_namespace).splitlines() if "delete" in line
    ] == ["pods"]
    assert "pods" not in list_permissions("-n", release.name)


def test_pods_without_firewall_are_restricted_but_fail_the_isolation_check(upstream, model, tmp_path_factory):
    values = {
        "upstream": upstream,
        "sandboxes": {"warmPods": 0},
        **create_volume("open", tmp_path_factory.mktemp("open")),
    }
    with Release("open", values) as release:
        assert "enforce=restricted" in run_kubectl("get", "namespace", release.sandbox_namespace, "--show-labels")
        with pytest.raises(openai.InternalServerError, match="network is not isolated"):
            release.client.responses.create(model=model.name, input="Go.", tools=[build_shell_tool()])
        assert "network is not isolated" in release.read_log()


def test_numbers_in_values_keep_their_types(tmp_path):
    config = {
        "containers": {"delete_after_seconds": 2_592_000},
        "shell": {"yield_seconds": 1.5},
        "kubernetes": {"tolerations": [{"tolerationSeconds": 30}], "image_pull_secrets": ["1.0"]},
    }
    values = json.dumps({"image": "image", "secret": "secret", "config": config})
    command = ["helm", "template", CHART, "--values", "-", "--show-only", "templates/config.yaml"]
    rendered = yaml.safe_load(subprocess.check_output(command, input=values, text=True))
    (tmp_path / "workshed.toml").write_text(rendered["data"]["workshed.toml"])
    settings = load_settings(tmp_path / "workshed.toml")
    assert (settings.containers.delete_after_seconds, settings.shell.yield_seconds) == (2_592_000, 1.5)
    assert json.dumps(settings.kubernetes.tolerations) == '[{"tolerationSeconds": 30}]'
    assert settings.kubernetes.image_pull_secrets == ["1.0"]

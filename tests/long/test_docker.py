"""The image and the compose file, in a real Docker: `scripts/cluster docker`, then `scripts/cluster run`."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import openai
import pytest

from tests.support.forwarding import forward_port
from tests.support.scripted_model import build_shell_reply
from tests.support.strict import build_shell_tool, get_citations, get_command_outputs, get_container_id
from tests.test_main_job import SALES_CSV, SUM_COMMAND

pytestmark = pytest.mark.skipif(not os.environ.get("WORKSHED_IMAGE"), reason="see scripts/cluster")

ROOT = Path(__file__).parents[2]
COMPOSE = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]


def run_docker(*arguments):
    return subprocess.run(["docker", *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def run_compose(backend):
    bridge = json.loads(run_docker("network", "inspect", "bridge").stdout)[0]["IPAM"]["Config"][0]
    gateway = bridge.get("Gateway") or bridge["Subnet"].replace(".0/16", ".1")
    with forward_port(gateway, backend.server_port) as port:
        env = os.environ | {"WORKSHED_UPSTREAM": f"http://host.docker.internal:{port}/v1"}

        def run_compose(*arguments):
            command = [*COMPOSE, "--project-name", "workshed-test", *arguments]
            return subprocess.check_output(command, cwd=ROOT, env=env, text=True).strip()

        try:
            run_compose("up", "--no-build", "--wait")
            yield run_compose
            assert "Traceback" not in run_compose("logs")
        finally:
            print(run_compose("logs"))
            run_compose("down", "--volumes")


@pytest.fixture
def client(run_compose):
    key = run_compose("exec", "-T", "workshed", "cat", "/data/api-key")
    return openai.OpenAI(base_url="http://127.0.0.1:8700/v1", api_key=key, max_retries=0)


def test_workspace_survives_recreating_the_docker_container(run_compose, client, model):
    upload = client.files.create(file=("sales.csv", SALES_CSV), purpose="user_data")
    model.queue_replies(build_shell_reply(SUM_COMMAND), "See [the totals](sandbox:/mnt/data/totals.csv).")
    response = client.responses.create(model=model.name, input="Go.", tools=[build_shell_tool(file_ids=[upload.id])])
    [citation] = get_citations(response)
    content = client.containers.files.content.retrieve(citation.file_id, container_id=citation.container_id)
    assert content.read() == b"region,revenue\nnorth,12\nsouth,5\n"

    run_compose("up", "--no-build", "--wait", "--force-recreate")

    model.queue_replies(build_shell_reply("tail -1 totals.csv"), "Done.")
    second_response = client.responses.create(
        model=model.name, input="Again.", tools=[build_shell_tool(get_container_id(response))]
    )
    assert get_command_outputs(second_response)[0].stdout == "south,5\n"


def test_server_is_unprivileged_and_commands_cannot_see_its_data(run_compose, client, model):
    status = run_compose("exec", "-T", "workshed", "grep", "-E", "^(Uid|CapBnd)", "/proc/self/status").split()
    assert status[1] == "10001" and int(status[-1], 16) == 0
    assert run_docker("inspect", "--format", "{{.HostConfig.Privileged}}", run_compose("ps", "-q")).stdout == "false\n"

    model.queue_replies(build_shell_reply("ls /data", "tail -n +2 /proc/net/route"), "Done.")
    data, routes = get_command_outputs(
        client.responses.create(model=model.name, input="Go.", tools=[build_shell_tool()])
    )
    assert "No such file" in data.stderr
    assert (routes.stdout, routes.outcome.exit_code) == ("", 0)


def test_doctor_names_the_missing_security_options():
    process = run_docker("run", "--rm", "--network", "none", os.environ["WORKSHED_IMAGE"], "doctor")
    assert process.returncode != 0
    assert "seccomp=unconfined" in process.stdout + process.stderr

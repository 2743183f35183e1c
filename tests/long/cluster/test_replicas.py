"""The chart with two replicas, on PostgreSQL and S3."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from tests.long.cluster.chart import Release, create_client
from tests.long.cluster.support import NODE, kill_container, list_pods, run_kubectl
from tests.support.forwarding import forward_port
from tests.support.scripted_model import build_shell_reply, build_text_reply
from tests.support.server import wait_until
from tests.support.services import get_postgres, get_s3
from tests.support.strict import build_shell_tool, get_command_outputs, get_container_id

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def release(upstream):
    with ExitStack() as stack:

        def forward_to_pods(url):
            port = urlsplit(url).port
            return url.replace(f"127.0.0.1:{port}", f"{NODE}:{stack.enter_context(forward_port(NODE, port))}")

        values = {
            "database": forward_to_pods(get_postgres().create_database()),
            "blobs": get_s3().create_prefix(),
            "replicas": 2,
        }
        secrets = get_s3().env | {"AWS_ENDPOINT_URL": forward_to_pods(get_s3().env["AWS_ENDPOINT_URL"])}
        yield stack.enter_context(Release("shared", values | {"upstream": upstream}, **secrets))


def wait_for_response(client, response_id):
    def get_final_response():
        time.sleep(0.5)
        return (response := client.responses.retrieve(response_id)).status not in ("queued", "in_progress") and response

    return wait_until(get_final_response, 200)


def test_both_replicas_use_the_containers_one_pod(release, model):
    first_client, second_client = map(create_client, release.get_replica_addresses().values())
    model.queue_replies(build_shell_reply("sleep 600 &"), "Done.", build_shell_reply("pgrep -c sleep"), "Done.")
    first = first_client.responses.create(model=model.name, input="Go.", tools=[build_shell_tool()])
    second = second_client.responses.create(
        model=model.name, input="Go.", tools=[build_shell_tool()], previous_response_id=first.id
    )
    assert get_command_outputs(second)[0].stdout == "1\n"


def test_rolling_upgrade_loses_no_run_and_no_request(release, backend):
    old_replicas, upgraded = set(release.get_replica_addresses()), threading.Event()
    counting_model, slow_model, quick_model = backend.create_script(), backend.create_script(), backend.create_script()
    quick_model.default_reply = build_text_reply("Hello.")

    def build_counting_reply(_request):
        if upgraded.is_set():
            counting_model.queue_replies("Done.")
            return build_shell_reply("cat log")
        return build_shell_reply(f"echo {len(counting_model.requests)} >> log; sleep 2")

    def reply_after_sigterm(_request):
        wait_until(lambda: time.sleep(1) or not old_replicas & set(release.get_replica_addresses()), 300)
        time.sleep(8)
        return build_shell_reply("cat early")

    def send_requests():
        while not upgraded.wait(0.3):
            assert release.client.responses.create(model=quick_model.name, input="Hi.").output_text == "Hello."

    counting_model.default_reply = build_counting_reply
    slow_model.queue_replies(build_shell_reply("echo kept > early"), reply_after_sigterm, "Done.")
    request = {"input": "Go.", "tools": [build_shell_tool()]}
    background = release.client.responses.create(model=counting_model.name, background=True, **request)
    with ThreadPoolExecutor() as executor:
        foreground = executor.submit(release.client.responses.create, model=slow_model.name, **request)
        requests_future = executor.submit(send_requests)
        try:
            wait_until(lambda: len(slow_model.requests) == 2 and len(counting_model.requests) > 1, 100)
            release.install(env={"UPGRADED": "1"})
            assert get_command_outputs(foreground.result())[-1].stdout == "kept\n"
            wait_until(
                lambda: time.sleep(1) or not old_replicas & set(run_kubectl("get", "pods", "-n", release.name).split()),
                100,
            )
        finally:
            upgraded.set()
        requests_future.result()

    *steps, log = get_command_outputs(wait_for_response(release.client, background.id))
    assert {step.outcome.exit_code for step in steps} == {0}
    assert len(log.stdout.split()) == len(set(log.stdout.split())) == len(steps)


def test_run_of_killed_replica_resumes_and_its_pods_are_reaped(release, model):
    (killed_replica, address), (_, surviving_address) = release.get_replica_addresses().items()
    pod_names = []

    def kill_replica(_request):
        pod_names.append(wait_until(lambda: release.find_pod(get_container_id(started)))["metadata"]["name"])
        kill_container(release.name, killed_replica, "server")
        return build_text_reply("Never received.")

    model.queue_replies(
        build_shell_reply("echo one >> log"), kill_replica, build_shell_reply("echo two >> log; cat log"), "Done."
    )
    started = create_client(address).responses.create(
        model=model.name, input="Go.", tools=[build_shell_tool()], background=True
    )

    assert (
        get_command_outputs(wait_for_response(create_client(surviving_address), started.id))[-1].stdout == "one\ntwo\n"
    )
    wait_until(lambda: time.sleep(1) or pod_names[0] not in list_pods(release.sandbox_namespace), 90)

"""The limits on a project's runs, and requests that they refuse."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.context.support import SMALL_WINDOW, build_chat_history, generate_text
from tests.runs.support import wait_for_response
from tests.support.scripted_model import Reply, build_shell_reply, build_text_reply
from tests.support.server import Server, wait_until
from tests.support.strict import ResponseFactory, build_shell_tool

CONFIG = f"""{SMALL_WINDOW}
[agent]
max_queued = 20
[projects.limited]
requests_per_minute = 60
[projects.serial]
concurrent_runs = 1
"""


@pytest.fixture(scope="module")
def server(backend, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("limits"), backend.url, CONFIG)
    yield server
    server.stop()


def exhaust_rate(server, key):
    """Empty the bucket, and then take the next token as it arrives, so that a whole interval passes without one."""
    wait_until(lambda: server.request("GET", "/v1/files", key=key).status == 429)
    wait_until(lambda: server.request("GET", "/v1/files", key=key).status == 200)


def test_project_that_fills_slots_and_queue_does_not_block_another(server, backend):
    gate, busy_model, other_model = (
        threading.Event(),
        backend.create_script(),
        backend.create_script().queue_replies("Served."),
    )
    other_client = server.create_client(server.create_key("other"))
    busy_model.default_reply = Reply([gate, *build_text_reply("Done.").steps])
    accepted_ids = []
    with pytest.raises(openai.RateLimitError, match=r"'default' has 76 .* agent.max_queued \(20\)"):
        while len(accepted_ids) < 100:
            accepted_ids.append(server.client.responses.create(model=busy_model.name, input="Go.", background=True).id)
    wait_until(lambda: len(busy_model.requests) == 58)

    other_id = other_client.responses.create(model=other_model.name, input="Go.", background=True).id
    assert wait_for_response(other_client, other_id).output_text == "Served."
    assert len(busy_model.requests) == 58
    gate.set()
    assert {wait_for_response(server.client, id).status for id in accepted_ids} == {"completed"}


def test_retry_of_a_rate_limited_request_runs_although_the_body_ran_before(server, model):
    key = server.create_key("limited")
    client = server.create_client(key, max_retries=3)
    request = {"model": model.name, "input": "Go.", "tools": [build_shell_tool()]}
    model.queue_replies(build_shell_reply("true"), "First.", build_shell_reply("true"), "Second.")
    client.responses.create(**request)
    exhaust_rate(server, key)
    assert client.responses.create(**request).output_text == "Second."


def test_compaction_request_counts_as_a_run(server, model):
    client, gate = server.create_client(server.create_key("serial")), threading.Event()
    model.default_reply = Reply([gate, *build_text_reply("SUMMARY").steps])
    with ThreadPoolExecutor() as pool:
        compaction = pool.submit(client.responses.compact, model=model.name, input=build_chat_history(10))
        wait_until(lambda: model.requests)
        for create in (client.responses.create, client.responses.compact):
            with pytest.raises(openai.RateLimitError, match=r"'serial' has reached limits.concurrent_runs \(1\)"):
                create(model=model.name, input="Go.", timeout=10)
        gate.set()
    compaction.result()
    assert client.responses.create(model=model.name, input="Go.").status == "completed"


@pytest.mark.parametrize(
    "options", [{}, {"tools": [build_shell_tool()]}, {"extra_headers": {"Idempotency-Key": "too long"}}]
)
def test_request_that_is_too_long_leaves_nothing(server, model, options):
    def list_resources():
        return [server.request("GET", f"/v1/{kind}?limit=1").json for kind in ("responses", "containers")]

    previous_resources = list_resources()
    for _ in range(2):
        with pytest.raises(openai.BadRequestError) as refusal:
            ResponseFactory(server, model)(generate_text(20_000), **options)
        assert refusal.value.code == "context_length_exceeded"
    assert list_resources() == previous_resources

"""Repeated requests, recognised by their `Idempotency-Key` or by their body."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.runs.support import stream_twice, wait_for_response
from tests.support.scripted_model import (
    DONE,
    Reply,
    build_calls_reply,
    build_chunk,
    build_error_reply,
    build_shell_reply,
    build_text_reply,
)
from tests.support.server import KEY, requires_sqlite, wait_until
from tests.support.strict import build_shell_tool

RETRY_HEADERS = {"x-stainless-retry-count": "1"}


@pytest.mark.parametrize("background", [True, False])
def test_idempotency_key_returns_first_result(client, model, create_response, background):
    key_header = {"Idempotency-Key": f"once-{model.name}"}
    request_options = {"tools": [build_shell_tool()], "background": background, "extra_headers": key_header}
    model.queue_replies(build_shell_reply("echo hi"), "Done.")
    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(lambda _: create_response(**request_options), range(4)))
    assert len({response.id for response in responses}) == 1
    assert wait_for_response(client, responses[0].id).output_text == "Done."
    assert len(model.requests) == 2
    with pytest.raises(openai.ConflictError, match="different request"):
        create_response("Other words.", extra_headers=key_header)


def test_repeated_stream_is_replayed_and_failure_without_calls_is_retried(client, model):
    def stream_response():
        key_header = {"Idempotency-Key": f"stream-{model.name}"}
        with client.responses.stream(
            model=model.name, input="Go.", tools=[build_shell_tool()], extra_headers=key_header
        ) as events:
            return events.get_final_response()

    model.queue_replies(build_error_reply(400, {}), build_shell_reply("echo hi > a.txt"), build_text_reply("Do", "ne."))
    with pytest.raises(openai.APIError):
        stream_response()
    assert stream_response() == stream_response()
    assert len(model.requests) == 3


def test_unstored_failure_without_calls_frees_idempotency_key(model, create_response):
    request_options = {"store": False, "extra_headers": {"Idempotency-Key": f"unstored-{model.name}"}}
    model.queue_replies(build_error_reply(400, {}), "Done.")
    with pytest.raises(openai.BadRequestError):
        create_response(**request_options)
    assert create_response(**request_options).output_text == "Done."


def test_disconnected_client_gets_result_by_idempotency_key(server, client, model):
    gate, key_header = threading.Event(), {"Idempotency-Key": f"timeout-{model.name}"}
    model.queue_replies(build_shell_reply("echo hi"), Reply([gate, *build_text_reply("Done.").steps]))
    body = json.dumps({"model": model.name, "input": "Go.", "tools": [build_shell_tool()]}).encode()
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/responses", body, {"authorization": f"Bearer {KEY}"} | key_header)
    wait_until(lambda: len(model.requests) == 2)
    connection.close()
    client.models.list()
    gate.set()
    assert server.request("POST", "/v1/responses", body, key_header).json["status"] == "completed"
    assert len(model.requests) == 2


def test_repeated_stream_has_tool_events(server, model):
    container_id = server.client.containers.create(name="repeat").id
    model.queue_replies(
        build_calls_reply(("python", {"code": "1 / 0"}), leading_steps=[build_chunk(reasoning_content="A plan.")]),
        build_shell_reply("echo hello", "true"),
        Reply([build_chunk(content="Done."), build_chunk("stop"), DONE]),
    )
    tools = [build_shell_tool(container_id), {"type": "code_interpreter", "container": container_id}]
    original, repeated = stream_twice(server, model, tools)
    assert repeated == original


@pytest.mark.parametrize("header", ["Idempotency-Key", "x-stainless-retry-count"])
def test_repeat_is_refused_after_container_and_response_are_deleted(server, client, model, create_response, header):
    model.queue_replies(build_shell_reply("true"), build_error_reply(400, {}))
    has_key = header == "Idempotency-Key"
    with pytest.raises(openai.BadRequestError):
        create_response(tools=[build_shell_tool()], extra_headers={header: model.name if has_key else "0"})
    response = server.request("GET", "/v1/responses?limit=1").json["data"][0]
    client.containers.delete(response["tools"][0]["environment"]["container_id"])
    for _ in range(2):
        with pytest.raises(openai.ConflictError, match=response["id"]):
            create_response(tools=[build_shell_tool()], extra_headers={header: model.name if has_key else "1"})
        server.request("DELETE", f"/v1/responses/{response['id']}")
    assert len(model.requests) == 2


@requires_sqlite
def test_retry_finds_attempt_that_is_not_stored_yet(server, client, model, create_response):
    gate, tools = threading.Event(), [build_shell_tool(client.containers.create(name="deferred").id)]
    model.queue_replies(build_shell_reply("true"), "Old.", Reply([gate, *build_shell_reply("true").steps]), "New.")
    old_response = create_response(tools=tools)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(create_response, tools=tools)
        wait_until(lambda: len(model.requests) == 3)
        retry = pool.submit(create_response, tools=tools, extra_headers=RETRY_HEADERS)
        latest_id = server.request("GET", "/v1/responses?limit=1").json["data"][0]["id"]
        gate.set()
    assert latest_id == old_response.id
    assert (retry.result().id, retry.result().output_text) == (first.result().id, "New.")
    assert create_response(tools=tools, extra_headers=RETRY_HEADERS).id == first.result().id


def test_retry_of_refused_attempt_gets_no_older_response(client, model, create_response):
    tools = [build_shell_tool(container_id := client.containers.create(name="refused").id)]
    model.queue_replies(build_shell_reply("true"), "Old.")
    create_response(tools=tools)
    client.containers.delete(container_id)
    for headers in ({}, RETRY_HEADERS):
        with pytest.raises(openai.APIStatusError, match=container_id):
            create_response(tools=tools, extra_headers=headers)

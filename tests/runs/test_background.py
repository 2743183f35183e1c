"""Background responses, cancellation and heartbeats."""

import threading

import openai
import pytest

from tests.runs.support import get_stored_events, read_events, read_until_event, wait_for_response
from tests.support.scripted_model import (
    DONE,
    Reply,
    build_chunk,
    build_error_reply,
    build_shell_reply,
)
from tests.support.server import wait_until
from tests.support.strict import ResponseFactory, build_shell_tool, check_events, get_command_outputs, get_container_id


def build_gated_reply(gate):
    return Reply([build_chunk(content="One "), gate, build_chunk(content="two."), build_chunk("stop"), DONE])


def test_background_response_is_polled_to_completion(client, model, create_response):
    gate = threading.Event()
    model.queue_replies(build_shell_reply("echo hi"), build_gated_reply(gate))
    queued_response = create_response(background=True, tools=[build_shell_tool()])
    assert (queued_response.status, queued_response.background) == ("queued", True)
    assert wait_until(lambda: get_command_outputs(client.responses.retrieve(queued_response.id)))[0].stdout == "hi\n"
    with pytest.raises(openai.BadRequestError, match="not finished"):
        create_response(previous_response_id=queued_response.id)
    gate.set()
    assert wait_for_response(client, queued_response.id).output_text == "One two."


def test_dropped_stream_resumes_without_gaps_or_duplicates(server, client, model):
    gate = threading.Event()
    model.queue_replies(build_gated_reply(gate))
    body = {"model": model.name, "input": "Go.", "background": True, "stream": True}
    stream = read_events(server, "POST", "/v1/responses", body)
    received_events = read_until_event(stream, "response.output_text.delta")
    stream.close()
    id = received_events[0]["response"]["id"]
    resumed_stream = client.responses.retrieve(id, stream=True, starting_after=2)
    gate.set()
    events = received_events[:3] + [event.to_dict() for event in resumed_stream]
    assert check_events(events)["status"] == "completed"
    assert events == get_stored_events(server, id)
    for last_number in range(len(events)):
        remaining_events = client.responses.retrieve(id, stream=True, starting_after=last_number)
        assert [event.to_dict() for event in remaining_events] == events[last_number + 1 :]
    with client.responses.stream(response_id=id, starting_after=4) as replayed_stream:
        assert replayed_stream.get_final_response().output_text == "One two."


def test_background_failure_is_stored(server, client, model, create_response):
    model.queue_replies(Reply([build_chunk(content="Half"), {"error": {"message": "the engine died", "code": 400}}]))
    response = wait_for_response(client, create_response(background=True).id)
    assert response.status == "failed"
    assert "the engine died" in response.error.message
    assert [event["type"] for event in get_stored_events(server, response.id)[-2:]] == ["error", "response.failed"]


@pytest.mark.parametrize("background", [True, False])
def test_cancel_kills_running_commands(server, client, model, create_response, background):
    model.queue_replies(build_shell_reply("echo begun; sleep 600", "touch late"))
    body = {
        "model": model.name,
        "input": "Go.",
        "background": background,
        "stream": True,
        "tools": [build_shell_tool()],
    }
    stream = read_events(server, "POST", "/v1/responses", body)
    events = read_until_event(stream, "response.shell_call_output_content.delta")
    cancelled = client.responses.cancel(events[0]["response"]["id"])
    assert (cancelled.status, cancelled.output[-1].status) == ("cancelled", "incomplete")
    assert get_command_outputs(cancelled)[0].stdout == "begun\n"
    assert client.responses.cancel(cancelled.id) == cancelled
    assert check_events([*events, *stream])["status"] == "cancelled"
    inspection = create_response.run_commands(
        "sleep 0.1; ls; cat /proc/[0-9]*/comm | grep -c sleep", tools=[build_shell_tool(get_container_id(cancelled))]
    )
    assert get_command_outputs(inspection)[0].stdout == "0\n"


def test_sdk_accepts_heartbeats_on_idle_stream(client, model):
    gate = threading.Event()
    model.queue_replies(build_gated_reply(gate))
    with client.responses.stream(model=model.name, input="Go.") as stream:
        event_types = []
        for event in stream:
            event_types.append(event.type)
            if event_types.count("response.in_progress") == 2:
                gate.set()
        assert stream.get_final_response().output_text == "One two."
    assert event_types[event_types.index("response.output_text.delta") + 1] == "response.in_progress"


def test_invalid_background_options_are_rejected(client, model, create_response):
    with pytest.raises(openai.BadRequestError, match="must be stored"):
        create_response(background=True, store=False)
    model.queue_replies("Hi.")
    with pytest.raises(openai.BadRequestError, match="background"):
        client.responses.retrieve(create_response().id, stream=True)


def test_full_queue_returns_retry_after(start_server, model):
    server = start_server("[agent]\nmax_background = 1\nmax_queued = 2")
    create_response, gate = ResponseFactory(server, model), threading.Event()
    model.default_reply = build_gated_reply(gate)
    first, second, third = (create_response(background=True) for _ in range(3))
    with pytest.raises(openai.RateLimitError) as refusal:
        create_response(background=True)
    assert refusal.value.response.headers["retry-after"]
    assert server.client.responses.retrieve(second.id).status == "queued"
    assert server.client.responses.cancel(third.id).status == "cancelled"
    gate.set()
    assert [wait_for_response(server.client, response.id).status for response in (first, second)] == ["completed"] * 2
    assert len(model.requests) == 2


def test_background_run_retries_during_backend_outage(client, model, create_response):
    unavailable_reply = build_error_reply(503, {"error": {"message": "loading"}}, retry_after="0.01")
    model.queue_replies(build_shell_reply("echo hi"), *[unavailable_reply] * 10, "Done.")
    response = create_response(tools=[build_shell_tool()], background=True)
    assert wait_for_response(client, response.id).output_text == "Done."


def test_background_run_retries_interrupted_reply(server, client, model, create_response):
    model.queue_replies(Reply([build_chunk(content="Half a")]), "Whole.")
    response = wait_for_response(client, create_response(background=True).id)
    assert [item.status for item in response.output] == ["incomplete", "completed"]
    assert (response.status, response.output_text) == ("completed", "Whole.")
    assert model.requests[1] == model.requests[0]
    get_stored_events(server, response.id)

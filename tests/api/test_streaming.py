"""A response's server-sent events."""

import json
import threading

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.api.support import build_function_output, build_function_tool
from tests.support.scripted_model import DONE, Reply, build_call_reply, build_calls_reply, build_chunk, build_text_reply
from tests.support.server import wait_until
from tests.support.strict import ResponseFactory


def test_message_events_are_ordered(create_response, model, server):
    model.queue_replies("One sentence.")
    events = create_response.stream_events()
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    final_response = events[-1]["response"]
    assert server.request("GET", f"/v1/responses/{final_response['id']}").json == final_response


def test_text_delta_arrives_before_reply_ends(client, model):
    model.queue_replies(
        Reply([build_chunk(content="Early"), resume_event := threading.Event(), *build_text_reply(" and late.").steps])
    )
    with client.responses.stream(model=model.name, input="Go.") as stream:
        events = iter(stream)
        response_id = next(events).response.id
        assert next(event for event in events if event.type == "response.output_text.delta").snapshot == "Early"
        assert client.responses.retrieve(response_id).status == "in_progress"
        resume_event.set()
        assert stream.get_final_response().output_text == "Early and late."


def test_call_id_is_identical_in_stream_and_store(client, model, create_response):
    model.queue_replies(build_call_reply("weather", city="Oslo"), "Sunny.")
    with client.responses.stream(model=model.name, input="Go.", tools=[build_function_tool()]) as stream:
        [done_item] = [event.item for event in stream if event.type == "response.output_item.done"]
        final_response = stream.get_final_response()
    assert (
        done_item.call_id
        == final_response.output[0].call_id
        == client.responses.retrieve(final_response.id).output[0].call_id
    )
    assert (
        create_response([build_function_output(done_item.call_id)], previous_response_id=final_response.id).output_text
        == "Sunny."
    )


def test_idle_stream_sends_heartbeat_that_sdk_accepts(client, model):
    model.queue_replies(
        Reply([build_chunk(content="Slow"), resume_event := threading.Event(), *build_text_reply("ly.").steps])
    )
    with client.responses.stream(model=model.name, input="Go.") as stream:
        for event in stream:
            if event.type == "response.in_progress" and event.response.output:
                resume_event.set()
        assert resume_event.is_set() and stream.get_final_response().output_text == "Slowly."


@pytest.mark.parametrize(
    ("final_steps", "expected_message"), [([{"error": {"message": "GPU fell off"}}], "GPU fell off"), ([], "closed")]
)
def test_backend_failure_mid_stream_fails_response(create_response, model, client, final_steps, expected_message):
    model.default_reply = Reply([build_chunk(content="Half "), build_chunk(content="way"), *final_steps])
    *_, error, failed = create_response.stream_events()
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    stored_response = client.responses.retrieve(failed["response"]["id"])
    assert (stored_response.status, stored_response.output_text, stored_response.output[0].status) == (
        "failed",
        "Half way",
        "incomplete",
    )
    assert expected_message in stored_response.error.message
    with pytest.raises(openai.APIError, match=expected_message):
        list(client.responses.create(model=model.name, input="Go.", stream=True))


def test_client_disconnect_cancels_model_call(client, model):
    model.queue_replies(Reply([build_chunk(content="la "), 0.01] * 1000))
    with client.responses.create(model=model.name, input="Sing.", stream=True) as stream:
        response_id = next(stream).response.id
        next(event for event in stream if event.type == "response.output_text.delta")
    assert model.client_disconnected.wait(10)
    wait_until(lambda: client.responses.retrieve(response_id).status == "cancelled")


DELTAS = st.lists(
    st.tuples(st.sampled_from(["content", "reasoning"]), st.sampled_from(["a", " ", "\n", "é"])), max_size=5
)
CALLS = st.lists(st.tuples(st.sampled_from(["weather", "absent"]), st.sampled_from(["{}", '{"a": "'])), max_size=2)
FINISH_REASONS = st.sampled_from(["stop", "tool_calls", "length", "content_filter", "broken"])


@settings(max_examples=40, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.tuples(DELTAS, CALLS, FINISH_REASONS), min_size=1, max_size=3), st.sampled_from([None, 7]))
def test_events_are_ordered_for_any_model_output(server, backend, replies, max_output_tokens):
    model = backend.create_script()
    model.default_reply = build_text_reply("Done.")
    for deltas, calls, finish_reason in replies:
        reply = build_calls_reply(
            *calls, finish_reason=finish_reason, leading_steps=[build_chunk(**{field: text}) for field, text in deltas]
        )
        model.queue_replies(
            Reply([*reply.steps[:-3], {"error": {"message": "no", "code": 400}}, DONE])
            if finish_reason == "broken"
            else reply
        )
    final_response = ResponseFactory(server, model).stream_events(
        tools=[build_function_tool()], max_output_tokens=max_output_tokens
    )[-1]["response"]
    assert server.request("GET", f"/v1/responses/{final_response['id']}").json == final_response
    for item in final_response["output"]:
        if item["type"] == "function_call" and item["status"] == "completed":
            assert (item["name"], json.loads(item["arguments"])) == ("weather", {})

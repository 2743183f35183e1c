"""Validates the server's output against the Open Responses OpenAPI file at `OPEN_RESPONSES_SCHEMA`."""

import json
import os
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from websockets.sync.client import connect

from tests.support.scripted_model import (
    DONE,
    Reply,
    build_call_reply,
    build_calls_reply,
    build_chunk,
    build_error_reply,
    build_text_reply,
    build_usage_chunk,
)
from tests.support.server import KEY
from tests.support.strict import TERMINAL_EVENT_TYPES

SCHEMA_PATH = os.environ.get("OPEN_RESPONSES_SCHEMA")
pytestmark = pytest.mark.skipif(not SCHEMA_PATH, reason="set OPEN_RESPONSES_SCHEMA to the specification's OpenAPI file")

WEATHER = {"type": "function", "name": "weather"}
REASONING_REPLY = Reply(
    [build_chunk(reasoning_content="Hm."), build_chunk(content="Yes."), build_chunk("stop"), build_usage_chunk(), DONE]
)
OPTIONS = {
    "instructions": "Be brief.",
    "temperature": 0,
    "max_output_tokens": 100,
    "max_tool_calls": 1,
    "metadata": {"a": "b"},
    "reasoning": {"effort": "low", "summary": "auto"},
    "text": {"verbosity": "low"},
    "truncation": "auto",
    "prompt_cache_key": "k",
    "safety_identifier": "s",
}
CASES = {
    "text": (build_text_reply("Hel", "lo."), {}),
    "options": (build_text_reply("Hi."), OPTIONS),
    "nulls": (
        build_text_reply("Hi."),
        {"text": {"verbosity": None}, "reasoning": {"effort": None}, "tool_choice": None},
    ),
    "reasoning": (REASONING_REPLY, {"store": False}),
    "json object": (build_text_reply("{}"), {"text": {"format": {"type": "json_object"}}}),
    "function": (build_call_reply("weather", city="Oslo"), {"tools": [WEATHER]}),
    "forced function": (build_call_reply("weather"), {"tools": [WEATHER], "tool_choice": WEATHER}),
    "allowed tools": (
        build_call_reply("weather"),
        {"tools": [WEATHER], "tool_choice": {"type": "allowed_tools", "tools": [WEATHER]}},
    ),
    "truncated text": (build_text_reply("Hel", finish_reason="length"), {"max_output_tokens": 16}),
    "truncated call": (
        build_calls_reply(("weather", '{"ci'), finish_reason="length"),
        {"tools": [WEATHER], "max_output_tokens": 16},
    ),
    "failure": (Reply([build_chunk(content="Hal"), {"error": {"message": "it broke"}}]), {}),
    "backend error": (build_error_reply(400, {"error": {"message": "no"}}), {}),
    "background": (build_text_reply("Hi."), {"background": True}),
    "compaction": (
        build_text_reply("Said hi."),
        {"input": [{"role": "user", "content": "Hi."}, {"type": "compaction_trigger"}]},
    ),
    "json schema": (
        build_text_reply("{}"),
        {"text": {"format": {"type": "json_schema", "name": "n", "schema": {}, "strict": None}}},
    ),
}


class Specification:
    def __init__(self):
        self.components = json.loads(Path(SCHEMA_PATH).read_text())["components"]
        schemas = self.components["schemas"]
        # The specification allows only null here, and the SDKs only an object. Clients follow the SDKs.
        schemas["JsonSchemaResponseFormat"]["properties"]["schema"] = {"type": "object"}
        self.schema_names_by_event_type = {
            schema["properties"]["type"]["enum"][0]: name
            for name, schema in schemas.items()
            if name.endswith("StreamingEvent")
        }

    def check_value(self, name, value):
        validator = Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": self.components})
        error = best_match(validator.iter_errors(value))
        assert error is None, f"{name}{error.json_path[1:]}: {error.message}"

    def check_events(self, events):
        for event in events:
            self.check_value(self.schema_names_by_event_type[event["type"]], event)


@pytest.fixture(scope="module")
def specification():
    return Specification()


@pytest.mark.parametrize("case", CASES)
def test_events_and_stored_response(specification, create_response, server, model, case):
    model.default_reply, request = CASES[case]
    events = create_response.stream_events(**request)
    specification.check_events(events)
    if request.get("store", True):
        specification.check_value(
            "ResponseResource", server.request("GET", f"/v1/responses/{events[0]['response']['id']}").json
        )


def test_input_items_and_compaction(specification, server, model):
    model.default_reply = build_text_reply("Rain.")
    image = {"type": "input_image", "image_url": "data:image/png;base64,iVBORw0KGgo="}
    input = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "And here?"}, image]},
        {"role": "assistant", "content": "I will look.", "phase": "commentary"},
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "Rain."},
    ]
    response = server.request("POST", "/v1/responses", {"model": model.name, "input": input}).json
    specification.check_value("ResponseResource", response)
    input_items = server.request("GET", f"/v1/responses/{response['id']}/input_items").json["data"]
    assert len(input_items) == len(input)
    for item in input_items:
        specification.check_value("ItemField", item)
    compacted = server.request("POST", "/v1/responses/compact", {"model": model.name, "input": input}).json
    specification.check_value("CompactResource", compacted)


def test_websocket_events_and_errors(specification, server, model):
    model.queue_replies(REASONING_REPLY)
    create = {"type": "response.create", "model": model.name, "input": "Hi."}
    url = server.url.replace("http", "ws") + "/v1/responses"
    with connect(url, additional_headers={"authorization": f"Bearer {KEY}"}, proxy=None) as socket:
        socket.send(json.dumps(create))
        events = [json.loads(socket.recv(20))]
        while events[-1]["type"] not in TERMINAL_EVENT_TYPES:
            events.append(json.loads(socket.recv(20)))
        specification.check_events(events)
        orphan = [{"type": "function_call_output", "call_id": "c", "output": ""}]
        for invalid_fields in ({"previous_response_id": "resp_none"}, {"input": orphan}, {"type": "nonsense"}):
            socket.send(json.dumps(create | invalid_fields))
            specification.check_value("WebSocketErrorEvent", json.loads(socket.recv(20)))


def test_invalid_value_fails_validation(specification):
    with pytest.raises(AssertionError, match="required"):
        specification.check_value("ResponseResource", {"id": "resp_1"})

"""Validates objects against the SDK's types, which the SDK does not do, and streams against the protocol's order."""

import json
from functools import cache

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.scripted_model import build_shell_reply

TERMINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")


@cache
def _get_adapter(model_type):
    return pydantic.TypeAdapter(model_type)


def validate_type(model_type, value):
    """Assert that `value`, an SDK object or parsed JSON, is a valid `model_type`, and return it."""
    data = value.to_dict(warnings=False) if isinstance(value, pydantic.BaseModel) else value
    _get_adapter(model_type).validate_json(json.dumps(data), strict=True)
    return value


@cache
def get_event_types():
    union = ResponseStreamEvent.__origin__
    return {model_type.model_fields["type"].annotation.__args__[0]: model_type for model_type in union.__args__}


def check_events(events):
    """Assert that the parsed `events` form a valid stream, and return the final response."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    assert events[0]["response"]["output"] == []
    assert [event for event in events if event["type"] in TERMINAL_EVENT_TYPES] == events[-1:]
    added_items, done_items, streamed_text = [], {}, {}
    for event in events:
        validate_type(get_event_types()[event["type"]], event)
        index = event.get("output_index")
        if event["type"] == "response.output_item.added":
            assert index == len(added_items)
            added_items.append(event["item"])
        elif index is not None:
            assert index < len(added_items) and index not in done_items
            assert event.get("item_id", added_items[index]["id"]) == added_items[index]["id"]
        if event["type"] == "response.output_item.done":
            assert all(event["item"].get(key) == added_items[index].get(key) for key in ("id", "type", "call_id"))
            done_items[index] = event["item"]
        elif event["type"] == "response.output_text.delta":
            streamed_text[index] = streamed_text.get(index, "") + event["delta"]
        elif event["type"] == "response.output_text.done":
            assert streamed_text[index] == event["text"]
    final = events[-1]["response"]
    assert final["output"] == [done_items[index] for index in range(len(added_items))]
    assert len({item["id"] for item in added_items}) == len(added_items)
    return final


def parse_sse(body):
    frames = body.decode().removesuffix("\n\n").split("\n\n")
    assert frames.pop() == "data: [DONE]"
    events = []
    for frame in frames:
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


class ResponseFactory:
    """Creates responses on one scripted model, and validates each result."""

    def __init__(self, server, model):
        self.server = server
        self.model = model

    def __call__(self, input="Go.", **request):
        return validate_type(
            Response, self.server.client.responses.create(model=self.model.name, input=input, **request)
        )

    def stream_events(self, input="Go.", **request):
        body = {"model": self.model.name, "input": input, "stream": True, **request}
        reply = self.server.request("POST", "/v1/responses", body)
        assert reply.status == 200, reply.body
        events = parse_sse(reply.body)
        check_events(events)
        return events

    def run_commands(self, *commands, tools=None, options=None, **request):
        """Have the model make one shell call and then answer."""
        self.model.queue_replies(build_shell_reply(*commands, **options or {}), "Done.")
        return self(tools=tools or [build_shell_tool()], **request)


def build_shell_tool(container_id=None, **setup):
    if container_id:
        return {"type": "shell", "environment": {"type": "container_reference", "container_id": container_id}}
    return {"type": "shell", "environment": {"type": "container_auto", **setup}}


def get_command_outputs(response):
    """Return the result of every command, in order."""
    return [entry for item in response.output if item.type == "shell_call_output" for entry in item.output]


def get_container_id(response):
    return response.tools[0].environment.container_id


def get_citations(response):
    return response.output[-1].content[0].annotations

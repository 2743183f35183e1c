"""Creating a response: its fields, and the request that the model backend gets."""

import json

import openai
import pydantic
import pytest
from openai.types import Model

from tests.api.support import build_function_tool, build_user_message, dump_output, list_item_types, list_messages
from tests.support.scripted_model import (
    DONE,
    Reply,
    build_call_reply,
    build_chunk,
    build_error_reply,
    build_text_reply,
    build_usage_chunk,
)
from tests.support.strict import validate_type

REASONING_REPLY = Reply(
    [build_chunk(reasoning_content="Two and "), build_chunk(reasoning_content="two."), *build_text_reply("Four.").steps]
)


def test_response_has_text_usage_and_echoed_fields(create_response, model):
    details = {"prompt_tokens_details": {"cached_tokens": 4}, "completion_tokens_details": {"reasoning_tokens": 2}}
    model.queue_replies(
        Reply(
            [build_chunk(content="Héllo "), build_chunk("stop", content="🌍"), build_usage_chunk(7, 3, **details), DONE]
        )
    )
    response = create_response("Hi.", metadata={"run": "7"}, temperature=0, top_p=0.5)
    assert (response.status, response.output_text, response.model) == ("completed", "Héllo 🌍", model.name)
    assert (response.metadata, response.temperature, response.top_p) == ({"run": "7"}, 0, 0.5)
    assert response.usage.to_dict() == {
        "input_tokens": 7,
        "output_tokens": 3,
        "total_tokens": 10,
        "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 2},
    }
    assert list_messages(model) == [("user", "Hi.")]
    assert (model.requests[0]["temperature"], model.requests[0]["top_p"]) == (0, 0.5)


def test_omitted_fields_are_not_sent_to_backend(server, model):
    model.queue_replies("Fine.")
    body = {"model": model.name, "input": "Hi.", "temperature": None, "tools": None, "client_metadata": {"a": 1}}
    body |= {"text": {"format": None, "verbosity": None}, "reasoning": {"effort": None, "context": "all_turns"}}
    reply = server.request("POST", "/v1/responses?beta=true", body)
    assert reply.status == 200, reply.json
    assert reply.getheader("x-request-id")
    assert model.requests[0].keys() == {"model", "stream", "stream_options", "messages"}


def test_system_text_comes_first_and_later_developer_text_stays_in_order(create_response, model):
    model.queue_replies("Fine.")
    messages = [("system", "Rule one."), ("user", "First."), ("developer", "Rule two."), ("user", "Second.")]
    create_response([{"role": role, "content": text} for role, text in messages], instructions="Be brief.")
    system, user_message = list_messages(model)
    assert system == ("system", "Be brief.\n\nRule one.")
    assert user_message[0] == "user" and user_message[1].index("First.") < user_message[1].index(
        "Rule two."
    ) < user_message[1].index("Second.")


def test_structured_output_parses(client, model):
    class Paint(pydantic.BaseModel):
        colour: str

    model.queue_replies('{"colour": "teal"}')
    assert client.responses.parse(model=model.name, input="Pick.", text_format=Paint).output_parsed.colour == "teal"
    schema = model.requests[0]["response_format"]["json_schema"]
    assert (schema["name"], schema["strict"], schema["schema"]["required"]) == ("Paint", True, ["colour"])
    assert "colour" in model.messages[0]["content"]


def test_json_mode(create_response, model):
    model.queue_replies("{}")
    assert create_response(text={"format": {"type": "json_object"}}).text.format.type == "json_object"
    assert model.requests[0]["response_format"] == {"type": "json_object"}


def test_reasoning_item_is_replayed_without_storage(create_response, model):
    model.queue_replies(REASONING_REPLY, "Yes.")
    first = create_response("Sum?", reasoning={"effort": "low"}, store=False, include=["reasoning.encrypted_content"])
    assert (list_item_types(first), first.output[0].summary[0].text) == (["reasoning", "message"], "Two and two.")
    assert model.requests[0]["reasoning_effort"] == "low"
    create_response([build_user_message("Sum?"), *dump_output(first), build_user_message("Sure?")], store=False)
    assert model.messages[1] == {"role": "assistant", "content": "Four.", "reasoning_content": "Two and two."}


def test_foreign_reasoning_item_is_ignored(create_response, model):
    model.queue_replies("Fine.")
    foreign_reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAAé"}
    assert (
        create_response([build_user_message("One."), foreign_reasoning, build_user_message("Two.")]).status
        == "completed"
    )
    assert list_messages(model) == [("user", "One.\n\nTwo.")]


@pytest.mark.parametrize(
    ("finish_reason", "expected_reason"), [("length", "max_output_tokens"), ("content_filter", "content_filter")]
)
def test_truncated_reply_makes_response_incomplete(create_response, model, finish_reason, expected_reason):
    model.queue_replies(build_text_reply("Once upon", finish_reason=finish_reason), "a time.")
    response = create_response(max_output_tokens=16)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", expected_reason)
    assert (response.output[0].status, response.output_text) == ("incomplete", "Once upon")
    assert model.requests[0]["max_tokens"] == 16
    create_response("Go on.", previous_response_id=response.id)
    assert ("assistant", "Once upon") in list_messages(model)


def test_backend_context_error_reaches_client(create_response, model):
    model.queue_replies(
        build_error_reply(400, {"error": {"message": "This model's maximum context length is 4096 tokens."}})
    )
    with pytest.raises(openai.BadRequestError) as raised:
        create_response()
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


def test_unknown_model_returns_404(client):
    with pytest.raises(openai.NotFoundError) as raised:
        client.responses.create(model="no-such-model", input="Hi.")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_models_are_listed(client):
    assert [validate_type(Model, model).id for model in client.models.list()] == ["scripted"]
    assert client.models.retrieve("scripted").owned_by == "tests"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/absent")


def test_control_characters_round_trip(create_response, model, client):
    text = 'nul \0, quote ", lines \r\n\ndata: [DONE]\n\n, separator \u2028'
    model.queue_replies(text, build_call_reply("weather", city=text))
    final_response = create_response.stream_events(text)[-1]["response"]
    assert client.responses.retrieve(final_response["id"]).output_text == text
    [call] = create_response(previous_response_id=final_response["id"], tools=[build_function_tool()]).output
    assert json.loads(call.arguments) == {"city": text}
    assert list_messages(model)[:2] == [("user", text), ("assistant", text)]

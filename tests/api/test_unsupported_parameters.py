"""A parameter or field that would change the result takes effect or gets a 400."""

import pytest

from workshed.wire.errors import ApiError
from workshed.wire.request import parse_request


@pytest.mark.parametrize(
    ("target", "expected_param"),
    [
        ("/v1/files?before=file-1", "before"),
        ("/v1/files?limit=1&limit=2", "limit"),
        ("/v1/files?purpose[]=batch", "purpose"),
        ("/v1/models?owned_by=me", "owned_by"),
        ("/v1/skills?name=report", "name"),
        ("/v1/responses/resp_1?include[]=message.output_text.logprobs", "include"),
    ],
)
def test_unsupported_query_parameter_is_rejected(server, target, expected_param):
    reply = server.request("GET", target)
    assert (reply.status, reply.json["error"]["param"]) == (400, expected_param)


def test_rejected_query_deletes_nothing(server, client):
    upload = client.files.create(file=("a.txt", b"a"), purpose="user_data")
    assert server.request("DELETE", f"/v1/files/{upload.id}?dry_run=true").status == 400
    assert client.files.retrieve(upload.id) == upload


def test_default_sdk_query_parameters_are_accepted(server):
    parameters = "api-version=preview&beta=true&client_version=1&include[]=a&include[]=b&include_obfuscation=false"
    assert [server.request("GET", f"/v1/{path}?{parameters}").status for path in ("models", "files")] == [200, 200]


def test_unknown_fields_of_other_routes_are_rejected(server, client):
    conversation = client.conversations.create()
    reply = server.request("POST", f"/v1/conversations/{conversation.id}", {"items": []})
    assert reply.json["error"]["param"] == "items"
    with pytest.raises(Exception, match="Unknown parameter: 'expires_in'"):
        client.files.create(file=("a.txt", b"a"), purpose="user_data", extra_body={"expires_in": 60})


@pytest.mark.parametrize(
    ("fields", "expected_param"),
    [
        ({"max_tokens": 5}, "max_tokens"),
        ({"stop": ["END"]}, "stop"),
        ({"seed": 0}, "seed"),
        ({"n": 2}, "n"),
        ({"instruction": "Be brief."}, "instruction"),
        ({"previousResponseId": "resp_1"}, "previousResponseId"),
        ({"generate": False}, "generate"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens"),
        ({"text": {"type": "json_object"}}, "text.type"),
    ],
)
def test_unsupported_create_field_is_rejected(fields, expected_param):
    with pytest.raises(ApiError) as raised:
        parse_request({"input": "Go.", **fields})
    assert (raised.value.status, raised.value.param) == (400, expected_param)


def test_create_fields_without_effect_are_accepted():
    fields = {"client_metadata": {"a": "b"}, "stream_options": {}, "service_tier": "auto", "n": 1, "stop": None}
    reasoning = {"generate_summary": "concise", "context": "all_turns", "mode": None}
    assert parse_request({"input": "Go.", "reasoning": reasoning, **fields}).reasoning.summary == "concise"

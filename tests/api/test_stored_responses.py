"""Stored responses: chains, retrieval, listing and deletion."""

import openai
import pytest
from openai.types.responses import ResponseItem

from tests.api.support import (
    assert_prefix_is_stable,
    build_function_call,
    build_function_output,
    build_function_tool,
    build_user_message,
    dump_output,
    list_messages,
)
from tests.support.scripted_model import (
    Reply,
    build_call_reply,
    build_calls_reply,
    build_chunk,
    build_shell_reply,
    build_text_reply,
)
from tests.support.server import requires_sqlite
from tests.support.strict import ResponseFactory, build_shell_tool, get_container_id, validate_type


@pytest.fixture(autouse=True)
def set_default_reply(model):
    model.default_reply = build_text_reply("Noted.")


@pytest.fixture(scope="module")
def other_project_client(server):
    return server.create_client(server.create_key("responses-other"))


def assert_cannot_continue(client, model, response_id):
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(model=model.name, input="And?", previous_response_id=response_id)
    assert (raised.value.code, raised.value.param) == ("previous_response_not_found", "previous_response_id")


def test_chain_inherits_history_but_not_instructions(create_response, model):
    first = create_response("One.", instructions="Be brief.")
    assert create_response("Two.", previous_response_id=first.id).previous_response_id == first.id
    assert list_messages(model) == [("user", "One."), ("assistant", "Noted."), ("user", "Two.")]


def test_branches_are_isolated(create_response, model):
    root = create_response("Root.")
    left = create_response("Left.", previous_response_id=root.id)
    create_response("Right.", previous_response_id=root.id)
    assert "Left." not in model.prompt_text
    create_response("Again.", previous_response_id=left.id)
    assert "Left." in model.prompt_text and "Right." not in model.prompt_text


def test_rejected_request_leaves_chain_unchanged(create_response, model):
    root = create_response("Root.")
    with pytest.raises(openai.BadRequestError):
        create_response([build_user_message("Spoilt."), build_function_output("unheard")], previous_response_id=root.id)
    create_response("Next.", previous_response_id=root.id)
    assert "Spoilt." not in model.prompt_text


def test_chain_prompt_is_identical_after_kill(start_server, model):
    server = start_server()
    malformed_reply = build_calls_reply(
        ("shell", '{"commands": "cat'), leading_steps=[build_chunk(reasoning="Hm."), build_chunk(content="Trying.")]
    )
    model.queue_replies(malformed_reply, build_shell_reply("echo heron"), build_call_reply("weather", city="Oslo"))
    create_response, tools = ResponseFactory(server, model), [build_shell_tool(), build_function_tool()]
    last = create_response("The word is heron.", tools=tools)
    last = create_response([build_function_output(last.output[-1].call_id)], tools=tools, previous_response_id=last.id)
    server.kill()
    server.start()
    assert server.client.responses.retrieve(last.id) == last
    create_response("Which word?", tools=tools, previous_response_id=last.id)
    assert len(model.requests) == 5
    assert_prefix_is_stable(model)


def test_client_replay_keeps_prompt_prefix(create_response, model):
    model.queue_replies(
        Reply([build_chunk(reasoning="Hm."), *build_shell_reply("echo once >> log; cat log").steps]),
        "Ran.",
        build_shell_reply("cat log"),
    )
    first = create_response([build_user_message("Go.")], tools=[build_shell_tool()], store=False)
    second = create_response(
        [build_user_message("Go."), *dump_output(first), build_user_message("Again.")],
        tools=[build_shell_tool()],
        store=False,
    )
    assert get_container_id(second) == get_container_id(first)
    assert model.tool_results == ["once\n[exit code 0]"] * 2
    assert_prefix_is_stable(model)


@requires_sqlite
def test_store_false_stores_nothing(create_response, model, client, server):
    response = create_response("An unrepeatable marmot.", store=False)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)
    assert_cannot_continue(client, model, response.id)
    assert not any(b"unrepeatable marmot" in file.read_bytes() for file in server.data_directory.glob("*.db*"))
    create_response("A stored marmot.")
    assert any(b"stored marmot" in file.read_bytes() for file in server.data_directory.glob("*.db*"))


def test_deleted_parent_leaves_descendants_readable_but_not_continuable(create_response, model, client, server):
    parent = create_response("Secret.")
    child = create_response("More.", previous_response_id=parent.id)
    assert server.request("DELETE", f"/v1/responses/{parent.id}").json == {
        "id": parent.id,
        "object": "response",
        "deleted": True,
    }
    for send_request in (client.responses.retrieve, client.responses.delete, client.responses.input_items.list):
        with pytest.raises(openai.NotFoundError):
            send_request(parent.id)
    assert client.responses.retrieve(child.id) == child
    assert_cannot_continue(client, model, child.id)
    with pytest.raises(openai.NotFoundError):
        create_response([{"id": parent.output[0].id}])


def test_input_items_are_valid_and_paged(create_response, client):
    input_items = [
        build_user_message("One."),
        {"role": "assistant", "content": "Two."},
        build_function_call("a"),
        build_function_output("a"),
        build_user_message("Five."),
    ]
    response_id = create_response(input_items).id
    items = [
        validate_type(ResponseItem, item)
        for item in client.responses.input_items.list(response_id, limit=2, order="asc")
    ]
    assert [item.type for item in items] == ["message", "message", "function_call", "function_call_output", "message"]
    assert list(client.responses.input_items.list(response_id, limit=3)) == items[::-1]


def test_input_items_with_duplicate_ids_are_all_listed(create_response, client):
    response_id = create_response([build_user_message(text) | {"id": "msg_same"} for text in "abc"]).id
    page = client.responses.input_items.list(response_id, limit=1, order="asc")
    assert [item.content[0].text for item in page] == list("abc")


def test_item_reference_resolves_to_item(create_response, model, client):
    first = create_response("One.")
    [question] = client.responses.input_items.list(first.id)
    create_response(
        [{"id": question.id}, {"type": "item_reference", "id": first.output[0].id}, build_user_message("Two.")]
    )
    assert list_messages(model) == [("user", "One."), ("assistant", "Noted."), ("user", "Two.")]


def test_referenced_shell_call_pairs_with_inline_output(create_response, model):
    shell_call, shell_output, _ = dump_output(create_response.run_commands("echo hi"))
    del shell_output["id"]
    create_response(
        [
            build_user_message("Go."),
            {"type": "item_reference", "id": shell_call["id"]},
            shell_output,
            build_user_message("And?"),
        ],
        tools=[build_shell_tool()],
    )
    assert model.tool_results == ["hi\n[exit code 0]"]


def test_other_project_cannot_access_response(create_response, model, client, other_project_client):
    local_response = create_response("Ours.")
    other_responses = other_project_client.responses
    for send_request in (
        other_responses.retrieve,
        other_responses.delete,
        other_responses.cancel,
        other_responses.input_items.list,
    ):
        with pytest.raises(openai.NotFoundError):
            send_request(local_response.id)
    assert_cannot_continue(other_project_client, model, local_response.id)
    with pytest.raises(openai.NotFoundError) as raised:
        other_responses.create(model=model.name, input=[{"id": local_response.output[0].id}])
    assert raised.value.param == "input[0].id"
    assert client.responses.retrieve(local_response.id) == local_response


def test_responses_are_listed_newest_first(create_response, model, server, other_project_client):
    create_response("Ours.")
    ids = [other_project_client.responses.create(model=model.name, input="Theirs.").id for _ in range(3)]
    first = server.request("GET", "/v1/responses?limit=2", key=other_project_client.api_key).json
    second_page = server.request(
        "GET", f"/v1/responses?after={first['last_id']}", key=other_project_client.api_key
    ).json
    assert [response["id"] for response in first["data"] + second_page["data"]] == ids[::-1]
    assert (first["has_more"], second_page["has_more"]) == (True, False)
    assert first["data"][0]["output"][0]["content"][0]["text"] == "Noted."


def test_response_with_large_input_is_listed(server, model, create_response):
    model.queue_replies("One.", "Two.", "Three.")
    responses = [create_response(text) for text in ("Small.", "Large. " * 30_000, "Last.")]
    path = f"/v1/responses?limit=2&after={responses[2].id}"
    page = server.request("GET", path).json["data"]
    assert [response["output"][0]["content"][0]["text"] for response in page] == ["Two.", "One."]
    assert [brief["title"][:6] for brief in server.request("GET", f"{path}&brief=true").json["data"]] == [
        "Large.",
        "Small.",
    ]

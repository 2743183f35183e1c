"""Deleted text, and text sent with `store: false`, cannot be read back."""

import json

import openai
import pytest

from tests.api.test_websocket import open_socket, run_turn
from tests.context.support import list_compactions, script_model
from tests.runs.support import wait_for_response
from tests.services.support import (
    build_long_message,
    build_spooling_command,
    create_compacting_turn,
    create_secret,
    find_files_containing,
    read_compactions,
    read_response_files,
)
from tests.support.scripted_model import build_call_reply, build_shell_reply
from tests.support.server import requires_sqlite
from tests.support.strict import build_shell_tool, get_container_id


def test_deleting_a_response_removes_its_output_from_branches_of_branches(client, create_response):
    secret, other_secret = create_secret(), create_secret()
    first = create_response.run_commands(build_spooling_command(secret))
    second = create_response.run_commands("true", previous_response_id=first.id)
    branch = create_response.run_commands(build_spooling_command(other_secret), previous_response_id=first.id)
    client.containers.delete(get_container_id(second))
    create_response.run_commands("true", previous_response_id=branch.id)
    nested_branch_id = get_container_id(create_response.run_commands("true", previous_response_id=branch.id))
    assert len({get_container_id(first), get_container_id(branch), nested_branch_id}) == 3
    assert read_response_files(create_response, nested_branch_id) == {secret, other_secret}

    client.responses.delete(first.id)

    for container_id in (get_container_id(branch), nested_branch_id):
        assert read_response_files(create_response, container_id) == {other_secret}


def test_chain_continues_without_the_text_of_a_deleted_ancestor(server, client, model, create_response):
    secrets = [create_secret() for _ in range(3)]
    chain = []
    for secret in secrets:
        model.queue_replies("Noted.")
        chain.append(create_response(build_long_message(secret), previous_response_id=chain[-1].id if chain else None))
    compacted = create_compacting_turn(create_response, previous_response_id=chain[-1].id, background=True)
    compacted = wait_for_response(client, compacted.id)
    assert compacted.status == "completed"
    assert read_response_files(create_response, get_container_id(compacted)) == set(secrets)
    assert secrets[1] in read_compactions(server, compacted.output)

    client.responses.delete(chain[1].id)

    assert secrets[1] not in read_compactions(server, client.responses.retrieve(compacted.id).output)
    stream = server.request("GET", f"/v1/responses/{compacted.id}?stream=true").body.decode()
    assert list_compactions(compacted)[0].encrypted_content not in stream
    latest = create_compacting_turn(create_response, previous_response_id=compacted.id)
    assert secrets[1] not in model.prompt_text
    assert read_response_files(create_response, get_container_id(latest)) == {secrets[0], secrets[2]}
    with pytest.raises(openai.BadRequestError, match="not found"):
        create_response(previous_response_id=chain[2].id)

    # This ancestor is reached only across the first gap.
    client.responses.delete(chain[0].id)

    assert read_response_files(create_response, previous_response_id=latest.id) == set()
    assert [secret in model.prompt_text for secret in secrets] == [False, False, True]


def test_deleting_a_conversation_item_erases_the_compactions_that_hold_it(server, client, model, create_response):
    secret, other_secret = create_secret(), create_secret()
    messages = [{"role": "user", "content": build_long_message(text)} for text in (secret, other_secret)]
    conversation = client.conversations.create(items=messages).id
    compacted = create_compacting_turn(create_response, conversation=conversation)
    items = client.conversations.items.list(conversation, order="asc").data

    # No compaction holds the last answer.
    client.conversations.items.delete(items[-1].id, conversation_id=conversation)
    assert read_response_files(create_response, get_container_id(compacted)) == {secret, other_secret}
    client.conversations.items.delete(items[0].id, conversation_id=conversation)

    assert secret not in read_compactions(server, client.conversations.items.list(conversation))
    assert secret not in read_compactions(server, client.responses.retrieve(compacted.id).output)
    latest = create_compacting_turn(create_response, conversation=conversation)
    assert secret not in model.prompt_text
    client.responses.delete(latest.id)
    assert read_response_files(create_response, get_container_id(latest)) == {other_secret}
    client.conversations.delete(conversation)
    assert read_response_files(create_response, get_container_id(latest)) == set()


@pytest.mark.parametrize("is_turn_input", [False, True])
def test_deleting_a_conversation_item_leaves_a_compaction_from_the_client(
    client, model, create_response, is_turn_input
):
    secret = create_secret()
    script_model(model)
    compaction = client.responses.compact(model=model.name, input=secret).output[-1].to_dict()
    conversation = client.conversations.create(items=[{"role": "user", "content": "Hello."}]).id
    if is_turn_input:
        client.responses.delete(create_response([compaction], conversation=conversation).id)
    else:
        client.conversations.items.create(conversation, items=[compaction])
    first_item = client.conversations.items.list(conversation, order="asc").data[0]
    client.conversations.items.delete(first_item.id, conversation_id=conversation)
    create_response(conversation=conversation)
    assert secret in model.prompt_text


@pytest.mark.parametrize("deleted_index", [0, 1])
def test_chain_continues_across_a_gap_between_a_call_and_its_output(client, model, create_response, deleted_index):
    secrets = create_secret(), create_secret()
    model.queue_replies(build_call_reply("read", path=secrets[0]))
    first = create_response(tools=[{"type": "function", "name": "read"}])
    output = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": secrets[1]}
    script_model(model)
    second = create_response([output], previous_response_id=first.id)
    compacted = create_response([{"type": "compaction_trigger"}], previous_response_id=second.id)
    latest = create_response("Next.", previous_response_id=compacted.id)
    client.responses.delete((first, second)[deleted_index].id)
    create_response(previous_response_id=latest.id)
    assert "Next." in model.prompt_text and secrets[deleted_index] not in model.prompt_text


@pytest.mark.parametrize("is_conversation", [False, True])
def test_unstored_websocket_chain_ends_when_its_stored_history_is_deleted(
    server, client, model, create_response, is_conversation
):
    script_model(model)
    conversation = client.conversations.create().id if is_conversation else None
    first, unrelated = create_response(create_secret(), conversation=conversation), create_response()
    history = {"conversation": conversation} if is_conversation else {"previous_response_id": first.id}
    with open_socket(server) as socket:
        unstored = run_turn(socket, model, store=False, **history)
        client.responses.delete(unrelated.id)
        unstored = run_turn(socket, model, store=False, previous_response_id=unstored["id"])
        if is_conversation:
            client.conversations.delete(conversation)
        else:
            client.responses.delete(first.id)
        refusal = run_turn(socket, model, store=False, previous_response_id=unstored["id"])
    assert refusal["error"]["code"] == "previous_response_not_found"


def test_history_file_of_compact_route_is_deleted_with_its_chain(client, model, create_response):
    secret = create_secret()
    first = create_response.run_commands("true", input=build_long_message(secret))
    second = create_response.run_commands("true", previous_response_id=first.id)
    script_model(model)
    client.responses.compact(model=model.name, previous_response_id=second.id)
    assert read_response_files(create_response, get_container_id(first)) == {secret}
    client.responses.delete(first.id)
    assert read_response_files(create_response, get_container_id(first)) == set()


@requires_sqlite
def test_unstored_run_leaves_no_text_and_replays_with_the_same_prefix(server, client, model, create_response):
    row_secret, output_secret = create_secret(), create_secret()
    container_id = client.containers.create(name="explicit").id
    file = client.containers.files.create(container_id, file=("rows.csv", f"name,key\nann,{row_secret}\n".encode()))
    tools, request = [build_shell_tool(container_id)], {"role": "user", "content": "Go."}
    model.queue_replies(
        build_shell_reply(build_spooling_command(output_secret)),
        build_shell_reply("false"),
        build_shell_reply("false"),
        build_shell_reply("true"),
        "Done.",
    )
    first = create_response([request], tools=tools, store=False)
    prefix = model.messages
    assert row_secret in json.dumps(prefix) and "same call as before" in json.dumps(prefix)

    model.queue_replies("Again.")
    create_response([request, *(item.to_dict() for item in first.output), request], tools=tools, store=False)

    assert model.messages[: len(prefix)] == prefix
    client.containers.files.delete(file.id, container_id=container_id)
    assert not find_files_containing(server.data_directory / "containers" / container_id, output_secret)
    assert not any(row_secret.encode() in path.read_bytes() for path in server.data_directory.glob("workshed.db*"))


def test_unstored_turn_of_a_stored_chain_leaves_no_history_file(create_response):
    first = create_response.run_commands("true")
    long_input = [{"role": "user", "content": text} for text in (build_long_message(create_secret()), "Go on.")]
    unstored = create_compacting_turn(create_response, long_input, previous_response_id=first.id, store=False)
    assert list_compactions(unstored) and get_container_id(unstored) == get_container_id(first)
    assert read_response_files(create_response, get_container_id(first)) == set()


def test_history_file_in_temporary_container_is_deleted_with_stored_ancestor(client, model, create_response):
    secret = create_secret()
    script_model(model)
    first = create_response(build_long_message(secret))
    second = create_response(previous_response_id=first.id)
    container_id = get_container_id(
        create_compacting_turn(create_response, previous_response_id=second.id, store=False)
    )
    assert read_response_files(create_response, container_id, store=False) == {secret}
    client.responses.delete(first.id)
    assert read_response_files(create_response, container_id, store=False) == set()

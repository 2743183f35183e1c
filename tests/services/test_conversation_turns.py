"""The turns of a conversation share one container, run one at a time, and are visible while they run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.runs.support import wait_for_response
from tests.support.scripted_model import Reply, build_calls_reply, build_chunk, build_shell_reply, build_text_reply
from tests.support.server import wait_until
from tests.support.strict import build_shell_tool, get_command_outputs, get_container_id


@pytest.fixture
def conversation_id(client):
    return client.conversations.create().id


def list_item_types(client, conversation_id, **query):
    return [item.type for item in client.conversations.items.list(conversation_id, **{"order": "asc"} | query)]


def wait_for_output(client, response, text):
    with client.responses.retrieve(response.id, stream=True) as events:
        next(event for event in events if "output" in event.type and text in str(getattr(event, "delta", "")))


def test_cancelled_turn_keeps_its_container_and_is_shown_to_the_next(client, model, create_response, conversation_id):
    tools = [build_shell_tool(), {"type": "function", "name": "confirm"}]
    command = "touch a /tmp/b; echo started; sleep 600"
    model.queue_replies(build_calls_reply(("shell", {"commands": [command]}), ("confirm", {})))
    first = create_response("First.", conversation=conversation_id, tools=tools, background=True)
    wait_for_output(client, first, "started")
    client.responses.cancel(first.id)

    second = create_response.run_commands("ls a /tmp/b", conversation=conversation_id, tools=tools)

    assert (get_container_id(second), get_command_outputs(second)[0].stdout) == (get_container_id(first), "/tmp/b\na\n")
    assert "First." in model.prompt_text and model.tool_results[0] == "started\n[not finished]"


def test_running_turn_is_listed_and_remains_when_cancelled(client, model, create_response, conversation_id):
    gate = threading.Event()
    model.queue_replies("One.", build_shell_reply("true"), Reply([build_chunk(content="Half"), gate]))
    create_response(conversation=conversation_id)
    running = create_response(conversation=conversation_id, tools=[build_shell_tool()], background=True)
    wait_for_output(client, running, "Half")

    expected_types = ["message", "message", "message", "shell_call", "shell_call_output"]
    for limit in (1, 20):
        assert list_item_types(client, conversation_id, limit=limit) == expected_types
        assert list_item_types(client, conversation_id, limit=limit, order="desc") == expected_types[::-1]
    assert client.conversations.retrieve(conversation_id).running_response_id == running.id
    with pytest.raises(openai.ConflictError):
        newest_id = client.conversations.items.list(conversation_id).data[0].id
        client.conversations.items.delete(newest_id, conversation_id=conversation_id)

    client.responses.cancel(running.id)
    gate.set()
    assert list_item_types(client, conversation_id) == [*expected_types, "message"]
    assert client.conversations.items.list(conversation_id).data[0].content[0].text == "Half"
    assert "running_response_id" not in client.conversations.retrieve(conversation_id).to_dict()


def test_turn_that_is_deleted_while_it_runs_adds_nothing(client, model, create_response, conversation_id):
    model.queue_replies(build_shell_reply("touch a; echo started; sleep 600"))
    first = create_response(conversation=conversation_id, tools=[build_shell_tool()], background=True)
    wait_for_output(client, first, "started")
    client.responses.delete(first.id)
    assert list_item_types(client, conversation_id) == []
    assert get_command_outputs(create_response.run_commands("ls", conversation=conversation_id))[0].stdout == "a\n"
    assert "Commands that are not shown" in model.prompt_text


@pytest.mark.parametrize("background", [False, True])
def test_simultaneous_turns_run_one_at_a_time(client, model, create_response, conversation_id, background):
    gate = threading.Event()

    def build_reply(request):
        gate.wait(30)
        results = [message for message in request["messages"] if message["role"] == "tool"]
        if request["messages"][-1]["role"] == "tool":
            return build_text_reply("Done.")
        return build_shell_reply(f"touch {len(results)}; ls")

    model.default_reply = build_reply
    request = {"conversation": conversation_id, "tools": [build_shell_tool()], "background": background}
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(create_response, f"Turn {index}.", **request) for index in range(3)]
        wait_until(lambda: model.requests and (not background or all(future.done() for future in futures)))
        gate.set()
    responses = [wait_for_response(client, future.result().id) for future in futures]
    assert sorted(get_command_outputs(response)[0].stdout for response in responses) == ["0\n", "0\n1\n", "0\n1\n2\n"]
    assert len(set(map(get_container_id, responses))) == 1
    assert model.prompt_text.count("<container>") == 1


def test_chain_from_a_turn_leaves_the_conversation_its_container(create_response, conversation_id):
    first = create_response.run_commands("touch a", conversation=conversation_id)
    branch = create_response.run_commands("rm a", previous_response_id=first.id)
    second = create_response.run_commands("ls", conversation=conversation_id)
    assert get_container_id(branch) != get_container_id(first) == get_container_id(second)
    assert (get_command_outputs(branch)[0].stderr, get_command_outputs(second)[0].stdout) == ("", "a\n")

"""The files that a branch or a template starts with, and the container of a history that has run no command."""

import base64
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.containers.conftest import list_container_files, read_container_file
from tests.containers.test_lifecycle import build_replayed_input
from tests.runs.support import wait_for_response
from tests.services.support import build_spooling_command, create_secret, find_files_containing, read_response_files
from tests.support.scripted_model import Reply, build_error_reply, build_shell_reply, build_text_reply
from tests.support.server import requires_sqlite, wait_until
from tests.support.strict import build_shell_tool, get_command_outputs, get_container_id

SUBTRACT = "echo $(( $(cat n) - 10 )) | tee n.new; mv n.new n"


def get_stdout(response):
    return get_command_outputs(response)[0].stdout


def build_attachment(text, filename="sales.csv"):
    part = {"type": "input_file", "filename": filename, "file_data": base64.b64encode(text.encode()).decode()}
    return {"role": "user", "content": [part]}


def list_output(response):
    return [item.to_dict() for item in response.output]


def send_greeting(create_response, *input_items, tools=None, **request):
    """Create a response that is offered the shell, and runs no command."""
    create_response.model.queue_replies("Hello.")
    return create_response(list(input_items) or "Hello.", tools=tools or [build_shell_tool()], **request)


def has_workspace(server, response):
    return (server.data_directory / "containers" / get_container_id(response) / "data").exists()


@pytest.mark.parametrize("kind", ["chain", "replay", "unstored"])
def test_each_regeneration_starts_from_the_files_of_its_branch_point(create_response, kind):
    store = kind != "unstored"
    first = create_response.run_commands("echo 100 > n; echo home > ~/h", store=store)
    history = {"previous_response_id": first.id} if kind == "chain" else {"input": build_replayed_input(first)}
    responses = [create_response.run_commands(f"{SUBTRACT}; cat ~/h; rm ~/h", store=store, **history) for _ in range(3)]
    assert [get_stdout(response) for response in responses] == ["90\nhome\n"] * 3
    assert len(set(map(get_container_id, responses))) == 3


@pytest.mark.parametrize("kind", ["chain", "replay", "unstored"])
def test_regeneration_gets_the_files_that_were_uploaded_before_its_turn(client, create_response, kind):
    store = kind != "unstored"
    first = create_response.run_commands("touch a", store=store)
    history = {"previous_response_id": first.id} if kind == "chain" else {"input": build_replayed_input(first)}
    for filename in ("before", "after"):
        client.containers.files.create(get_container_id(first), file=(filename, b"1"))
        assert get_stdout(create_response.run_commands("ls; rm *", store=store, **history)) == "a\nbefore\n"


def test_simultaneous_continuations_get_the_same_uploads(client, model, create_response):
    first = create_response.run_commands("true")
    client.containers.files.create(get_container_id(first), file=("a", b"1"))
    model.default_reply = lambda request: (
        build_text_reply("Done.") if request["messages"][-1]["role"] == "tool" else build_shell_reply("cat a; rm a")
    )
    request = {"tools": [build_shell_tool()], "previous_response_id": first.id}
    with ThreadPoolExecutor(4) as pool:
        responses = pool.map(lambda text: create_response(text, **request), "abcd")
    assert list(map(get_stdout, responses)) == ["1"] * 4


def test_regeneration_gets_an_attachment_that_a_compaction_hides(client, model, create_response):
    items = [*build_replayed_input(create_response.run_commands("touch a")), build_attachment("1")]
    items += list_output(send_greeting(create_response, *items))
    compaction = client.responses.compact(model=model.name, input=items).output[-1].to_dict()
    for _ in range(2):
        response = create_response.run_commands("ls; rm *", input=[compaction, {"role": "user", "content": "Go."}])
        assert get_stdout(response) == "a\nsales.csv\n"


def test_replay_has_the_file_ids_of_its_own_turns(client, create_response):
    old_tools, new_tools = (
        [build_shell_tool(file_ids=[client.files.create(file=("a", content), purpose="user_data").id])]
        for content in (b"old", b"new")
    )
    first = create_response.run_commands("true")
    greeting = send_greeting(create_response, *build_replayed_input(first), tools=old_tools)
    for _ in range(2):
        edited = create_response.run_commands("cat *", input=build_replayed_input(first), tools=new_tools)
        continued = create_response.run_commands("cat *; rm *", input=build_replayed_input(first, greeting))
        assert (get_stdout(edited), get_stdout(continued)) == ("new", "old")


def test_branch_restores_unreadable_files(create_response):
    chmod_command = (
        "mkdir -p 'a b/c'; echo 1 > 'a b/c/d'; echo 2 > e; echo 3 > f; chmod 400 f; chmod 0 e 'a b/c/d' 'a b/c' 'a b'"
    )
    read_command = "stat -c %a e f 'a b'; chmod -R u+rX .; cat 'a b/c/d' e f"
    first = create_response.run_commands(chmod_command)
    second, branch = (create_response.run_commands(read_command, previous_response_id=first.id) for _ in range(2))
    assert get_stdout(branch) == get_stdout(second) == "0\n400\n0\n1\n2\n3\n"


@pytest.mark.parametrize("status", ["cancelled", "failed"])
def test_interrupted_response_is_a_branch_point(client, model, create_response, status):
    gate = threading.Event()
    last_reply = Reply([gate]) if status == "cancelled" else build_error_reply(400, {})
    model.queue_replies(build_shell_reply("echo 100 > n"), last_reply)
    first = create_response(tools=[build_shell_tool()], background=True)
    wait_until(lambda: not model.replies)
    first = client.responses.cancel(first.id) if status == "cancelled" else wait_for_response(client, first.id)
    gate.set()
    assert first.status == status
    for _ in range(2):
        assert get_stdout(create_response.run_commands(SUBTRACT, previous_response_id=first.id)) == "90\n"


def test_branch_has_no_directory_until_it_runs_a_command(server, client, create_response):
    secret, later_secret = create_secret(), create_secret()
    first = create_response.run_commands("echo 100 > n", build_spooling_command(secret))
    create_response.run_commands("rm n", build_spooling_command(later_secret), previous_response_id=first.id)
    branch = send_greeting(create_response, previous_response_id=first.id)
    assert read_container_file(client, list_container_files(client, get_container_id(branch))["n"]) == b"100\n"
    assert not (server.data_directory / "containers" / get_container_id(branch)).exists()

    client.containers.delete(get_container_id(first))

    third = create_response.run_commands(SUBTRACT, previous_response_id=branch.id)
    assert (get_container_id(third), get_stdout(third)) == (get_container_id(branch), "90\n")
    assert read_response_files(create_response, previous_response_id=third.id) == {secret}


@pytest.mark.parametrize("is_replayed", [False, True])
def test_edited_message_replaces_its_attachment(create_response, is_replayed):
    first = create_response.run_commands("true")
    items = [{"role": "user", "content": "Go."}, *list_output(first)] if is_replayed else []
    request = {} if is_replayed else {"previous_response_id": first.id}
    abandoned = send_greeting(create_response, *items, build_attachment("wrong"), **request)
    edited = create_response.run_commands("ls; cat sales.csv", input=[*items, build_attachment("right")], **request)
    assert get_stdout(edited) == "sales.csv\nright"

    items += [build_attachment("wrong"), *list_output(abandoned), {"role": "user", "content": "Go on."}]
    history = {"input": items} if is_replayed else {"previous_response_id": abandoned.id}
    continued = create_response.run_commands("ls; cat sales.csv", **history)
    assert (get_container_id(continued), get_stdout(continued)) == (get_container_id(first), "sales.csv\nwrong")


@pytest.mark.parametrize("cause", ["deleted", "truncated", "unstored"])
def test_missing_snapshot_is_refused_with_the_way_to_go_on(client, model, create_response, cause):
    root = create_response.run_commands("true")
    model.queue_replies(build_shell_reply("echo 100 > n"), build_shell_reply("true"), "Done.")
    first = create_response(build_replayed_input(root), tools=[build_shell_tool()], store=cause != "unstored")
    create_response.run_commands(SUBTRACT, input=build_replayed_input(root, first))
    if cause == "deleted":
        client.responses.delete(first.id)
    items = [*build_replayed_input(root), *list_output(first)[: 2 if cause == "truncated" else None]]
    with pytest.raises(openai.ConflictError, match=f"container_reference.*{get_container_id(first)}") as raised:
        create_response(items, tools=[build_shell_tool()])
    assert raised.value.code == "snapshot_not_found"
    latest = create_response.run_commands("cat n", input=items, tools=[build_shell_tool(get_container_id(first))])
    assert get_stdout(latest) == "90\n"


@pytest.mark.parametrize("source", ["file_data", "file_id", "file_ids"])
def test_repeated_attachment_stays_moved(client, create_response, source):
    upload = client.files.create(file=("sales.csv", b"1"), purpose="user_data")
    message = {
        "file_data": build_attachment("1"),
        "file_id": {"role": "user", "content": [{"type": "input_file", "file_id": upload.id}]},
        "file_ids": {"role": "user", "content": "Go."},
    }[source]
    tools = [build_shell_tool(file_ids=[upload.id] if source == "file_ids" else [])]
    first = create_response.run_commands("mv sales.csv archive.csv", input=[message], tools=tools)
    client.files.delete(upload.id)
    items = [message, *build_replayed_input(first)[1:]]
    # The second one is a branch.
    for _ in range(2):
        assert get_stdout(create_response.run_commands("ls", input=items, tools=tools)) == "archive.csv\n"


def test_file_in_a_new_message_is_attached_again(create_response):
    first = create_response.run_commands("rm sales.csv", input=[build_attachment("1")])
    second = create_response.run_commands("ls", input=[build_attachment("1")], previous_response_id=first.id)
    assert get_stdout(second) == "sales.csv\n"


def test_chat_without_commands_makes_no_container(server, model, create_response):
    client = server.create_client(server.create_key("greetings"))
    content = os.urandom(2**16)
    upload = client.files.create(file=("a.bin", content), purpose="user_data")
    model.queue_replies("One.", "Two.", "Three.")
    tools = [build_shell_tool(file_ids=[upload.id])]
    responses = [client.responses.create(model=model.name, input="Hello.", tools=tools) for _ in range(3)]
    client.files.delete(upload.id)
    assert not client.containers.list().data and not any(has_workspace(server, response) for response in responses)
    first_id, second_id, third_id = map(get_container_id, responses)
    assert read_container_file(client, list_container_files(client, first_id)["a.bin"]) == content

    client.containers.files.create(second_id, file=("b.txt", b"b"))
    model.queue_replies(build_shell_reply("wc -c < a.bin"), "Done.")
    follow_up = client.responses.create(
        model=model.name, input="Go.", tools=tools, previous_response_id=responses[2].id
    )
    assert get_stdout(follow_up) == "65536\n"
    for response in responses:
        client.responses.delete(response.id)
    assert {container.id for container in client.containers.list()} == {second_id, third_id}
    with pytest.raises(openai.NotFoundError):
        client.containers.retrieve(first_id)


@requires_sqlite
def test_deleted_file_goes_with_the_last_snapshot_that_has_it(server, client, create_response):
    secret = create_secret()
    first = create_response.run_commands(f"printf %s%s {secret[:8]} {secret[8:]} > ~/a")
    second = create_response.run_commands("rm ~/a", previous_response_id=first.id)
    for response in (first, second):
        assert find_files_containing(server.data_directory, secret)
        client.responses.delete(response.id)
    assert not find_files_containing(server.data_directory, secret)

    tools = [build_shell_tool(get_container_id(first))]
    for command in (f"printf %s%s {secret[:8]} {secret[8:]} > ~/a", "rm ~/a"):
        create_response.run_commands(command, tools=tools, store=False)
    assert not find_files_containing(server.data_directory, secret)


def test_containers_start_from_a_response_or_a_container(server, client, create_response):
    first = create_response.run_commands("echo 100 > n; echo installed > ~/h")
    create_response.run_commands(SUBTRACT, previous_response_id=first.id)
    upload = client.files.create(file=("extra.txt", b"extra\n"), purpose="user_data")
    containers = [
        client.containers.create(name="a", extra_body={"from_response": first.id}),
        client.containers.create(
            name="b", file_ids=[upload.id], extra_body={"from_container": get_container_id(first)}
        ),
    ]
    assert not (server.data_directory / "containers" / containers[0].id).exists()
    client.containers.delete(get_container_id(first))
    responses = [create_response.run_commands("cat * ~/h", tools=[build_shell_tool(each.id)]) for each in containers]
    assert list(map(get_stdout, responses)) == ["100\ninstalled\n", "extra\n90\ninstalled\n"]


def test_invalid_template_is_refused(server, client, model, create_response):
    model.queue_replies("Hello.")
    plain, deleted, other = (
        create_response(),
        create_response.run_commands("true"),
        create_response.run_commands("true"),
    )
    client.containers.delete(get_container_id(deleted))
    for fields, expected_status in [
        ({"from_response": plain.id}, 400),
        ({"from_response": deleted.id}, 409),
        ({"from_container": get_container_id(deleted)}, 404),
        ({"from_response": other.id, "from_container": get_container_id(other)}, 400),
    ]:
        assert server.request("POST", "/v1/containers", {"name": "c", **fields}).status == expected_status
    key = server.create_key("refused")
    for fields in ({"from_response": other.id}, {"from_container": get_container_id(other)}):
        assert server.request("POST", "/v1/containers", {"name": "c", **fields}, key=key).status == 404

    orphaned_output = {"type": "function_call_output", "call_id": "none", "output": ""}
    other_client = server.create_client(key)
    with pytest.raises(openai.BadRequestError, match="No tool call found"):
        other_client.responses.create(model=model.name, input=[orphaned_output], tools=[build_shell_tool()])
    assert not other_client.containers.list().data

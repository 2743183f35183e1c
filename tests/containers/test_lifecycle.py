"""Which container a request gets, and when it is stopped or deleted."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.containers.conftest import list_container_files, read_container_file
from tests.support.processes import build_sleep_command, find_process_ids
from tests.support.scripted_model import Reply, build_text_reply
from tests.support.server import wait_until
from tests.support.strict import ResponseFactory, build_shell_tool, get_citations, get_command_outputs, get_container_id


def build_replayed_input(*responses):
    """Return the input with which a client that uses `store: false` replays `responses`."""
    items = [{"role": "user", "content": "Go."}]
    for response in responses:
        items += [*(item.to_dict() for item in response.output), {"role": "user", "content": "Go on."}]
    return items


def test_each_attached_path_is_announced_once(client, model, create_response):
    first_file_id, second_file_id = (
        client.files.create(file=("Q3 (final).csv", text), purpose="user_data").id for text in (b"1st", b"2nd")
    )
    first = create_response.run_commands("true", tools=[build_shell_tool(file_ids=[first_file_id])])
    second = create_response.run_commands(
        "true", tools=[build_shell_tool(file_ids=[first_file_id, second_file_id])], previous_response_id=first.id
    )
    third = create_response.run_commands(
        "cat 'Q3 (final).csv' 'Q3 (final)-2.csv'; ls | wc -l",
        tools=[build_shell_tool(file_ids=[second_file_id])],
        previous_response_id=second.id,
    )
    assert get_command_outputs(third)[0].stdout == "1st2nd2\n"
    assert [model.prompt_text.count(f"/mnt/data/Q3 (final){suffix}.csv") for suffix in ("", "-2")] == [1, 1]


def test_response_chain_reuses_container_and_new_request_does_not(create_response):
    first = create_response.run_commands("touch a ~/b /tmp/c")
    second = create_response.run_commands("ls a ~/b /tmp/c", previous_response_id=first.id)
    assert (get_container_id(second), get_command_outputs(second)[0].outcome.exit_code) == (get_container_id(first), 0)
    assert get_command_outputs(create_response.run_commands("find . ~ /tmp -type f"))[0].stdout == ""


def test_later_turn_can_change_memory_limit(client, model, create_response):
    first = create_response.run_commands("echo kept > a")
    second = create_response.run_commands(
        "cat a", tools=[build_shell_tool(memory_limit="4g")], previous_response_id=first.id
    )
    third = create_response.run_commands("true", previous_response_id=second.id)
    assert (get_container_id(third), get_command_outputs(second)[0].stdout) == (get_container_id(first), "kept\n")
    assert model.prompt_text.count("processes have ended") == 1
    assert client.containers.retrieve(get_container_id(first)).memory_limit == "4g"


def test_replayed_call_finds_container_and_is_not_rerun(create_response):
    first = create_response.run_commands("echo ran >> log", store=False)
    second = create_response.run_commands("cat log", input=build_replayed_input(first), store=False)
    third = create_response.run_commands("cat log", input=build_replayed_input(first, second), store=False)
    assert get_container_id(third) == get_container_id(second) == get_container_id(first)
    assert get_command_outputs(third)[0].stdout == "ran\n"


def test_replay_cannot_reach_container_of_other_project(server, model, create_response):
    first = create_response.run_commands("echo private > a", store=False)
    model.queue_replies("Nothing here.")
    other_project_client = server.create_client(server.create_key("replay-other-project"))
    other_response = other_project_client.responses.create(
        model=model.name, input=build_replayed_input(first), tools=[build_shell_tool()]
    )
    assert list_container_files(other_project_client, get_container_id(other_response)) == {}


def test_branch_has_its_own_files(server, client, model, create_response):
    first = create_response.run_commands(f"echo base > a; echo home > ~/b; ln -s {server.config} link; mkfifo fifo")
    second = create_response.run_commands("true", previous_response_id=first.id)
    branch = create_response.run_commands("cat a ~/b link; echo fork > a", previous_response_id=first.id)
    assert get_container_id(branch) != get_container_id(second) == get_container_id(first)
    assert get_command_outputs(branch)[0].stdout == "base\nhome\n"
    assert "copy of the earlier container" in model.prompt_text
    copies = [
        read_container_file(client, list_container_files(client, get_container_id(response))["a"])
        for response in (first, branch)
    ]
    assert copies == [b"base\n", b"fork\n"]


def test_history_of_a_leased_container_branches(backend, server, create_response):
    first = create_response.run_commands("echo base > a")
    gate, blocked_model = threading.Event(), backend.create_script()
    blocked_model.queue_replies(Reply([gate, *build_text_reply("Done.").steps]))
    with ThreadPoolExecutor() as pool:
        blocked_request = pool.submit(
            ResponseFactory(server, blocked_model), tools=[build_shell_tool()], previous_response_id=first.id
        )
        wait_until(lambda: blocked_model.requests)
        branch = create_response.run_commands("cat a", previous_response_id=first.id)
        gate.set()
    assert get_container_id(blocked_request.result()) == get_container_id(first) != get_container_id(branch)
    assert (get_command_outputs(branch)[0].stdout, get_citations(branch)) == ("base\n", [])


def test_idle_container_is_stopped_and_unstored_one_is_deleted(start_server, model):
    server = start_server("[containers]\nsleep_after_seconds = 1\ndelete_unstored_after_seconds = 1")
    create_response, sleep_command = ResponseFactory(server, model), build_sleep_command()
    unstored = create_response.run_commands("touch lost", store=False)
    stored = create_response.run_commands(
        f"echo kept > a; {sleep_command} & until grep -qsx sleep /proc/*/comm; do :; done"
    )
    assert find_process_ids(sleep_command)

    wait_until(
        lambda: (
            not find_process_ids(sleep_command)
            and not (server.data_directory / "containers" / get_container_id(unstored)).exists()
        )
    )

    resumed = create_response.run_commands("cat a", previous_response_id=stored.id)
    assert (get_container_id(resumed), get_command_outputs(resumed)[0].stdout) == (get_container_id(stored), "kept\n")
    assert "processes have ended" in model.prompt_text
    response = create_response.run_commands("ls", input=build_replayed_input(unstored), store=False)
    assert get_command_outputs(response)[0].stdout == ""
    assert "different container" in model.prompt_text

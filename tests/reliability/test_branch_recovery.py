"""Snapshots, branches without a directory and queued turns across `kill -9`. They share one restart."""

import threading

from tests.containers.test_branches import SUBTRACT, build_attachment, get_stdout, send_greeting
from tests.runs.support import read_events, read_until_event, wait_for_response
from tests.support.scripted_model import Reply, build_shell_reply
from tests.support.server import wait_until
from tests.support.strict import ResponseFactory, build_shell_tool, get_container_id


def test_branch_points_and_queued_turns_survive_a_crash(start_server, backend):
    server, gate, tools = start_server(), threading.Event(), [build_shell_tool()]
    create_response, create_turn = (ResponseFactory(server, backend.create_script()) for _ in range(2))
    first = create_response.run_commands("echo 100 > n")
    create_response.run_commands("rm n", previous_response_id=first.id)
    branch = send_greeting(create_response, build_attachment("attached"), previous_response_id=first.id)

    conversation_id = server.client.conversations.create().id
    create_turn.model.queue_replies(build_shell_reply("touch a"), Reply([gate]))
    turns = [create_turn(conversation=conversation_id, tools=tools, background=True) for _ in range(2)]
    wait_until(lambda: not create_turn.model.replies)
    create_turn.model.queue_replies("First.", build_shell_reply("ls"), "Second.")

    create_response.model.queue_replies(build_shell_reply("echo 50 > n; echo started; sleep 600"))
    body = {"model": create_response.model.name, "input": "Go.", "tools": tools, "stream": True}
    stream = read_events(server, "POST", "/v1/responses", body)
    interrupted_id = read_until_event(stream, "response.shell_call_output_content.delta")[0]["response"]["id"]
    server.kill()
    gate.set()
    server.start()

    assert server.client.responses.retrieve(interrupted_id).status == "failed"
    for _ in range(2):
        assert get_stdout(create_response.run_commands(SUBTRACT, previous_response_id=interrupted_id)) == "40\n"
    follow_up = create_response.run_commands("cat n sales.csv", previous_response_id=branch.id)
    assert (get_container_id(follow_up), get_stdout(follow_up)) == (get_container_id(branch), "100\nattached")
    assert get_stdout(wait_for_response(server.client, turns[1].id)) == "a\n"
    assert "First." in create_turn.model.prompt_text

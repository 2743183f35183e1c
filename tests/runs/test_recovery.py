"""Runs across a restart of the server."""

import signal
import threading

from tests.runs.support import get_stored_events, read_events, read_until_event, wait_for_response
from tests.support.scripted_model import Reply, build_calls_reply, build_chunk, build_shell_reply
from tests.support.server import wait_until
from tests.support.strict import ResponseFactory, build_shell_tool, check_events, get_command_outputs


def start_stream(server, model, **fields):
    body = {"model": model.name, "input": "Go.", "stream": True, "tools": [build_shell_tool()], **fields}
    return read_events(server, "POST", "/v1/responses", body)


def test_kill_resumes_background_runs_and_fails_foreground_runs(start_server, backend):
    server, gate = start_server(), threading.Event()
    shell_model = backend.create_script().queue_replies(
        build_shell_reply("echo one >> log"),
        build_shell_reply("echo two >> log", "echo three | tee -a log; sleep 600"),
        build_shell_reply("cat log"),
        "Done.",
    )
    text_model = backend.create_script().queue_replies(Reply([build_chunk(content="Half a"), gate]), "Whole.")
    foreground_model = backend.create_script().queue_replies(
        build_shell_reply("echo kept"), Reply([build_chunk(content="Half a"), gate])
    )
    streams = [
        start_stream(server, shell_model, background=True),
        start_stream(server, text_model, background=True),
        start_stream(server, foreground_model),
    ]
    awaited_types = ["response.shell_call_output_content.delta", *["response.output_text.delta"] * 2]
    received_events = [
        read_until_event(stream, event_type) for stream, event_type in zip(streams, awaited_types, strict=True)
    ]
    ids = [events[0]["response"]["id"] for events in received_events]
    wait_until(lambda: get_command_outputs(server.client.responses.retrieve(ids[2])))

    server.kill()
    server.start()
    shell_response, text_response, foreground_response = (wait_for_response(server.client, id) for id in ids)

    assert shell_response.status == "completed"
    assert get_command_outputs(shell_response)[-1].stdout == "one\ntwo\nthree\n"
    assert shell_response.output[3].status == "incomplete"
    assert "three" in shell_model.tool_results[1] and "server restarted" in shell_model.tool_results[1]
    assert ([item.status for item in text_response.output], text_response.output_text) == (
        ["incomplete", "completed"],
        "Whole.",
    )
    assert text_model.requests[1] == text_model.requests[0]
    for id, events in zip(ids[:2], received_events, strict=False):
        assert get_stored_events(server, id)[: len(events)] == events
    assert (foreground_response.status, get_command_outputs(foreground_response)[0].stdout) == ("failed", "kept\n")
    gate.set()


def test_sigterm_lets_current_step_finish(start_server, backend):
    server = start_server()
    background_model = backend.create_script().queue_replies(build_shell_reply("echo a; sleep 0.5; echo b"), "Done.")
    foreground_model = backend.create_script().queue_replies(build_shell_reply("echo a; sleep 0.5; echo b"), "Done.")
    streams = start_stream(server, background_model, background=True), start_stream(server, foreground_model)
    received_events = [read_until_event(stream, "response.shell_call_output_content.delta") for stream in streams]

    server.process.send_signal(signal.SIGTERM)
    assert check_events([*received_events[1], *streams[1]])["status"] == "completed"
    assert server.process.wait(20) == 0
    assert len(background_model.requests) == 1

    server.start()
    response = wait_for_response(server.client, received_events[0][0]["response"]["id"])
    assert (response.output_text, get_command_outputs(response)[0].stdout) == ("Done.", "a\nb\n")
    get_stored_events(server, response.id)


def test_idempotency_key_survives_restart(start_server, model):
    server = start_server()
    model.queue_replies("Once.")
    first = ResponseFactory(server, model)(extra_headers={"Idempotency-Key": "k"})
    server.kill()
    server.start()
    assert ResponseFactory(server, model)(extra_headers={"Idempotency-Key": "k"}) == first


def test_parallel_calls_count_as_one_step_after_restart(start_server, model):
    server, gate = start_server("[agent]\nmax_steps = 3"), threading.Event()
    model.queue_replies(build_calls_reply(*[("shell", {"command": "true"})] * 4), Reply([gate]), "Done.")
    id = ResponseFactory(server, model)(tools=[build_shell_tool()], background=True).id
    wait_until(lambda: len(model.requests) == 2)
    server.kill()
    server.start()
    assert wait_for_response(server.client, id).output_text == "Done."
    gate.set()


def test_conversation_file_stays_in_container_after_restart(start_server, model):
    server, gate = start_server(), threading.Event()
    upload = server.client.files.create(file=("a.bin", b"\0\xff"), purpose="user_data")
    message = {"role": "user", "content": [{"type": "input_file", "file_id": upload.id}]}
    conversation = server.client.conversations.create(items=[message])
    model.queue_replies(build_shell_reply("true"), Reply([gate]), build_shell_reply("ls"), "Done.")
    id = ResponseFactory(server, model)(tools=[build_shell_tool()], background=True, conversation=conversation.id).id
    wait_until(lambda: len(model.requests) == 2)
    server.kill()
    server.start()
    assert get_command_outputs(wait_for_response(server.client, id))[-1].stdout == "a.bin\n"
    assert model.messages[0] == model.requests[0]["messages"][0]
    gate.set()

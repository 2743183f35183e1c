"""Hosted commands that outlast their call and continue as jobs."""

import threading

import pytest

from tests.support.processes import build_sleep_command, find_process_ids
from tests.support.scripted_model import Reply, build_shell_reply, build_text_reply
from tests.support.server import Server, wait_until
from tests.support.strict import build_shell_tool, get_command_outputs

WAIT_FOR_SIGNAL_FILE = "until [ -e go ]; do sleep 0.02; done"
# With a timeout a call never yields, even on a busy machine.
NO_YIELD = {"timeout_ms": 30_000}


@pytest.fixture(scope="module")
def server(backend, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), backend.url, "[shell]\nyield_seconds = 0.3")
    yield server
    server.stop()


def test_slow_command_yields_and_job_wait_returns_remaining_output(model, create_response):
    model.queue_replies(
        build_shell_reply(f"echo early; {WAIT_FOR_SIGNAL_FILE}; echo late", "echo second"),
        build_shell_reply("touch go; job wait 1", **NO_YIELD),
        "Done.",
    )

    _, yielded_output, _, wait_output, _ = create_response.stream_events(tools=[build_shell_tool()])[-1]["response"][
        "output"
    ]

    assert yielded_output["status"] == "incomplete"
    assert [(entry["stdout"], entry["outcome"]) for entry in yielded_output["output"]] == [
        ("early\n", {"type": "timeout"}),
        ("", {"type": "timeout"}),
    ]
    assert all(text in model.tool_results[0] for text in ("Still running as job 1", "`job wait 1`", "Queued in job 1"))
    assert "killed" not in model.tool_results[0]
    assert (wait_output["status"], wait_output["output"][0]["stdout"]) == ("completed", "late\nsecond\n")
    assert len(model.requests) == 3


def test_truncated_length_of_yielded_output_is_exact(model, create_response):
    flood = "yes | head -c 10000; yes | head -c 10000 >&2; sleep 600"
    model.queue_replies(
        build_shell_reply(flood, max_output_length=1000), build_shell_reply("job kill 1", **NO_YIELD), "Done."
    )
    create_response(tools=[build_shell_tool()])
    assert model.tool_results[0].count("... 9500 chars truncated ...") == 2


def test_answer_with_running_job_gets_one_reminder(model, create_response):
    sleep_command = build_sleep_command()
    model.queue_replies(build_shell_reply(sleep_command), "All done.", "I will leave it running.")

    first = create_response(tools=[build_shell_tool()])

    assert first.status == "completed"
    assert all(text in str(model.messages[-1]["content"]) for text in ("job 1, running", sleep_command, "`job kill 1`"))
    assert find_process_ids(sleep_command)
    second = create_response.run_commands("job list", options=NO_YIELD, previous_response_id=first.id)
    assert "job 1, running" in get_command_outputs(second)[0].stdout


def test_explicitly_started_job_gets_no_reminder(model, create_response):
    create_response.run_commands("job start sleep 600 & until job list | grep -q running; do :; done", options=NO_YIELD)
    assert len(model.requests) == 2


def test_disconnect_kills_jobs_of_run(client, model):
    sleep_command, reply_gate = build_sleep_command(), threading.Event()
    model.queue_replies(build_shell_reply(sleep_command), Reply([reply_gate, *build_text_reply("Done.").steps]))
    with client.responses.create(model=model.name, input="Go.", tools=[build_shell_tool()], stream=True):
        wait_until(lambda: len(model.requests) == 2 and find_process_ids(sleep_command))
    wait_until(lambda: not find_process_ids(sleep_command))
    reply_gate.set()

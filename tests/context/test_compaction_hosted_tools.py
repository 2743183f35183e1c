"""Compaction of runs that use the hosted shell."""

import itertools
import random

import pytest

from tests.context.support import (
    COMPACT_AT_1000,
    WINDOW_TOKENS,
    assert_calls_paired,
    build_empty_reply,
    count_request_tokens,
    is_summary_request,
    list_compactions,
    script_model,
)
from tests.support.scripted_model import build_calls_reply, build_shell_reply, build_text_reply
from tests.support.strict import build_shell_tool, get_command_outputs, get_container_id

READ_HISTORY = "cat /opt/workshed/history/*"


def build_command_script(*commands):
    steps = iter(commands)
    return lambda _: build_shell_reply(command) if (command := next(steps, None)) else build_text_reply("Done.")


def test_thousand_steps_stay_within_small_window(model, create_in_small_window):
    steps = itertools.count()
    parallel_reply = build_calls_reply(("shell", {"command": "echo {1..40}"}), ("shell", {"command": "echo b"}))

    def build_step_reply(_):
        if (index := next(steps)) == 999:
            return build_text_reply("Done.")
        return parallel_reply if index % 50 == 0 else build_shell_reply("echo {1..40}")

    script_model(model, build_step_reply)
    body = {"model": model.name, "input": "Work for long.", "tools": [build_shell_tool()]}
    response = create_in_small_window.server.request("POST", "/v1/responses", body).json
    assert response["status"] == "completed"
    assert sum(item["type"] == "compaction" for item in response["output"]) > 10
    for request in model.requests:
        assert count_request_tokens(request) < WINDOW_TOKENS
        assert_calls_paired(request)
        assert is_summary_request(request) or "Work for long." in str(request["messages"])


@pytest.mark.parametrize(
    "summary", [lambda _: build_text_reply("Things happened."), build_empty_reply], ids=["useless", "silent"]
)
def test_facts_survive_ten_compactions(model, create_response, summary):
    facts = [f"{random.Random(seed).getrandbits(48):x}" for seed in range(3)]
    filler = ["seq 300"] * 12
    options = {
        "tools": [build_shell_tool()],
        "context_management": COMPACT_AT_1000,
        "instructions": "Always use metres.",
    }
    fact_command = f"seq 200; echo {facts[1][::-1]} | rev; seq 200"
    responses = []
    for text, commands in (
        (f"The code is {facts[0]}.", [fact_command, *filler]),
        (f"No: {facts[2]}.", filler),
        ("Go.", filler),
    ):
        script_model(model, build_command_script(*commands), summary)
        responses.append(create_response(text, previous_response_id=responses[-1].id if responses else None, **options))
    assert sum(len(list_compactions(response)) for response in responses) >= 10
    assert len(set(map(get_container_id, responses))) == 1
    context = model.prompt_text
    assert model.messages[0]["content"] == "Always use metres."
    assert "/opt/workshed/history" in context

    script_model(
        model,
        build_command_script(f"{READ_HISTORY} | grep -oE '{'|'.join(facts)}|metres'; touch /opt/workshed/history/x"),
    )
    [grep_output] = get_command_outputs(
        create_response(previous_response_id=responses[-1].id, tools=[build_shell_tool()])
    )
    assert all(fact in context + grep_output.stdout for fact in facts)
    assert "metres" not in grep_output.stdout
    assert "Read-only" in grep_output.stderr


def test_compaction_item_carries_ledger_and_container(client, model, create_response):
    script_model(
        model,
        build_command_script(
            "mkdir s; echo Steps > s/SKILL.md; cat /mnt/data/s/SKILL.md; echo 7 > kept.txt", *["seq 300"] * 12
        ),
    )
    first = create_response(tools=[build_shell_tool()], context_management=COMPACT_AT_1000, store=False)
    assert "Files in /mnt/data: s/SKILL.md, kept.txt" in model.prompt_text
    assert "read again if needed: /mnt/data/s/SKILL.md" in model.prompt_text
    replayed = [item.to_dict() for item in first.output[first.output.index(list_compactions(first)[-1]) :]]

    def continue_history():
        script_model(model, build_command_script(f"cat kept.txt; {READ_HISTORY} | grep -c Steps"))
        return create_response(
            [*replayed, {"role": "user", "content": "Next."}], tools=[build_shell_tool()], store=False
        )

    continuation, fork = continue_history(), continue_history()
    assert get_container_id(continuation) == get_container_id(first) != get_container_id(fork)
    assert get_command_outputs(continuation)[0].stdout.startswith("7\n")
    assert get_command_outputs(continuation)[0].outcome.exit_code == get_command_outputs(fork)[0].outcome.exit_code == 0


def test_deleting_response_removes_history_file(client, model, create_response):
    script_model(model, build_command_script(*["seq 300"] * 6))
    first = create_response(tools=[build_shell_tool()], context_management=COMPACT_AT_1000)
    tools = [build_shell_tool(get_container_id(first))]

    def list_history_files():
        return get_command_outputs(create_response.run_commands("ls /opt/workshed/history", tools=tools))[0].stdout

    assert list_history_files() == f"{first.id}.txt\n"
    client.responses.delete(first.id)
    assert list_history_files() == ""


def test_explicit_container_gets_no_history_file(client, model, create_response):
    tools = [build_shell_tool(client.containers.create(name="shared").id)]
    script_model(model, build_command_script(*["seq 300"] * 8, "ls /opt/workshed/history"))
    response = create_response(tools=tools, context_management=COMPACT_AT_1000)
    assert list_compactions(response)
    assert get_command_outputs(response)[-1].outcome.exit_code != 0


def test_low_backend_token_count_does_not_delay_compaction(model, create_response):
    model.queue_replies(build_shell_reply("seq 1500"), build_shell_reply("seq 1500"), "Done.")
    assert list_compactions(create_response(tools=[build_shell_tool()], context_management=COMPACT_AT_1000))

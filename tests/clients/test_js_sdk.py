from functools import partial

import pytest

from tests.clients.model_scripts import build_read_skill_reply, count_heartbeats_between, queue_pausing_replies
from tests.support.scripted_model import Reply, build_calls_reply, build_chunk, build_shell_reply


@pytest.fixture
def run_scenario(clients, model):
    return partial(clients.run_scenario, "js_sdk.mjs", model=model)


def list_output_types(result):
    return [item["type"] for item in result["response"]["output"]]


def test_interleaved_hosted_tools_accumulate(run_scenario, model):
    step = [("shell", {"commands": ["sleep 0.1; echo a", "echo b"], "parallel": True}), ("python", {"code": "6 * 7"})]
    model.queue_replies(
        build_calls_reply(*step, leading_steps=[build_chunk(reasoning_content="Hm."), build_chunk(content="Looking.")]),
        "Done.",
    )
    result = run_scenario("hosted")
    assert list_output_types(result) == [
        "reasoning",
        "message",
        "shell_call",
        "code_interpreter_call",
        "shell_call_output",
        "message",
    ]
    cell, shell_output = result["response"]["output"][3:5]
    assert (cell["outputs"][0]["logs"], [entry["stdout"] for entry in shell_output["output"]]) == (
        "42\n",
        ["a\n", "b\n"],
    )


def test_accumulator_accepts_heartbeats_within_items(run_scenario, model):
    queue_pausing_replies(model)
    result = run_scenario("hosted")
    assert count_heartbeats_between(result["events"], "response.shell_call_output_content.delta") > 0
    assert count_heartbeats_between(result["events"], "response.output_text.delta") > 0
    assert result["snapshot"] == result["response"]["output_text"] == "Before and after."
    assert result["response"]["output"][1]["output"][0]["stdout"] == "before\nafter\n"


def test_every_client_tool_accumulates(run_scenario, model):
    patch = {"type": "create_file", "path": "a", "diff": "+a"}
    arguments_by_tool = {
        "crm__find": {},
        "note": {"input": "x"},
        "apply_patch": patch,
        "tool_search": {},
        "shell": {"command": "ls"},
    }
    model.queue_replies(build_calls_reply(*arguments_by_tool.items()))
    expected_types = ["function_call", "custom_tool_call", "apply_patch_call", "tool_search_call", "shell_call"]
    assert list_output_types(run_scenario("clientTools")) == expected_types


def test_mcp_items_accumulate(run_scenario, model, mcp_server):
    model.queue_replies(build_calls_reply(("mcp_shop__price", {"item": "tea"}), ("mcp_shop__order", {"item": "tea"})))
    assert list_output_types(run_scenario("mcp")) == ["mcp_list_tools", "mcp_call", "mcp_approval_request"]


def test_file_and_skill_upload_and_file_download(run_scenario, model):
    model.queue_replies(build_read_skill_reply, build_shell_reply("tr a-z A-Z < in.txt > out.txt"), "Done.")
    assert run_scenario("filesAndSkills") == "QUIET"
    assert "Use tr." in model.tool_results[0]


def test_background_stream_is_resumed(run_scenario, model):
    model.queue_replies(build_shell_reply("sleep 0.3; echo late"), "Done.")
    assert list_output_types(run_scenario("background")) == ["shell_call", "shell_call_output", "message"]


def test_websocket_turns_are_chained(run_scenario, model):
    model.queue_replies("Noted.", "Plum.")
    assert run_scenario("socket")["output"][0]["content"][0]["text"] == "Plum."
    assert "The word is plum." in model.prompt_text


def test_mid_stream_failure_is_raised_with_cause(run_scenario, model):
    model.queue_replies(Reply([build_chunk(content="Half"), {"error": {"message": "the GPU fell over"}}]))
    assert "the GPU fell over" in run_scenario("failure")["error"]

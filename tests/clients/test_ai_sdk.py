from functools import partial

import pytest

from tests.support.scripted_model import build_call_reply, build_calls_reply, build_chunk, build_shell_reply


@pytest.fixture
def run_scenario(clients, model):
    return partial(clients.run_scenario, "ai_sdk.mjs", model=model)


@pytest.mark.parametrize("name", ["shell", "unstoredShell"])
def test_second_turn_reuses_shell_files(run_scenario, model, name):
    write_reply = build_calls_reply(
        ("shell", {"command": "echo kept >> a.txt"}), leading_steps=[build_chunk(reasoning_content="Hm.")]
    )
    model.queue_replies(write_reply, "Saved [it](sandbox:/mnt/data/a.txt).", build_shell_reply("cat a.txt"), "Done.")
    result = run_scenario(name)
    assert result["results"][0]["output"][0]["stdout"] == "kept\n" and result["text"] == "Done."
    assert [part["text"] for part in result["parts"] if part["type"] == "reasoning-delta"] == ["Hm."]
    assert [part["filename"] for part in result["parts"] if part["type"] == "source"] == ["a.txt"]


@pytest.mark.parametrize("name", ["python", "unstoredPython"])
def test_second_turn_reuses_interpreter_variables(run_scenario, model, name):
    model.queue_replies(
        build_call_reply("python", code='x = "a\\tb"\nlen(x)'), "Set.", build_call_reply("python", code="x"), "Done."
    )
    result = run_scenario(name)
    assert [part["input"]["code"] for part in result["parts"] if part["type"] == "tool-call"] == ['x = "a\\tb"\nlen(x)']
    assert result["results"] == [{"outputs": [{"type": "logs", "logs": "'a\\tb'\n"}]}]


def test_client_tools_round_trip(run_scenario, model):
    patch = {"type": "create_file", "path": "a.txt", "diff": "+a\n"}
    model.queue_replies(
        build_calls_reply(("weather", {"city": "Oslo"}), ("apply_patch", patch), ("note", {"input": "this"})), "Done."
    )
    assert run_scenario("clientTools")["text"] == "Done."
    assert model.tool_results == ["Rain in Oslo", "completed\na.txt", "Noted this"]


def test_structured_output(run_scenario, model):
    model.queue_replies('{"count": 3}')
    assert run_scenario("object") == {"count": 3}


def test_approved_mcp_call_is_not_repeated(run_scenario, model, mcp_server):
    model.queue_replies(build_call_reply("mcp_shop__order", item="tea"), "Ordered.", "Welcome.")
    assert run_scenario("mcp") == ["Ordered.", "Welcome."]
    assert (mcp_server.orders, model.tool_results) == (["tea"], ["ordered"])

"""Compaction of unusual histories, and with unusual backends."""

import itertools
import json

import pytest

from tests.context.support import (
    COMPACT_AT_1000,
    COMPACT_AT_WINDOW,
    NEWEST_REQUEST,
    READ_TOOLS,
    WINDOW_TOKENS,
    assert_calls_paired,
    build_chat_history,
    build_tool_exchange,
    count_request_tokens,
    generate_text,
    is_summary_request,
    list_compactions,
    script_model,
)
from tests.support.scripted_model import (
    DONE,
    Reply,
    build_calls_reply,
    build_chunk,
    build_error_reply,
    build_shell_reply,
    build_text_reply,
    build_usage_chunk,
)
from tests.support.strict import build_shell_tool


def create_compaction(create_response, history, **request):
    return create_response([*history, {"type": "compaction_trigger"}], **request).output[0].to_dict()


def test_long_instructions_do_not_truncate_request(model, create_in_small_window):
    script_model(model)
    create_in_small_window(
        [*build_chat_history(10), NEWEST_REQUEST],
        instructions=generate_text(4000),
        context_management=COMPACT_AT_WINDOW,
    )
    assert model.messages[-1]["content"].endswith(NEWEST_REQUEST["content"])
    assert count_request_tokens(model.requests[-1]) < WINDOW_TOKENS


def test_long_request_does_not_compact_every_step(model, create_in_small_window):
    steps = itertools.count()
    script_model(model, lambda _: build_text_reply("Done.") if next(steps) == 60 else build_shell_reply("echo {1..20}"))
    assert 0 < len(list_compactions(create_in_small_window(generate_text(2600), tools=[build_shell_tool()]))) < 12


def test_no_compaction_item_if_nothing_can_be_dropped(model, create_response):
    script_model(model)
    assert not list_compactions(
        create_response([NEWEST_REQUEST], instructions=generate_text(2000), context_management=COMPACT_AT_1000)
    )


@pytest.mark.parametrize(
    "step",
    [
        [
            {**build_tool_exchange(1, "")[0], "arguments": json.dumps({"text": generate_text(9000)})},
            build_tool_exchange(1, "saved")[1],
        ],
        [{"role": "assistant", "content": generate_text(9000)}, *build_tool_exchange(1, "saved")],
        [
            *(build_tool_exchange(index, "")[0] for index in range(300)),
            *(build_tool_exchange(index, "saved")[1] for index in range(300)),
        ],
    ],
    ids=["arguments", "words", "many calls"],
)
def test_newest_step_larger_than_window_is_compacted(model, create_in_small_window, step):
    script_model(model)
    assert list_compactions(
        create_in_small_window([NEWEST_REQUEST, *step], tools=READ_TOOLS, context_management=COMPACT_AT_WINDOW)
    )
    assert max(map(count_request_tokens, model.requests)) < WINDOW_TOKENS
    assert NEWEST_REQUEST["content"] in model.prompt_text
    assert_calls_paired(model.requests[-1])


def test_run_continues_after_window_sized_command(model, create_in_small_window):
    replies = iter(
        [build_shell_reply(f"echo {generate_text(6000)} > big.txt; echo written"), build_text_reply("Done.")]
    )
    script_model(model, lambda _: next(replies))
    assert create_in_small_window(tools=[build_shell_tool()]).output_text == "Done."
    assert model.tool_results[-1].startswith("written")
    assert max(map(count_request_tokens, model.requests)) < WINDOW_TOKENS


@pytest.mark.timeout(30)
def test_very_long_line_does_not_stall_server(model, create_response):
    script_model(model)
    history = [NEWEST_REQUEST, *build_tool_exchange(1, "x" * 300_000), *build_tool_exchange(2, "short")]
    assert list_compactions(create_response(history, tools=READ_TOOLS, context_management=COMPACT_AT_1000))


@pytest.mark.parametrize("factor", [2.5, 1, 0], ids=["dense", "as estimated", "unreported"])
def test_prompt_fits_window_for_any_backend_token_count(model, create_in_small_window, factor):
    steps = itertools.count()
    shell_call = ("shell", {"command": "yes 'river stone quiet market' | head -c 2600"})

    def build_reply(request):
        if is_summary_request(request):
            reply = build_text_reply("SUMMARY")
        elif (index := next(steps)) == 40:
            reply = build_text_reply("Done.")
        else:
            reply = build_calls_reply(*[shell_call] * (1 + index % 2), leading_steps=[text_chunk])
        usage_chunks = [build_usage_chunk(int(count_request_tokens(request) * factor))] if factor else []
        return Reply([*reply.steps[:-2], *usage_chunks, DONE])

    text_chunk = build_chunk(content=generate_text(60))
    model.default_reply = build_reply
    assert list_compactions(create_in_small_window(tools=[build_shell_tool()]))
    assert max(map(count_request_tokens, model.requests)) * (factor or 1) < WINDOW_TOKENS


def test_unreported_window_is_detected_by_overflow(model, create_response):
    overflow_reply = build_error_reply(400, {"error": {"message": "The prompt is too long"}})

    def limit_window(reply):
        return lambda request: overflow_reply if count_request_tokens(request) > 2000 else reply

    script_model(model, limit_window(build_text_reply("Done.")), limit_window(build_text_reply("SUMMARY")))
    assert (
        create_response([*build_chat_history(100), NEWEST_REQUEST], context_management=COMPACT_AT_WINDOW).output_text
        == "Done."
    )


def test_reasoning_summariser_gets_more_output_tokens(model, create_response):
    def build_summary(request):
        reasoning_chunk = build_chunk(reasoning_content="Hm.")
        has_enough_tokens = request.get("max_tokens", request.get("max_completion_tokens")) > 1500
        return Reply(
            [
                reasoning_chunk,
                *(build_text_reply("SUMMARY") if has_enough_tokens else build_text_reply(finish_reason="length")).steps,
            ]
        )

    script_model(model, summary=build_summary)
    create_response([*build_chat_history(20), NEWEST_REQUEST], context_management=COMPACT_AT_1000)
    assert "SUMMARY" in model.prompt_text


def test_repeated_instruction_takes_its_last_position(model, create_response):
    plan, act = ({"role": "developer", "content": f"Mode: {mode}."} for mode in ("plan", "act"))
    script_model(model)
    item = create_compaction(create_response, [plan, *build_chat_history(5), act, *build_chat_history(5), plan])
    create_response([item, NEWEST_REQUEST])
    assert model.prompt_text.rindex("Mode: plan.") > model.prompt_text.rindex("Mode: act.")
    create_response([item, *build_chat_history(1), act, NEWEST_REQUEST])
    assert model.prompt_text.rindex("Mode: act.") > model.prompt_text.rindex("Mode: plan.")


def test_pending_call_survives_notice(model, create_response):
    pending_call, call_output = build_tool_exchange(1, "late")
    script_model(model)
    item = create_compaction(
        create_response,
        [*build_chat_history(10), NEWEST_REQUEST, pending_call],
        tools=[build_shell_tool(), *READ_TOOLS],
    )
    create_response([item, call_output], tools=READ_TOOLS)
    assert model.tool_results == ["late"]


def test_incomplete_call_does_not_merge_later_steps(model, create_in_small_window):
    incomplete_call = build_tool_exchange(0, "")[0] | {"status": "incomplete"}
    steps = [item for index in range(1, 60) for item in build_tool_exchange(index, generate_text(100, index))]
    script_model(model)
    create_in_small_window(
        [NEWEST_REQUEST, incomplete_call, *steps], tools=READ_TOOLS, context_management=COMPACT_AT_WINDOW
    )
    assert model.tool_results[-1] == generate_text(100, 59)


def test_truncated_request_is_not_duplicated(small_window_server, model, create_in_small_window):
    script_model(model)
    output_items = small_window_server.client.responses.compact(
        model=model.name, input=f"FIRST {generate_text(20_000)}"
    ).output
    create_in_small_window([*(item.to_dict(warnings=False) for item in output_items), NEWEST_REQUEST])
    assert model.prompt_text.count("FIRST") == 1


def test_auto_truncation_shortens_oversized_newest_result(model, create_in_small_window):
    script_model(model)
    create_in_small_window(
        [NEWEST_REQUEST, *build_tool_exchange(1, f"START {generate_text(9000)} END")],
        tools=READ_TOOLS,
        truncation="auto",
    )
    assert count_request_tokens(model.requests[-1]) < WINDOW_TOKENS
    assert NEWEST_REQUEST["content"] in model.prompt_text
    assert model.tool_results[0].startswith("START") and model.tool_results[0].endswith("END")


def test_thousands_of_parallel_calls_stay_paired(server, model):
    history = [
        NEWEST_REQUEST,
        *(build_tool_exchange(index, f"r{index}")[item_index] for item_index in (0, 1) for index in range(2500)),
    ]
    script_model(model)
    assert server.request("POST", "/v1/responses", {"model": model.name, "input": history}).status == 200
    assert_calls_paired(model.requests[-1])
    assert model.tool_results == [f"r{index}" for index in range(2500)]


def test_too_many_tool_sources_are_refused(server, model):
    history = [
        {"type": "additional_tools", "tools": [{"type": "function", "name": f"f{index}"}]} for index in range(2001)
    ]
    reply = server.request("POST", "/v1/responses", {"model": model.name, "input": [*history, NEWEST_REQUEST]})
    assert reply.status == 400
    assert reply.json["error"]["message"] == "A history may contain at most 2000 items that add tools."

"""What starts a compaction, and how its item is used afterwards."""

import openai
import pytest
from openai.types.responses import CompactedResponse

from tests.context.support import (
    COMPACT_AT_1000,
    COMPACT_AT_WINDOW,
    NEWEST_REQUEST,
    READ_TOOLS,
    WINDOW_TOKENS,
    assert_calls_paired,
    build_chat_history,
    build_empty_reply,
    build_tool_exchange,
    count_request_tokens,
    generate_text,
    is_summary_request,
    list_compactions,
    script_model,
)
from tests.support.scripted_model import build_call_reply, build_error_reply, build_text_reply
from tests.support.strict import ResponseFactory, validate_type


def compact_history(client, model, history):
    return client.responses.compact(model=model.name, input=history)


def test_threshold_compacts_and_run_continues(model, create_response):
    script_model(model)
    events = create_response.stream_events(
        [*build_chat_history(20), NEWEST_REQUEST], instructions="Rule one.", context_management=COMPACT_AT_1000
    )
    final = events[-1]["response"]
    assert [item["type"] for item in final["output"]] == ["compaction", "message"]
    assert count_request_tokens(model.requests[-1]) < 1000
    assert model.messages[0]["content"] == "Rule one."
    assert "SUMMARY" in model.prompt_text
    assert model.messages[-1]["content"].endswith(NEWEST_REQUEST["content"])
    assert "tools" not in model.requests[0]
    assert final["usage"]["input_tokens"] == sum(map(count_request_tokens, model.requests))


def test_no_compaction_below_threshold(model, create_response):
    script_model(model)
    assert not list_compactions(
        create_response([*build_chat_history(1), NEWEST_REQUEST], context_management=COMPACT_AT_1000)
    )


def test_old_results_are_stubbed_before_summarising(model, create_response):
    log = "\n".join(
        [
            *(f"line {index} fine" for index in range(150)),
            "the key is heron",
            *(f"line {index} fine" for index in range(150)),
        ]
    )
    script_model(model)
    response = create_response(
        [NEWEST_REQUEST, *build_tool_exchange(1, log), *build_tool_exchange(2, "short")],
        tools=READ_TOOLS,
        context_management=COMPACT_AT_1000,
    )
    assert list_compactions(response)
    assert len(model.requests) == 1
    assert model.tool_results[0].startswith("[Dropped to save room")
    assert model.tool_results[0].endswith("the key is heron")
    assert model.tool_results[1] == "short"


def test_compaction_item_gives_same_prompt_in_any_position(client, backend, model, create_response):
    history = [{"role": "developer", "content": "Standing rule."}, *build_chat_history(20)]
    script_model(model)
    result = compact_history(client, model, history)
    assert result.object == "response.compaction"
    validate_type(CompactedResponse, result.to_dict(warnings=False) | {"output": [result.output[-1].to_dict()]})
    *retained_messages, item = (entry.to_dict(warnings=False) for entry in result.output)
    assert retained_messages and all(message["role"] == "user" for message in retained_messages)

    prompts = []
    for preceding_items in ([], history, retained_messages, history[:1]):
        create_response([*preceding_items, item, NEWEST_REQUEST], store=False)
        prompts.append(model.messages)
    assert all(prompt == prompts[0] for prompt in prompts)
    assert prompts[0][0] == {"role": "system", "content": "Standing rule."}

    create_response([{"role": "user", "content": "Unheard of."}, item, NEWEST_REQUEST])
    assert "Unheard of." in model.prompt_text

    other_model = backend.create_script().queue_replies("Fine.")
    client.responses.create(model=other_model.name, input=[item, NEWEST_REQUEST])
    assert other_model.messages == prompts[0]


def test_trigger_yields_one_item_and_is_not_stored(client, model, create_response):
    script_model(model)
    final = create_response.stream_events([*build_chat_history(10), {"type": "compaction_trigger"}])[-1]["response"]
    assert [item["type"] for item in final["output"]] == ["compaction"]
    assert {item.type for item in client.responses.input_items.list(final["id"])} == {"message"}
    with pytest.raises(openai.BadRequestError, match="last input item"):
        create_response([{"type": "compaction_trigger"}, NEWEST_REQUEST])


def test_altered_or_foreign_item_is_refused(server, client, model, create_response):
    script_model(model)
    item = compact_history(client, model, build_chat_history(10)).output[-1].to_dict()
    token = item["encrypted_content"]
    for forged_token in (token[:40] + token[40:].swapcase(), token[:-8], "", "é"):
        with pytest.raises(openai.BadRequestError, match="altered"):
            create_response([item | {"encrypted_content": forged_token}, NEWEST_REQUEST])
    with pytest.raises(openai.BadRequestError, match="another project"):
        server.create_client(server.create_key("other")).responses.create(
            model=model.name, input=[item, NEWEST_REQUEST]
        )


def test_owner_can_read_compaction_state(server, client, model):
    script_model(model)
    item = compact_history(client, model, build_chat_history(20)).output[-1].to_dict()
    state = server.request("POST", "/v1/responses/compact/read", item).json
    assert state["summary"] == "SUMMARY"
    assert state["tokens_after"] < state["tokens_before"] / 2


def test_compaction_survives_restart_but_not_source_deletion(start_server, backend, model):
    summary_model = backend.create_script()
    server = start_server(f'[compaction]\nmodel = "{summary_model.name}"\nguidance = "Keep invoice numbers."')
    create_response = ResponseFactory(server, model)
    script_model(model)
    script_model(summary_model)
    first = create_response(build_chat_history(20))
    second = create_response([NEWEST_REQUEST], previous_response_id=first.id, context_management=COMPACT_AT_1000)
    assert "Keep invoice numbers." in summary_model.messages[0]["content"]
    assert not any(map(is_summary_request, model.requests))
    previous_messages = model.messages
    server.kill()
    server.start()
    create_response("More.", previous_response_id=second.id)
    assert model.messages[: len(previous_messages)] == previous_messages
    server.client.responses.delete(first.id)
    create_response("More.", previous_response_id=second.id)
    assert "SUMMARY" not in model.prompt_text and "user 0:" not in model.prompt_text


@pytest.mark.parametrize(
    "summary",
    [
        build_empty_reply,
        lambda _: build_call_reply("read"),
        lambda _: build_text_reply("Half a summ", finish_reason="length"),
        lambda _: build_error_reply(400, {}),
    ],
)
def test_failed_summary_never_replaces_history(model, create_response, summary):
    script_model(model, summary=summary)
    history = [*build_chat_history(20), NEWEST_REQUEST]
    assert not list_compactions(create_response(history, context_management=COMPACT_AT_1000))
    assert model.messages == history


def test_pending_call_is_retained_and_abandoned_call_closed(client, model, create_response):
    script_model(model)
    abandoned_call, (pending_call, call_output) = build_tool_exchange(1, "")[0], build_tool_exchange(2, "late")
    history = [*build_chat_history(1), abandoned_call, *build_chat_history(20), NEWEST_REQUEST, pending_call]
    item = compact_history(client, model, history).output[-1]
    create_response([item.to_dict(), call_output], tools=READ_TOOLS)
    assert_calls_paired(model.requests[-1])
    assert model.tool_results == ["late"]


@pytest.mark.parametrize(
    "history",
    [
        [*build_chat_history(100), NEWEST_REQUEST],
        [*build_chat_history(2), {"role": "user", "content": generate_text(30_000) + " " + NEWEST_REQUEST["content"]}],
        [NEWEST_REQUEST, *build_tool_exchange(1, generate_text(30_000))],
    ],
    ids=["many turns", "one request", "one result"],
)
def test_oversized_input_is_summarised_in_chunks(model, create_in_small_window, history):
    script_model(model)
    assert list_compactions(create_in_small_window(history, tools=READ_TOOLS, context_management=COMPACT_AT_WINDOW))
    assert len(model.requests) > 4
    assert max(map(count_request_tokens, model.requests)) < WINDOW_TOKENS
    assert NEWEST_REQUEST["content"] in model.prompt_text
    assert_calls_paired(model.requests[-1])


def test_oversized_input_is_refused_or_truncated(model, create_in_small_window):
    script_model(model)
    history = [{"role": "system", "content": "Rule."}, *build_chat_history(100), NEWEST_REQUEST]
    with pytest.raises(openai.BadRequestError) as raised:
        create_in_small_window(history)
    assert raised.value.code == "context_length_exceeded"
    assert not model.requests

    create_in_small_window(history, truncation="auto")
    assert WINDOW_TOKENS / 3 < count_request_tokens(model.requests[0]) < WINDOW_TOKENS
    assert (model.messages[0], model.messages[-1]) == (history[0], NEWEST_REQUEST)


def test_backend_overflow_triggers_compaction(model, create_response):
    overflow_reply = build_error_reply(400, {"error": {"message": "The prompt is too long"}})
    script_model(
        model,
        step=lambda request: overflow_reply if count_request_tokens(request) > 5000 else build_text_reply("Done."),
    )
    assert list_compactions(
        create_response([*build_chat_history(20), NEWEST_REQUEST], context_management=COMPACT_AT_WINDOW)
    )


def test_input_tokens_counts_the_whole_context(client, model, create_response):
    def count_tokens(**request):
        return client.responses.input_tokens.count(model=model.name, **request).input_tokens

    script_model(model)
    previous = create_response(build_chat_history(10))
    assert count_tokens(input=build_chat_history(10)) == pytest.approx(
        count_request_tokens(model.requests[0]), rel=0.15
    )
    assert (
        count_tokens(input="Hi.")
        < count_tokens(input="Hi.", tools=READ_TOOLS)
        < count_tokens(input="Hi.", previous_response_id=previous.id)
    )
    assert len(model.requests) == 1

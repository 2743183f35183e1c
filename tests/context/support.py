import json
import random

from tests.support.scripted_model import DONE, Reply, build_chunk, build_text_reply, build_usage_chunk

WINDOW_TOKENS = 8000
SMALL_WINDOW = f"[model]\ncontext_window = {WINDOW_TOKENS}\n"
COMPACT_AT_1000 = [{"type": "compaction", "compact_threshold": 1000}]
COMPACT_AT_WINDOW = [{"type": "compaction"}]
NEWEST_REQUEST = {"role": "user", "content": "The newest request."}
READ_TOOLS = [{"type": "function", "name": "read"}]


def is_summary_request(request):
    return "You keep notes" in str(request["messages"][0]["content"])


def count_request_tokens(request):
    """Return the size of a backend request, as the scripted model reports it."""
    return len(json.dumps([request["messages"], request.get("tools")])) // 4


def script_model(
    model, step=lambda request: build_text_reply("Done."), summary=lambda request: build_text_reply("SUMMARY")
):
    """Answer summary requests with `summary` and all others with `step`, each with the request's token count."""

    def build_reply(request):
        reply = (summary if is_summary_request(request) else step)(request)
        usage_chunk = build_usage_chunk(count_request_tokens(request))
        steps = [usage_chunk if isinstance(chunk, dict) and "usage" in chunk else chunk for chunk in reply.steps]
        return Reply(steps, reply.status)

    model.default_reply = build_reply


def build_empty_reply(request):
    return Reply([build_chunk("stop"), DONE])


def assert_calls_paired(request):
    """Assert that the results of each message's calls follow it directly, in order."""
    pending_ids = []
    for message in request["messages"]:
        if message["role"] == "tool":
            assert message["tool_call_id"] == pending_ids.pop(0)
        else:
            assert not pending_ids
            pending_ids = [call["id"] for call in message.get("tool_calls", ())]
    assert not pending_ids


def generate_text(word_count, seed=0):
    words, generator = ("river", "stone", "quiet", "market", "yellow", "before", "window"), random.Random(seed)
    return " ".join(generator.choice(words) for _ in range(word_count))


def build_chat_history(turn_count, word_count=100):
    return [
        {"role": role, "content": f"{role} {index}: {generate_text(word_count, index)}"}
        for index in range(turn_count)
        for role in ("user", "assistant")
    ]


def build_tool_exchange(index, output):
    call = {"type": "function_call", "call_id": f"c{index}", "name": "read", "arguments": "{}"}
    return [call, {"type": "function_call_output", "call_id": f"c{index}", "output": output}]


def list_compactions(response):
    return [item for item in response.output if item.type == "compaction"]

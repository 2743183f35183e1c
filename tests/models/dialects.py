"""For each wire format: a builder of its streamed replies, and validation against the provider's SDK types."""

import json

from anthropic.types import RawMessageStreamEvent
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from tests.models.sdk_types import find_type_error
from tests.support import scripted_model as chat
from tests.support.scripted_model import Reply, build_error_reply
from tests.support.strict import get_event_types, validate_type
from workshed.models.base import FinishEvent, Prompt, ProviderState, ReasoningDelta, TextDelta, Turn

SIGNATURE = "c2lnbmVk"


def build_prompt(text="Hello.", **fields):
    return Prompt(**{"turns": [Turn("user", (text,))]} | fields)


class CollectedReply:
    """The events of one reply, joined by type."""

    def __init__(self, events):
        self.finish_event = events[-1]
        assert isinstance(self.finish_event, FinishEvent)
        self.text = "".join(event.delta for event in events if isinstance(event, TextDelta))
        self.reasoning = "".join(event.delta for event in events if isinstance(event, ReasoningDelta))
        self.provider_states = tuple(event.data for event in events if isinstance(event, ProviderState))
        self.calls = [(call.name, call.arguments) for call in self.finish_event.calls]


async def collect_reply(model, prompt=None):
    return CollectedReply([event async for event in model.stream_reply(prompt or build_prompt())])


def split_in_half(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


class Dialect:
    """Every reply counts 30 input tokens, of which 20 were cached, and 5 output tokens."""

    def validate_request(self, request):
        assert find_type_error(request, self.request_type) is None


class Chat(Dialect):
    kind, request_type, history_field = "chat", CompletionCreateParamsStreaming, "messages"
    key_header = "authorization"
    overflow_reply = build_error_reply(
        400, {"error": {"message": "This model's maximum context length is 2048 tokens."}}
    )

    @property
    def mid_stream_error(self):
        return {"error": {"message": "overloaded"}}

    def build_reply(self, text="", reasoning="", calls=(), ending="stop"):
        details = [{"type": "reasoning.text", "index": 0, "signature": SIGNATURE}]
        leading_steps = [chat.build_chunk(reasoning=reasoning, reasoning_details=details)] if reasoning else []
        leading_steps += [chat.build_chunk(content=part) for part in split_in_half(text) if part]
        steps = chat.build_calls_reply(*calls, finish_reason=ending, leading_steps=leading_steps).steps[:-2]
        return Reply([*steps, chat.build_usage_chunk(30, 5, prompt_tokens_details={"cached_tokens": 20}), chat.DONE])

    def validate_request(self, request):
        """Ignore the reasoning fields, which OpenAI's own types lack."""
        messages = [
            {name: value for name, value in message.items() if not name.startswith("reasoning")}
            for message in request["messages"]
        ]
        super().validate_request(request | {"messages": messages})


class Anthropic(Dialect):
    kind, request_type, history_field = "anthropic", MessageCreateParamsStreaming, "messages"
    key_header = "x-api-key"
    overflow_reply = build_error_reply(
        400, {"type": "error", "error": {"message": "prompt is too long: 3000 tokens > 2048 maximum"}}
    )

    @property
    def mid_stream_error(self):
        return {"type": "error", "error": {"type": "overloaded_error", "message": "overloaded"}}

    def build_reply(self, text="", reasoning="", calls=(), ending="stop"):
        blocks = [self.build_thinking_block(reasoning)] if reasoning else []
        blocks += [self.build_text_block(text)] if text else []
        reasons = {"stop": "tool_use" if calls else "end_turn", "length": "max_tokens", "content_filter": "refusal"}
        return self.build_stream([*blocks, *(self.build_tool_use_block(*call) for call in calls)], reasons[ending])

    def build_text_block(self, text):
        return {"type": "text", "text": ""}, [{"type": "text_delta", "text": part} for part in split_in_half(text)]

    def build_thinking_block(self, reasoning):
        deltas = [{"type": "thinking_delta", "thinking": part} for part in split_in_half(reasoning)]
        signed_deltas = [*deltas, {"type": "signature_delta", "signature": SIGNATURE}]
        return {"type": "thinking", "thinking": "", "signature": ""}, signed_deltas

    def build_tool_use_block(self, name, arguments):
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in split_in_half(arguments)]
        return {"type": "tool_use", "id": "toolu_1", "name": name, "input": {}}, deltas

    def build_stream(self, blocks, reason="end_turn"):
        usage = {"input_tokens": 4, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 6, "output_tokens": 1}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
        events = [{"type": "message_start", "message": message}]
        for index, (block, deltas) in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 5}})
        events.append({"type": "message_stop"})
        return Reply([{"type": "ping"}, *(validate_type(RawMessageStreamEvent, event) for event in events)])


class Responses(Dialect):
    kind, request_type, history_field = "responses", ResponseCreateParamsStreaming, "input"
    key_header = "authorization"
    overflow_reply = Chat.overflow_reply

    @property
    def mid_stream_error(self):
        return {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "overloaded"}}}

    def build_reply(self, text="", reasoning="", calls=(), ending="stop", items=(), phase=None):
        summary = [{"type": "summary_text", "text": reasoning}] if reasoning else []
        reasoning_item = {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE}
        message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": []}
        outputs = [(reasoning_item, "reasoning_summary_text", reasoning, {"summary_index": 0})] if reasoning else []
        if text:
            outputs.append((message | {"phase": phase}, "output_text", text, {"content_index": 0, "logprobs": []}))
        functions = [{"type": "function_call", "call_id": "c", "name": name, "arguments": text} for name, text in calls]
        outputs += [(item, "", "", {}) for item in (*items, *functions)]
        events = []
        for index, (item, name, full_text, delta_fields) in enumerate(outputs):
            events.append({"type": "response.output_item.added", "item": item, "output_index": index})
            for part in filter(None, split_in_half(full_text)):
                delta = {"type": f"response.{name}.delta", "delta": part, "item_id": item["id"], "output_index": index}
                events.append(delta | delta_fields)
            events.append({"type": "response.output_item.done", "item": item, "output_index": index})
        usage = {"input_tokens": 30, "output_tokens": 5, "total_tokens": 35}
        usage["input_tokens_details"] = {"cached_tokens": 20, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        response = {"id": "resp_1", "object": "response", "created_at": 0, "model": "m", "output": [], "usage": usage}
        response |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        if ending != "stop":
            response["incomplete_details"] = {"reason": "max_output_tokens" if ending == "length" else ending}
        events.append(
            {"type": "response.completed" if ending == "stop" else "response.incomplete", "response": response}
        )
        numbered_events = [event | {"sequence_number": number} for number, event in enumerate(events)]
        return Reply([validate_type(get_event_types()[event["type"]], event) for event in numbered_events])


def build_native_shell_call(*commands, **limits):
    action = {"commands": list(commands), "timeout_ms": None, "max_output_length": None} | limits
    return {"type": "shell_call", "id": "sh_1", "call_id": "c", "status": "completed", "action": action}


def list_steps_until(reply, text):
    """Return the steps of `reply`, up to and including the first that contains `text`."""
    return reply.steps[: 1 + next(index for index, step in enumerate(reply.steps) if text in json.dumps(step))]


DIALECTS = (Chat(), Anthropic(), Responses())

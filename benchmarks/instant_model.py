"""A mock backend with no latency. It speaks chat completions and, for the peers that need it, the Responses API.

The request's text sets its parameters: `tokens=N`, `pace=SECONDS` between them, and `steps=N` shell calls first.
"""

import asyncio
import re
import sys
import time
from functools import cache

import httptools
import uvloop
from msgspec import json

HEAD_TEMPLATE = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n"
SSE_HEAD = HEAD_TEMPLATE % b"text/event-stream" + b"transfer-encoding: chunked\r\n\r\n"
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
MODELS = {"object": "list", "data": [{"id": "mock", "object": "model", "created": 0, "owned_by": "bench"}]}
WORD = "word "
# LiteLLM ends a stream that repeats one token.
WORDS = WORD, "word,"


def build_json_reply(value):
    body = json.encode(value)
    return HEAD_TEMPLATE % b"application/json" + b"content-length: %d\r\n\r\n%b" % (len(body), body)


def encode_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def build_chat_event(delta, finish_reason=None, **extra_fields):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    event = {
        "id": "c",
        "object": "chat.completion.chunk",
        "created": 0,
        "model": "mock",
        "choices": [choice],
        **extra_fields,
    }
    return b"data: %b\n\n" % json.encode(event)


def build_chat_end(finish_reason):
    return build_chat_event({}, finish_reason, usage=USAGE) + b"data: [DONE]\n\n"


@cache
def build_chat_reply(token_count, is_stream):
    if is_stream:
        deltas = build_chat_event({"role": "assistant", "content": WORD}) + b"".join(
            build_chat_event({"content": WORDS[index % 2]}) for index in range(1, token_count)
        )
        return SSE_HEAD + encode_chunk(deltas + build_chat_end("stop")) + encode_chunk(b"")
    choice = {"index": 0, "message": {"role": "assistant", "content": WORD * token_count}, "finish_reason": "stop"}
    return build_json_reply(
        {"id": "c", "object": "chat.completion", "created": 0, "model": "mock", "choices": [choice], "usage": USAGE}
    )


@cache
def build_shell_reply():
    call = {
        "index": 0,
        "id": "c",
        "type": "function",
        "function": {"name": "shell", "arguments": '{"command":"echo hi"}'},
    }
    return (
        SSE_HEAD
        + encode_chunk(build_chat_event({"tool_calls": [call]}) + build_chat_end("tool_calls"))
        + encode_chunk(b"")
    )


@cache
def build_responses_reply(token_count, is_stream):
    part = {"type": "output_text", "text": WORD * token_count, "annotations": []}
    item = {"id": "msg_@@@@@@@@@@@@", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    usage = {"input_tokens": 10, "output_tokens": token_count, "total_tokens": 10 + token_count}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    response = {"id": "resp_@@@@@@@@@@@@", "object": "response", "created_at": 0, "model": "mock"}
    final_response = response | {"status": "completed", "output": [item], "usage": usage}
    if not is_stream:
        return build_json_reply(final_response)
    location = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    events = [
        ("created", {"response": response | {"status": "in_progress", "output": []}}),
        ("in_progress", {"response": response | {"status": "in_progress", "output": []}}),
        ("output_item.added", {"output_index": 0, "item": item | {"status": "in_progress", "content": []}}),
        ("content_part.added", location | {"part": part | {"text": ""}}),
        *[("output_text.delta", location | {"delta": WORD, "logprobs": []})] * token_count,
        ("output_text.done", location | {"text": part["text"], "logprobs": []}),
        ("content_part.done", location | {"part": part}),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": final_response}),
    ]
    frames = (
        b"event: response.%b\ndata: %b\n\n"
        % (name.encode(), json.encode({"type": f"response.{name}", "sequence_number": index, **fields}))
        for index, (name, fields) in enumerate(events)
    )
    return SSE_HEAD + encode_chunk(b"".join(frames) + b"data: [DONE]\n\n") + encode_chunk(b"")


class Connection(asyncio.Protocol):
    reply_count = 0
    completed_step_count = 0

    def connection_made(self, transport):
        self.transport, self.parser, self.body = transport, httptools.HttpRequestParser(self), []

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.url = url

    def on_body(self, data):
        self.body.append(data)

    def on_message_complete(self):
        body, self.body = b"".join(self.body), []
        if not body:
            self.transport.write(build_json_reply(MODELS))
            return
        token_count, step_count, interval_seconds = (
            parse_parameter(body, name) for name in (b"tokens=", b"steps=", b"pace=")
        )
        is_stream = re.search(rb'"stream": ?true', body) is not None
        if step_count and Connection.completed_step_count < step_count:
            Connection.completed_step_count += 1
            self.transport.write(build_shell_reply())
        elif interval_seconds:
            self.transport.write(SSE_HEAD)
            self.send_paced_tokens(int(token_count), interval_seconds)
        elif self.url.endswith(b"/responses"):
            Connection.reply_count += 1
            self.transport.write(
                build_responses_reply(int(token_count or 20), is_stream).replace(
                    b"@" * 12, b"%012d" % Connection.reply_count
                )
            )
        else:
            Connection.completed_step_count = 0
            self.transport.write(build_chat_reply(int(token_count or 20), is_stream))

    def send_paced_tokens(self, remaining_count, interval_seconds):
        """Send a token every `interval_seconds`. Its text is the time at which it was sent."""
        if self.transport.is_closing():
            return
        if remaining_count:
            self.transport.write(encode_chunk(PACED_EVENT_TEMPLATE % time.monotonic()))
            asyncio.get_running_loop().call_later(
                interval_seconds, self.send_paced_tokens, remaining_count - 1, interval_seconds
            )
        else:
            self.transport.write(encode_chunk(build_chat_end("stop")) + encode_chunk(b""))


PACED_EVENT_TEMPLATE = build_chat_event({"content": "<%f>"})


def parse_parameter(body, name):
    """Return the number that follows `name` in the first 4 KiB of `body`, or 0."""
    start = body.find(name, 0, 4096)
    return float(re.match(rb"[\d.]+", body[start + len(name) : start + 40])[0]) if start >= 0 else 0


async def serve(port):
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))

"""The CPU time of the chat adapter alone: parsing a reply, and encoding the next request of a long chain."""

import json
import time

from benchmarks.instant_model import WORD, build_chat_end, build_chat_event
from workshed.models.base import Prompt, ToolExchange, Turn
from workshed.models.chat import CHAT
from workshed.models.errors import parse_backend_error
from workshed.models.profiles import PROFILES
from workshed.wire.sse import SseParser

DELTA_COUNT = 100_000
STEP_COUNT = 1000


def measure_cpu_seconds(function, *arguments):
    durations = []
    for _ in range(5):
        start = time.process_time()
        function(*arguments)
        durations.append(time.process_time() - start)
    return min(durations)


def parse_with_adapter(chunks):
    parser, reader = SseParser(), CHAT.reader_class(parse_backend_error)
    for chunk in chunks:
        reader.read(parser.feed(chunk))
    assert reader.is_done and reader.character_count == DELTA_COUNT * len(WORD)


def parse_with_json(chunks):
    for chunk in chunks:
        for line in chunk.splitlines():
            if line.startswith(b"data: {"):
                json.loads(line[6:])["choices"][0]["delta"].get("content")


def main():
    for batch_size in (1, 100):
        batch = build_chat_event({"content": WORD}) * batch_size
        chunks = [batch] * (DELTA_COUNT // batch_size) + [build_chat_end("stop")]
        seconds = measure_cpu_seconds(parse_with_adapter, chunks)
        speedup = measure_cpu_seconds(parse_with_json, chunks) / seconds
        rate = DELTA_COUNT / seconds
        print(f"{batch_size:>3} deltas a read: {rate:,.0f} deltas/s, {speedup:.1f}x a bare json.loads loop")
    exchanges = (ToolExchange("call_1", "shell", '{"commands": ["ls"]}', (WORD * 100,)),)
    prompt = Prompt(turns=[Turn("assistant", exchanges=exchanges) for _ in range(STEP_COUNT)])
    body = json.loads(CHAT.encode("m", prompt, PROFILES["generic"]))
    seconds = measure_cpu_seconds(CHAT.encode, "m", prompt, PROFILES["generic"])
    speedup = measure_cpu_seconds(json.dumps, body) / seconds
    print(f"a request of {STEP_COUNT} steps: {seconds * 1000:.2f} ms, {speedup:.0f}x json.dumps of the finished body")


if __name__ == "__main__":
    main()

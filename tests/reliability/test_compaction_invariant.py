"""Compaction never silently drops the task, an image, or the reply that the newest message refers to."""

import asyncio
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from workshed.context.compaction.compactor import Compactor, TokenLimits
from workshed.context.compaction.settings import CompactionSettings
from workshed.context.context import Context
from workshed.models.base import FinishEvent, Image, TextDelta
from workshed.models.profiles import Profile
from workshed.store.sealing import Sealer
from workshed.tools.output_limits import OutputLimits
from workshed.tools.rendering import RenderOptions
from workshed.wire import items
from workshed.wire.response import Usage

SEALER = Sealer("secret")
RENDER_OPTIONS = RenderOptions(Profile(), OutputLimits(16_000, 200_000))

word_counts = st.sampled_from([1, 40, 400, 3000])
image_counts = st.sampled_from([0, 0, 1, 5])
steps = st.tuples(st.sampled_from(["function", "patch", "mcp"]), st.sampled_from([1, 2, 30]), word_counts, image_counts)
turns = st.fixed_dictionaries(
    {
        "request_words": word_counts,
        "image_count": image_counts,
        "steps": st.lists(steps, max_size=2),
        "reply_words": word_counts,
        "is_compacted": st.booleans(),
    }
)


class UninformativeModel:
    """A model whose summary contains no fact, so that whatever survives was retained by code."""

    name = "useless"
    profile = RENDER_OPTIONS.profile

    async def get_context_window(self):
        return None

    async def stream_reply(self, prompt):
        yield TextDelta("Things happened.")
        yield FinishEvent("stop", [], Usage())


def build_parts(label, word_count, image_count):
    images = [items.InputImage("data:image/png;base64,AAAA") for _ in range(image_count)]
    return [items.InputText(f"<{label}> {'river ' * word_count}</{label}>"), *images]


def build_step(ids, tool_kind, call_count, word_count, image_count):
    """Return the step's items, and the number of images in them."""
    call_ids = list(itertools.islice(ids, call_count))
    text = "stone " * (word_count // call_count)
    if tool_kind == "mcp":
        return [items.McpCall("shop", "price", "{}", error={"message": text or "no"}, id=id) for id in call_ids], 0
    if tool_kind == "patch":
        calls = [items.ApplyPatchCall(items.PatchOperation("delete_file", "a"), call_id=id) for id in call_ids]
        return [*calls, *(items.ApplyPatchCallOutput(text, call_id=id) for id in call_ids)], 0
    results = [build_parts("result", word_count, image_count), *[text] * (call_count - 1)]
    calls = [items.FunctionCall("read", "{}", call_id=id) for id in call_ids]
    outputs = [items.FunctionCallOutput(result, call_id=id) for id, result in zip(call_ids, results, strict=True)]
    return [*calls, *outputs], image_count


def assert_invariant(context, labels, total_image_count):
    transcript = context.transcript
    contents = [turn.content for turn in transcript.turns]
    contents += [call.result for turn in transcript.turns for call in turn.exchanges]
    parts = [part for content in contents for part in content]
    text = "\n".join(part for part in parts if isinstance(part, str))
    for label in labels:
        assert f"<{label}>" in text and f"</{label}>" in text
    dropped_image_count = total_image_count - sum(isinstance(part, Image) for part in parts)
    assert (f"Images dropped: {dropped_image_count}." in text) == (dropped_image_count > 0)


async def replay_history(history, limits):
    context = Context("project", UninformativeModel(), RENDER_OPTIONS, SEALER)
    compactor = Compactor(CompactionSettings(), None, SEALER, None)
    ids = (f"call_{index}" for index in itertools.count())
    total_image_count = 0
    for index, turn in enumerate(history):
        request = build_parts(f"request {index}", turn["request_words"], turn["image_count"])
        additions = [([items.Message("user", request)], turn["image_count"])]
        additions += [build_step(ids, *step) for step in turn["steps"]]
        labels = ["request 0", f"request {index}", *([f"request {index - 1}", f"reply {index - 1}"] if index else [])]
        for added_items, image_count in additions:
            context.extend(added_items)
            total_image_count += image_count
            if turn["is_compacted"] or index == len(history) - 1:
                context.extend([(await compactor.compact(context, limits, "resp_1", None, False)).item])
                assert_invariant(context, labels, total_image_count)
                assert context.token_counter.size.tokens <= limits.window_tokens
        [reply] = build_parts(f"reply {index}", turn["reply_words"], 0)
        context.extend([items.Message("assistant", [items.OutputText(reply.text)])])


@settings(max_examples=300)
@given(st.lists(turns, min_size=1, max_size=4), st.sampled_from([(1000, 3000), (3000, 3000), (6000, 50_000)]))
def test_compaction_drops_no_task_image_or_referenced_reply_silently(history, sizes):
    threshold, window = sizes
    asyncio.run(replay_history(history, TokenLimits(threshold, window, fixed_tokens=0)))

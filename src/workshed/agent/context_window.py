"""Keeps the prompt within the model's context window, by compacting or truncating the context."""

import asyncio
import math

from workshed.agent.run import Run
from workshed.context.compaction.blocks import split_into_blocks
from workshed.context.compaction.compactor import TokenLimits
from workshed.context.compaction.plan import MIN_BLOCK_TOKENS, find_newest_request
from workshed.context.compaction.truncation import truncate_block
from workshed.context.compaction_state import is_instruction
from workshed.models.errors import ContextWindowExceededError
from workshed.telemetry.spans import Span
from workshed.wire.items import AdditionalTools

# The fraction of the window that a prompt may fill. The rest is reserved for the reply, within the next two limits.
USABLE_FRACTION = 0.8
MAX_REPLY_RESERVE_TOKENS = 32_000
# Of the tokens that instructions and tools leave, which matters where those take most of the window.
MAX_REPLY_RESERVE_FRACTION = 0.4
# The compaction threshold if the request sets none and the window is unknown.
DEFAULT_THRESHOLD_TOKENS = 100_000
# The threshold of a requested compaction, as a fraction of the prompt. A compaction aims for half of its threshold.
REQUESTED_THRESHOLD_FRACTION = 2 / 3
# The limit after the backend has refused a prompt, as a fraction of that prompt.
OVERFLOW_FRACTION = 0.6
# Truncation goes well below the limit, so that the prompt's prefix is then stable for several steps.
TRUNCATION_FRACTION = 0.75


async def fit_prompt(run: Run) -> None:
    """Shrink the context if the prompt exceeds its threshold. Raises `ContextWindowExceededError` if it cannot fit."""
    window_tokens = await run.context.model.get_context_window()
    run.state.has_token_limit = bool(window_tokens or run.request.context_management)
    if not run.state.has_token_limit:
        return
    prompt_tokens, usable_tokens = run.count_prompt_tokens(), _compute_usable_tokens(run, window_tokens)
    default_threshold = usable_tokens if window_tokens else DEFAULT_THRESHOLD_TOKENS
    requested_thresholds = (entry.compact_threshold or default_threshold for entry in run.request.context_management)
    threshold = min([usable_tokens, *requested_thresholds])
    if prompt_tokens <= threshold:
        return
    # Repeating a compaction is useless until the transcript has grown. This compares two estimates, because a count
    # that the backend reported in between may be on another scale.
    has_grown = run.context.token_counter.size.tokens - run.state.tokens_after_shrinking > threshold / 4
    if prompt_tokens <= usable_tokens and not has_grown:
        return
    if not await _shrink_context(run, threshold, usable_tokens) and _exceeds_window(run, window_tokens):
        raise ContextWindowExceededError(
            f"it has about {round(prompt_tokens)} tokens, and the window has {window_tokens}. "
            "Set 'context_management' to compact it."
        )


async def recover_from_overflow(run: Run) -> bool:
    """Shrink the context after the backend has refused the prompt as too long. Return True if it became smaller."""
    usable_tokens = _compute_usable_tokens(run, await run.context.model.get_context_window())
    max_tokens = min(usable_tokens, run.count_prompt_tokens() * OVERFLOW_FRACTION)
    previous_tokens = run.context.token_counter.size.tokens
    return await _shrink_context(run, max_tokens, max_tokens) and run.state.tokens_after_shrinking < previous_tokens


async def compact_on_request(run: Run, file_owner_id: str | None = None) -> None:
    """Add a compaction item to the output, even if it saves no tokens.

    `file_owner_id` is the stored response whose deletion removes the history file. It defaults to the run's own.
    """
    run.sync_context()
    usable_tokens = _compute_usable_tokens(run, await run.context.model.get_context_window())
    threshold = min(usable_tokens, run.count_prompt_tokens() * REQUESTED_THRESHOLD_FRACTION)
    await _compact_context(run, threshold, usable_tokens, is_requested=True, file_owner_id=file_owner_id)


async def _shrink_context(run: Run, threshold: float, usable_tokens: float) -> bool:
    """Compact or truncate the context. Return False if the request allows neither.

    A context that the server enlarged, by hosted calls or by erasing a compaction, is compacted by default.
    """
    has_grown_on_server = run.state.hosted_call_count or run.history_version.has_erased_compaction
    if run.request.context_management or (has_grown_on_server and run.request.truncation != "auto"):
        await _compact_context(run, threshold, usable_tokens)
    elif run.request.truncation == "auto":
        target_tokens = usable_tokens * TRUNCATION_FRACTION / run.context.token_counter.estimate_ratio
        await asyncio.to_thread(_truncate_context, run, target_tokens)
    else:
        return False
    run.state.tokens_after_shrinking = run.context.token_counter.size.tokens
    if _exceeds_window(run, window_tokens := await run.context.model.get_context_window()):
        raise ContextWindowExceededError(
            f"the part that cannot be shortened has about {round(run.count_prompt_tokens())} tokens, "
            f"and the window has {window_tokens}."
        )
    return True


async def _compact_context(
    run: Run, threshold: float, usable_tokens: float, is_requested: bool = False, file_owner_id: str | None = None
) -> None:
    limits = TokenLimits(threshold, usable_tokens, run.fixed_size.tokens)
    is_history_durable = await _index_history_file(run, file_owner_id)
    with Span("compaction") as span:
        result = await run.compactor.compact(run.context, limits, run.response.id, run.container, is_history_durable)
        run.record_step("compaction", span, result.usage)
    if result.is_smaller or is_requested:
        run.builder.add_item(result.item)
        await asyncio.to_thread(run.sync_context)


async def _index_history_file(run: Run, owner_id: str | None) -> bool:
    """Index the file in which a compaction will put the dropped text. Return True if that file outlives the run."""
    if not ((container := run.container) and container.record.automatic):
        return False
    owner_id = owner_id or (run.response.id if run.response.store else None)
    await run.journal.record_history_file(container, owner_id)
    if not owner_id and container.record.is_temporary and (origin := run.context.origin):
        # The file outlives this unstored response, so a deletion in the stored history must find it too.
        await run.journal.record_history_file(container, origin.id)
    return bool(owner_id) or container.record.is_temporary


def _truncate_context(run: Run, target_tokens: float) -> None:
    """Drop the oldest blocks from the context, except instructions and the newest request. The log is unchanged."""
    context = run.context
    instructions = [item for item in context.items if is_instruction(item)]
    other_items = (item for item in context.items if not is_instruction(item) and not isinstance(item, AdditionalTools))
    blocks = list(split_into_blocks(other_items, context.render_options))
    request_block = find_newest_request(blocks)
    remaining_tokens = target_tokens - _estimate_overhead_tokens(run) - (request_block.tokens if request_block else 0)
    if blocks and blocks[-1].is_step and blocks[-1].tokens > remaining_tokens:
        blocks[-1] = truncate_block(blocks[-1], max(remaining_tokens, MIN_BLOCK_TOKENS)) or blocks[-1]
    retained_blocks = []
    for block in reversed(blocks):
        remaining_tokens -= 0 if block is request_block else block.tokens
        if remaining_tokens >= 0 or block is request_block or block is blocks[-1]:
            retained_blocks.append(block)
    context.truncate_to([*instructions, *(item for block in reversed(retained_blocks) for item in block.items)])


def _compute_usable_tokens(run: Run, window_tokens: int | None) -> float:
    """Return the size of the window minus the reserve for the reply."""
    if not window_tokens:
        return math.inf
    overhead_tokens = _estimate_overhead_tokens(run) * run.context.token_counter.estimate_ratio
    free_tokens = max(window_tokens - overhead_tokens, 0)
    reserves = window_tokens * (1 - USABLE_FRACTION), MAX_REPLY_RESERVE_TOKENS, free_tokens * MAX_REPLY_RESERVE_FRACTION
    return window_tokens - min(reserves)


def _estimate_overhead_tokens(run: Run) -> float:
    """Estimate the tokens of the instructions, system messages and tools, which cannot be shortened."""
    return run.fixed_size.tokens + run.context.transcript.estimate_system_tokens()


def _exceeds_window(run: Run, window_tokens: int | None) -> bool:
    """Return True if the prompt is too long to send.

    For a backend that reports an overflow itself, and does not truncate silently, the lower of two estimates counts.
    """
    if not window_tokens:
        return False
    if run.context.model.profile.truncates_silently:
        return run.count_prompt_tokens() > window_tokens
    return run.context.token_counter.count_tokens_optimistically(run.fixed_size) > window_tokens

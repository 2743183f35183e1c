"""Token counts without a tokenizer: estimates from the text, corrected by the counts that the backend reports."""

import copy
from typing import NamedTuple

from workshed.models.base import CHARACTERS_PER_TOKEN, Content
from workshed.models.tokens import IMAGE_TOKENS, estimate_tokens

# What a chat template adds around each message or call.
FRAME_CHARACTERS = 40
# What a chat template may add to any prompt. It is no evidence of how the backend tokenizes text.
TEMPLATE_TOKENS = 250
# Hardly any text has longer tokens on average.
MAX_CHARACTERS_PER_TOKEN = 4.5
MAX_ESTIMATE_RATIO = 3


class PromptSize(NamedTuple):
    """The size of part of a prompt. `tokens` is an uncorrected estimate."""

    characters: int = 0
    tokens: float = 0


class TokenCounter:
    """Tracks the size of a growing transcript.

    The parameter `fixed_size` is the size of the rest of the prompt: the request's instructions and tools.
    """

    def __init__(self, estimate_ratio: float = 1) -> None:
        # The backend's tokens per estimated token, as last observed. It is at least 1.
        self.estimate_ratio = estimate_ratio
        # The difference between the backend's last count and the estimate that `estimate_ratio` gives for it.
        self._offset_tokens = 0.0
        self._size = PromptSize()
        self._unmeasured: list[Content] = []

    def copy(self) -> TokenCounter:
        clone = copy.copy(self)
        clone._unmeasured = self._unmeasured.copy()
        return clone

    def add(self, content: Content) -> None:
        self._unmeasured.append(content)

    @property
    def size(self) -> PromptSize:
        """The size of all added content. It is measured on demand, since one large estimate is faster than many."""
        if self._unmeasured:
            characters, tokens = measure_content(*self._unmeasured)
            self._size = PromptSize(self._size.characters + characters, self._size.tokens + tokens)
            self._unmeasured = []
        return self._size

    def calibrate(self, reported_tokens: int, fixed_size: PromptSize) -> None:
        """Correct later counts by the backend's count of the current prompt."""
        estimated_tokens = self.size.tokens + fixed_size.tokens
        ratio = (reported_tokens - TEMPLATE_TOKENS) / max(estimated_tokens, 2 * TEMPLATE_TOKENS)
        self.estimate_ratio = min(max(ratio, 1), MAX_ESTIMATE_RATIO)
        self._offset_tokens = reported_tokens - estimated_tokens * self.estimate_ratio

    def count_tokens(self, fixed_size: PromptSize) -> float:
        """Return the prompt's tokens: the backend's last count, plus a corrected estimate of what was added since."""
        corrected_tokens = (self.size.tokens + fixed_size.tokens) * self.estimate_ratio + self._offset_tokens
        return max(corrected_tokens, self.size.characters / MAX_CHARACTERS_PER_TOKEN + fixed_size.tokens / 2)

    def count_tokens_optimistically(self, fixed_size: PromptSize) -> float:
        """Return `count_tokens`, or the count at the usual characters per token if that is lower."""
        return min(self.count_tokens(fixed_size), (self.size.characters + fixed_size.characters) / CHARACTERS_PER_TOKEN)

    def compute_scale(self, fixed_size: PromptSize) -> float:
        """Return the factor from estimated to counted tokens for the whole prompt. It can be as low as 0.5."""
        return max(0.5, self.count_tokens(fixed_size) / (self.size.tokens + fixed_size.tokens))


def estimate_text_tokens(text: str) -> float:
    """Estimate at least one token per `CHARACTERS_PER_TOKEN`, since an underestimate overflows the window."""
    return max(estimate_tokens(text.encode()), len(text) / CHARACTERS_PER_TOKEN)


def measure_content(*contents: Content) -> PromptSize:
    """Estimate the total size of `contents`, each of which is one message or call."""
    texts = [part for content in contents for part in content if isinstance(part, str)]
    text, frame_characters = "".join(texts), FRAME_CHARACTERS * len(contents)
    image_tokens = IMAGE_TOKENS * (sum(map(len, contents)) - len(texts))
    return PromptSize(
        len(text) + frame_characters + image_tokens,
        estimate_text_tokens(text) + frame_characters / CHARACTERS_PER_TOKEN + image_tokens,
    )


def truncate_middle(text: str, max_tokens: float) -> str:
    """Replace the middle of `text` with a marker, so that the result has about `max_tokens` at most."""
    if (text_tokens := estimate_text_tokens(text)) <= max_tokens:
        return text
    side_length = max(0, int(len(text) * max_tokens / text_tokens) // 2 - 12)
    return f"{text[:side_length]}... {len(text) - 2 * side_length} chars left out ...{text[len(text) - side_length :]}"

"""The truncation of a command's output."""

import re

from hypothesis import given
from hypothesis import strategies as st

from workshed.sandbox.guest.common.capture import Capture

writes = st.lists(st.tuples(st.sampled_from([0, 1]), st.text("ab\né😀", max_size=40)), max_size=20)


@given(writes, st.integers(1, 60))
def test_retained_and_omitted_text_add_up_to_the_input(writes, max_length):
    capture, full_texts = Capture(max_length), ["", ""]
    for stream, text in writes:
        capture.streams[stream].append(text)
        full_texts[stream] += text
    retained_lengths = []
    for truncated_text, text in zip(capture.get_truncated(), full_texts, strict=True):
        head, *rest = re.split(r"\.\.\. (\d+) chars truncated \.\.\.", truncated_text)
        omitted_length, tail = (int(rest[0]), rest[1]) if rest else (0, "")
        assert text == head + text[len(head) : len(head) + omitted_length] + tail
        assert len(head) + omitted_length + len(tail) == len(text)
        retained_lengths.append(len(head) + len(tail))
    assert sum(retained_lengths) == min(max_length, len(full_texts[0] + full_texts[1]))
    assert retained_lengths[1] >= min(max_length // 2, len(full_texts[1]))

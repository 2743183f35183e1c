"""Token estimates."""

import pytest

from workshed.models.tokens import IMAGE_TOKENS, estimate_tokens


@pytest.mark.parametrize(
    ("text", "expected_tokens"),
    [
        ("", 0),
        ("word ", 90),
        ("12,", 255),
        ("模", 90),
        ("Ab ", 62),
        ("aB ", 142),
        ("a1 ", 127),
        ("1a ", 207),
        ("1A ", 221),
        ("aB7 ", 242),
    ],
)
def test_byte_cost_depends_on_class_and_previous_class(text, expected_tokens):
    assert estimate_tokens(text.encode() * 100) == expected_tokens


def test_image_cost_is_independent_of_size():
    small, large = (estimate_tokens(b'"data:image/png;base64,' + b"QUJD" * count + b'"') for count in (1, 10_000))
    assert IMAGE_TOKENS < small == large < IMAGE_TOKENS + 10


def test_sampled_estimate_is_close_to_full_estimate():
    prose, numbers = b"The quick brown fox. " * 1000, b"3.14159,2.71828\n" * 1000
    expected_tokens = 150 * (estimate_tokens(prose) + estimate_tokens(numbers))
    assert abs(estimate_tokens(prose * 150 + numbers * 150) / expected_tokens - 1) < 0.01

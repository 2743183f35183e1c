"""How much of a secret a container can read by requesting every byte range around it."""

import itertools
import json
from contextlib import suppress
from urllib.parse import quote

import pytest

from workshed.egress.policy import Policy, Secret
from workshed.egress.proxy import ranges
from workshed.egress.proxy.body_decoding import redact_body
from workshed.egress.proxy.messages import MalformedMessageError
from workshed.egress.routes import BlockedError

PADDING = b"\n" * 200
START = len(PADDING)


def get_host_secrets(secret_value, host):
    return Policy(["*.test"], [Secret("KEY", "api.test", "placeholder_1", secret_value)]).get_host_secrets(host)


def serve_range(content, first, last):
    """Return the body and the `Content-Range` of the host's response."""

    async def read_body():
        yield content[first : last + 1]

    return read_body(), b"bytes %d-%d/%d" % (first, last, len(content))


async def list_visible_indexes(body, first, secret_length):
    data = b"".join([chunk async for chunk in body])
    return [index for index, byte in enumerate(data, first - START) if 0 <= index < secret_length and byte != ord("*")]


@pytest.mark.parametrize("secret_value", ["hunter22", "dummy-value-0123"])
@pytest.mark.parametrize("max_range_bytes", [1000, 100], ids=["whole range", "host truncates the range"])
async def test_widened_ranges_reveal_nothing(secret_value, max_range_bytes):
    content, secrets = PADDING + secret_value.encode() + PADDING, get_host_secrets(secret_value, "api.test")
    for first, length in itertools.product(range(100, START + 20), (1, 7, 150)):
        redactor, requested = secrets.create_redactor(), ranges.ByteRange(first, first + length - 1)
        host_first, host_last = ranges.ByteRange.parse(requested.format_widened(redactor.max_encoding_length))
        body, content_range = serve_range(content, host_first, min(host_last, host_first + max_range_bytes))
        body = ranges.slice_body(
            redact_body(body, redactor), requested.locate(content_range, redactor.max_encoding_length)
        )
        assert not await list_visible_indexes(body, first, len(secret_value))


@pytest.mark.parametrize("header", [b"bytes=500-", b"bytes=500-4095", b"bytes=-500"])
def test_range_with_unknown_total_is_never_truncated(header):
    with pytest.raises(MalformedMessageError):
        ranges.ByteRange.parse(header).locate(b"bytes 440-999/*", 60)
    assert ranges.ByteRange(500, 939).locate(b"bytes 440-999/*", 60).content_range == b"bytes 500-939/*"


@pytest.mark.parametrize(
    ("secret_value", "stored_text", "max_end_bytes"),
    [
        pytest.param("dummy-value-0123", "dummy-value-0123", 4, id="16 bytes"),
        pytest.param("hunter22".ljust(16), "hunter22", 2, id="8 bytes and padding"),
        pytest.param("dummyvaléééééééé", json.dumps("dummyvaléééééééé")[1:-1], 4, id="long JSON encoding"),
        pytest.param("dummy++++++value", quote("dummy++++++value"), 4, id="long URL encoding"),
        pytest.param("u" * 40 + ":dummy-value-0123", "u" * 40 + ":dummy-value-0123", 4, id="16-byte password"),
        pytest.param("dummy-value-" + "0123456789" * 4, "dummy-value-" + "0123456789" * 4, 8, id="52 bytes"),
    ],
)
async def test_signed_ranges_reveal_only_the_ends_of_a_secret(secret_value, stored_text, max_end_bytes):
    content, length, visible_indexes = PADDING + stored_text.encode() + PADDING, len(stored_text), set()
    secrets = get_host_secrets(secret_value, "other.test")
    for first, stop in itertools.combinations([1, *range(START - 1, START + length + 2), len(content) - 1], 2):
        redactor = secrets.create_redactor()
        with suppress(BlockedError):
            body = await ranges.check_edges(*serve_range(content, first, stop - 1), redactor)
            visible_indexes.update(await list_visible_indexes(redact_body(body, redactor), first, length))
    # The byte that completes a marker is never sent, but a blocked range confirms a guess at it.
    assert visible_indexes <= {*range(max_end_bytes - 1), *range(length - max_end_bytes + 1, length)}

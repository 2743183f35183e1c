"""Redaction, decompression and insertion of secrets, without a proxy."""

import base64
import gzip
import itertools
import json
import zlib
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workshed.egress.policy import MAX_SECRET_USES, HostSecrets, Secret
from workshed.egress.proxy import body_decoding
from workshed.egress.proxy.messages import MalformedMessageError
from workshed.egress.proxy.streams import TimeSlicer
from workshed.egress.redaction import Redactor, SecretEncodings, check_secret_is_redactable
from workshed.egress.routes import BlockedError
from workshed.wire.errors import ApiError

# A small alphabet, so that secrets overlap themselves, each other and the surrounding text.
secrets = st.text("ab/", min_size=2, max_size=9)
split_indexes = st.lists(st.integers(0, 60), max_size=8)


def split_at(data, split_indexes):
    return [data[start:end] for start, end in itertools.pairwise([0, *sorted(split_indexes), len(data) + 60])]


def redact_in_chunks(values, data, split_indexes):
    redactor = Redactor(SecretEncodings(values))
    return b"".join(map(redactor.feed, split_at(data, split_indexes))) + redactor.feed(b"", last=True)


@given(st.lists(secrets, min_size=1, max_size=3), st.data(), split_indexes)
def test_secrets_are_redacted_at_any_chunk_boundary(values, data, split_indexes):
    text = "".join(data.draw(st.lists(st.sampled_from([*values, "a", "b", " "]), max_size=12))).encode()
    redacted = redact_in_chunks(values, text, split_indexes)
    assert not any(value.encode() in redacted for value in values)
    assert all(after in (before, ord("*")) for before, after in zip(text, redacted, strict=True))


@given(secrets, st.text("xyz* \n"), st.text("xyz* \n"), split_indexes)
def test_only_the_secret_is_redacted(value, before, after, split_indexes):
    assert (
        redact_in_chunks([value], f"{before}{value}{after}".encode(), split_indexes)
        == f"{before}{'*' * len(value)}{after}".encode()
    )


@given(split_indexes)
def test_secret_with_another_as_prefix_is_fully_redacted(split_indexes):
    assert (
        redact_in_chunks(["key-one", "key-one-and-more"], b"<key-one-and-more>", split_indexes) == b"<****************>"
    )


@given(
    st.text("az~?é😀", min_size=8, max_size=20),
    st.binary(max_size=5),
    st.binary(max_size=5),
    split_indexes,
    st.booleans(),
)
def test_base64_is_redacted_at_any_alignment(value, before, after, split_indexes, url_safe):
    encoded = base64.b64encode(before + value.encode() + after, b"-_" if url_safe else None)
    # Every character is redacted except those that also encode adjacent bytes.
    assert redact_in_chunks([value], encoded, split_indexes).count(b"*") >= len(value.encode()) * 4 // 3 - 1


@pytest.mark.parametrize("escape", [quote, json.dumps, lambda text: quote(text, safe="")])
def test_escaped_encodings_are_redacted(escape):
    value = 'dummy/"töken"+='
    assert b"dummy" not in redact_in_chunks([value], escape(value).encode(), [])


@pytest.mark.parametrize(
    ("value", "echo"),
    [
        ("dummy-token ", "dummy-token"),
        ("Bearer dummy-token-0123456789", "dummy-token-0123456789"),
        ("dummy+to&ken", r"dummy+to\u0026ken"),
        ("dummy+to&ken", r"dummy\u002Bto\u0026ken"),
        ("dummy+to/ken", "dummy%2bto%2fken"),
    ],
)
def test_server_specific_encodings_are_redacted(value, echo):
    assert redact_in_chunks([value], echo.encode(), [7]) == b"*" * len(echo)


def test_redactor_buffers_only_the_last_word():
    redactor = Redactor(SecretEncodings(["dummy-token"]))
    assert redactor.feed(b"data: 1\n\n") == b"data: 1\n\n"
    assert redactor.feed(b"a dum") == b"a "
    assert redactor.feed(b"p, ") == b"dump, "
    assert len(redactor.feed(b"x" * 1000)) > 950


def test_buffering_does_not_depend_on_secret_prefix():
    assert Redactor(SecretEncodings(["dummy-token"])).feed(b"<dum") == Redactor(SecretEncodings(["other-token"])).feed(
        b"<dum"
    )


async def inflate(chunks):
    async def read_chunks():
        for chunk in chunks:
            yield chunk

    return [part async for part in body_decoding.inflate_body(read_chunks(), TimeSlicer())]


@pytest.mark.parametrize(
    "size", [0, 1, body_decoding.STEP_BYTES, body_decoding.STEP_BYTES + 1, 40 * body_decoding.STEP_BYTES]
)
@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
async def test_inflate_yields_bounded_chunks(size, compress):
    parts = await inflate(split_at(compress(bytes(size)) * 2, [3, 50]))
    assert b"".join(parts) == bytes(2 * size) and max(map(len, parts)) <= body_decoding.STEP_BYTES


@pytest.mark.parametrize("body", [gzip.compress(b"text", mtime=0)[:-5], b"not compressed"])
async def test_corrupt_compressed_body_raises(body):
    with pytest.raises(MalformedMessageError):
        await inflate([body])


def test_secret_references_in_header_are_substituted():
    secrets, used_names = HostSecrets([Secret("KEY", "api.test", "placeholder_1", r"\1$KEY")]), []
    assert (
        secrets.insert_secrets(b"X", b"placeholder_1,$KEY,${KEY},$KEYS", used_names) == rb"\1$KEY,\1$KEY,\1$KEY,$KEYS"
    )
    assert secrets.insert_secrets(b"Authorization", b"Basic $KEY", used_names) == rb"Basic \1$KEY"
    with pytest.raises(BlockedError):
        secrets.insert_secrets(b"X", b"$KEY " * (MAX_SECRET_USES + 1), [])


@pytest.mark.parametrize("value", ["1234", "a1b2c3d", "12345678", "password", "      a1      "])
def test_short_secret_is_rejected(value):
    with pytest.raises(ApiError, match="needs 16 characters"):
        check_secret_is_redactable(value, "value")


@pytest.mark.parametrize("value", ["hunter22", "1234567890123456"])
def test_mixed_or_long_secret_is_accepted(value):
    check_secret_is_redactable(value, "value")

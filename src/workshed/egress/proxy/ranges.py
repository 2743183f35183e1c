"""Range requests under redaction. A range could split a secret, so it is widened, redacted and then sliced."""

import re
from collections.abc import AsyncIterator
from typing import NamedTuple

from workshed.egress.proxy.messages import MalformedMessageError
from workshed.egress.redaction import Redactor
from workshed.egress.routes import BlockedError

_RANGE_HEADER = re.compile(rb"bytes=(?:(\d{1,19})-(\d{0,19})|-(\d{1,19}))")
_CONTENT_RANGE_HEADER = re.compile(rb"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)")
# The error of S3 and compatible stores when a signed header was modified.
_SIGNATURE_MISMATCH = b"<Code>SignatureDoesNotMatch</Code>"
_UNSEARCHABLE = "its range cannot be searched for secrets"
MAX_PREFIX_BYTES = 2**16


class SignedRangeError(Exception):
    """The host rejected a widened range, because the request's signature covers the original `Range` header."""


class BodySlice(NamedTuple):
    """The part of the host's body that the client gets. A `length` of 0 means that the range is unsatisfiable."""

    offset: int
    length: int
    content_range: bytes


class ByteRange(NamedTuple):
    """A requested range, inclusive. If `first` is None, `last` is the length of a suffix."""

    first: int | None
    last: int | None

    @classmethod
    def parse(cls, header: bytes) -> ByteRange | None:
        """Return None unless `header` is a single range. HTTP allows a server to ignore others and send everything."""
        if not (match := _RANGE_HEADER.fullmatch(header)):
            return None
        last = match[2] or match[3]
        return cls(int(match[1]) if match[1] else None, int(last) if last else None)

    def format_widened(self, margin: int) -> bytes:
        first = b"" if self.first is None else b"%d" % max(0, self.first - margin)
        return b"bytes=%b-%b" % (first, b"" if self.last is None else b"%d" % (self.last + margin))

    def locate(self, content_range: bytes, margin: int) -> BodySlice:
        """Return the part of the host's widened range that the client gets.

        It stays `margin` bytes away from each cut edge, even if the host sent less than was requested.
        """
        start, end, total, is_start_cut, is_end_cut = _parse_content_range(content_range)
        first = max(0, end + 1 - (self.last or 0)) if self.first is None else self.first
        last = end if self.first is None or self.last is None else min(end, self.last)
        if first > last:
            return BodySlice(0, 0, b"bytes */" + total)
        # Without a total, the client would take a truncated range for the end of the object.
        if total == b"*" and last > end - margin:
            raise MalformedMessageError(_UNSEARCHABLE)
        first, last = max(first, start + margin * is_start_cut), min(last, end - margin * is_end_cut)
        if first > last:
            raise MalformedMessageError(_UNSEARCHABLE)
        return BodySlice(first - start, last + 1 - first, b"bytes %d-%d/%b" % (first, last, total))


def _parse_content_range(header: bytes) -> tuple[int, int, bytes, bool, bool]:
    """Return the first and last offset, the total, and whether the object continues before and after the range."""
    if not (match := _CONTENT_RANGE_HEADER.fullmatch(header)):
        raise MalformedMessageError(_UNSEARCHABLE)
    first, last, total = int(match[1]), int(match[2]), match[3]
    return first, last, total, first > 0, total != b"%d" % (last + 1)


async def check_signature_error(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Read the `body` of a 403. Raise `SignedRangeError` if it reports a bad signature, or else replay it."""
    prefix = await _read_prefix(body, MAX_PREFIX_BYTES)
    if len(prefix) < MAX_PREFIX_BYTES and _SIGNATURE_MISMATCH in prefix:
        raise SignedRangeError

    async def replay_body() -> AsyncIterator[bytes]:
        yield prefix
        async for chunk in body:
            yield chunk

    return replay_body()


async def check_edges(body: AsyncIterator[bytes], content_range: bytes, redactor: Redactor) -> AsyncIterator[bytes]:
    """Replay the `body` of a signed range. Raise `BlockedError` if an edge may cut a secret.

    Redacting such an edge would corrupt data that only resembles part of a secret. `body` must not be redacted yet: a
    redacted password would hide the end of a `user:password` secret whose start is cut off.
    """
    *_, is_start_cut, is_end_cut = _parse_content_range(content_range)
    error = BlockedError(f"the signed range {content_range.decode()} may cut a secret; request a wider range")
    read_ahead_bytes = max(MAX_PREFIX_BYTES, redactor.max_encoding_length)
    prefix = await _read_prefix(body, read_ahead_bytes)
    if is_start_cut and (redactor.may_start_in_secret(prefix) or (is_end_cut and redactor.may_lie_in_secret(prefix))):
        raise error
    if is_end_cut and len(prefix) < read_ahead_bytes and redactor.may_end_in_secret(prefix):
        raise error

    async def withhold_end(buffer: bytes) -> AsyncIterator[bytes]:
        async for chunk in body:
            buffer += chunk
            yield buffer[: -redactor.max_encoding_length]
            buffer = buffer[-redactor.max_encoding_length :]
        if is_end_cut and redactor.may_end_in_secret(buffer):
            raise error
        yield buffer

    return withhold_end(prefix)


async def _read_prefix(body: AsyncIterator[bytes], min_bytes: int) -> bytes:
    """Read at least `min_bytes`, or the whole body if it is shorter."""
    prefix = b""
    while len(prefix) < min_bytes and (chunk := await anext(body, None)) is not None:
        prefix += chunk
    return prefix


async def slice_body(chunks: AsyncIterator[bytes], body_slice: BodySlice) -> AsyncIterator[bytes]:
    start, end = body_slice.offset, body_slice.offset + body_slice.length
    async for chunk in chunks:
        yield chunk[max(0, start) : max(0, end)]
        start, end = start - len(chunk), end - len(chunk)
    if end > 0:
        raise MalformedMessageError("its range is cut short")

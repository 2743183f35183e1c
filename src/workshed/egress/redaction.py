"""Redaction of secrets in responses. A mask has the length of the text that it replaces, so offsets stay valid."""

import base64
import html
import json
import re
import string
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus

from workshed.wire.errors import ApiError

MASK = b"*"
# A shorter base64 fragment would match arbitrary text.
MIN_BASE64_LENGTH = 6
# A shorter secret may occur in ordinary content, and could be guessed by observing what is redacted.
MIN_DISTINCTIVE_LENGTH = 16
# The minimum for a secret that mixes letters with other characters, as a password does.
MIN_MIXED_LENGTH = 8
USUAL_MARKER_LENGTH, MAX_MARKER_LENGTH = 4, 8

_TOKEN_ALPHABET = f"{string.ascii_letters}{string.digits}+/=-_.~%\\".encode()
_HEADER_ALPHABET = b"\t" + bytes(range(32, 256))


def check_secret_is_redactable(value: str, param: str) -> None:
    """Raise `ApiError` for a secret that may occur in ordinary data, which redaction would then corrupt."""
    value = value.strip()
    is_mixed = any(map(str.isalpha, value)) and not value.isalpha()
    if len(value) < (MIN_MIXED_LENGTH if is_mixed else MIN_DISTINCTIVE_LENGTH):
        raise ApiError(
            f"A secret needs {MIN_DISTINCTIVE_LENGTH} characters, or {MIN_MIXED_LENGTH} if it mixes letters with other "
            "characters. It is masked wherever a response contains it, so a shorter one would corrupt other data. "
            "Pass a value that is not secret in the command instead.",
            param=param,
            code="invalid_value",
        )


class SecretEncodings:
    """The byte strings in which servers commonly echo `secrets`: plain, base64, and JSON, HTML or URL escapes."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self.marker_lengths: dict[bytes, int] = {}
        # Every encoding contains one of these, so a text without them needs no replacement.
        self.prefilter: set[bytes] = set()
        for parts in map(_split_secret, secrets):
            for encodings in map(_list_encodings, parts):
                self.marker_lengths |= dict.fromkeys(encodings, _get_marker_length(parts))
                self.prefilter |= {encoding for encoding in encodings if encoding[:-1] not in encodings}
        self.longest_first = sorted(self.marker_lengths, key=lambda encoding: (-len(encoding), encoding))
        has_other_bytes = b"".join(self.longest_first).translate(None, _TOKEN_ALPHABET)
        self.alphabet = _HEADER_ALPHABET if has_other_bytes else _TOKEN_ALPHABET


def _split_secret(secret: str) -> set[str]:
    """Return the parts that a server may echo: it trims a header, and splits `Bearer TOKEN` or `user:password`."""
    last_part = re.split(r"[ \t:]", trimmed := secret.strip() or secret)[-1]
    return {secret, trimmed, last_part if len(last_part) >= MIN_DISTINCTIVE_LENGTH else secret}


def _list_encodings(secret: str) -> set[bytes]:
    encodings: set[bytes] = set()
    # Most servers decode header bytes as Latin-1.
    for text in {secret, secret.encode().decode("latin-1")}:
        json_text = json.dumps(text)[1:-1]
        # The escaping of PHP, Go and .NET.
        variants = [json_text.replace("/", "\\/"), _escape_as_unicode("<>&", "x", json_text)]
        variants.append(_escape_as_unicode("<>&+'`", "X", json_text))
        variants += text, json_text, html.escape(text), quote(text), quote_plus(text), quote(text, safe="")
        variants.append(re.sub("%..", lambda escape: escape[0].lower(), quote_plus(text)))
        encodings.update(map(str.encode, variants))
    for encoding in _list_base64_encodings(secret.encode()):
        if len(encoding) >= MIN_BASE64_LENGTH:
            encodings |= {encoding, encoding.translate(bytes.maketrans(b"+/", b"-_")), encoding.replace(b"/", b"\\/")}
    return encodings


def _escape_as_unicode(characters: str, case: str, text: str) -> str:
    return text.translate({ord(character): f"\\u{ord(character):04{case}}" for character in characters})


def _list_base64_encodings(secret: bytes) -> Iterator[bytes]:
    """Yield the characters that depend only on `secret`, at each alignment, with and without following bytes."""
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + secret).rstrip(b"=")
        start = (offset * 8 + 5) // 6
        yield encoded[start : (offset + len(secret)) * 8 // 6]
        yield encoded[start:]


def _get_marker_length(parts: set[str]) -> int:
    """Return how many bytes at each end identify a secret at the edge of a range: at most a quarter of it.

    A container can learn these bytes, so the length depends on the shortest of `parts` and not on an encoding.
    """
    length = min(map(len, parts))
    return min(max(USUAL_MARKER_LENGTH, length // 6), MAX_MARKER_LENGTH, length // 4)


class Redactor:
    """Redacts one stream. It buffers only an unfinished last word, to keep latency low.

    It buffers the word whether or not a secret starts with it. Otherwise the timing would reveal a secret byte by byte.
    """

    def __init__(self, encodings: SecretEncodings) -> None:
        self._encodings = encodings.longest_first
        self._marker_lengths = encodings.marker_lengths
        self._prefilter = encodings.prefilter
        self._alphabet = encodings.alphabet
        self.max_encoding_length = len(self._encodings[0])
        self._buffer = b""
        # How many bytes of `_buffer` belong to a secret whose redacted start has been returned.
        self._pending_mask_length = 0

    def redact(self, text: bytes) -> bytes:
        """Redact a complete `text`, such as a header."""
        if any(map(text.__contains__, self._prefilter)):
            for encoding in self._encodings:
                text = text.replace(encoding, MASK * len(encoding))
        return text

    def may_end_in_secret(self, text: bytes) -> bool:
        """Return True if a secret's first bytes lie so near the end of `text` that the secret would run past it.

        Only those bytes are compared. A longer comparison would confirm guesses at the rest, one byte at a time.
        """
        return any(encoding[:length] in text[1 - len(encoding) :] for encoding, length in self._marker_lengths.items())

    def may_start_in_secret(self, text: bytes) -> bool:
        """Like `may_end_in_secret`, for a secret's last bytes near the start of `text`."""
        return any(encoding[-length:] in text[: len(encoding) - 1] for encoding, length in self._marker_lengths.items())

    def may_lie_in_secret(self, text: bytes) -> bool:
        """Return True if the length and the alphabet of `text` would suit the middle of a secret."""
        return len(text) < self.max_encoding_length and not text.translate(None, self._alphabet)

    def feed(self, data: bytes, last: bool = False) -> bytes:
        """Add `data` to the stream, and return the redacted bytes that can be sent. `last` flushes the buffer."""
        text = self._buffer + data
        redacted = self.redact(text)
        if self._pending_mask_length:
            redacted = MASK * self._pending_mask_length + redacted[self._pending_mask_length :]
        min_split_index = max(0, len(text) - self.max_encoding_length + 1)
        split_index = len(text) if last else min_split_index + len(text[min_split_index:].rstrip(self._alphabet))
        self._buffer, tail = text[split_index:], redacted[split_index:]
        self._pending_mask_length = len(tail) - len(tail.lstrip(MASK)) if tail != self._buffer else 0
        return redacted[:split_index]

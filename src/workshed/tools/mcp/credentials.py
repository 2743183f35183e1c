"""The parts of an MCP declaration that may contain a credential. No error message here includes their values."""

import re
from urllib.parse import parse_qsl, urlsplit

from workshed.wire.errors import ApiError
from workshed.wire.tools import McpTool

# Redacting shorter values would corrupt ordinary text.
MIN_SECRET_LENGTH = 8
REDACTED = "[redacted]"

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")
_RESERVED_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding")
_CREDENTIAL_NAME = re.compile("auth|key|token|secret|pass|cookie|credential|session|signature")
# A long run of letters with digits or both cases, or a UUID, as opposed to the name of a route or a repository.
_RANDOM_TOKEN = re.compile(r"(?=[A-Za-z]*\d|[a-z]*[A-Z]+[a-z]+[A-Z])[A-Za-z\d]{16}|[\da-f]{4}-[\da-f]{10}")
_PLAIN_WORDS = re.compile(r"[a-z_, ]*")


def parse_origin(url: str, param: str) -> str:
    """Validate `url`, and return its scheme, host and port."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc:
            return f"{parts.scheme}://{parts.netloc}"
    except ValueError:
        pass
    raise ApiError(f"'{param}' must be an http or https URL, without a user name or password.", param=param)


def build_headers(declaration: McpTool, param: str) -> dict[str, str]:
    """Validate the declaration's `headers` and `authorization`, and return them as HTTP headers."""
    headers = {name.lower(): value.strip() for name, value in (declaration.headers or {}).items()}
    if declaration.authorization:
        if "authorization" in headers:
            raise ApiError("Set 'authorization' or an Authorization header, not both.", param=f"{param}.authorization")
        headers["authorization"] = f"Bearer {declaration.authorization.strip().removeprefix('Bearer ')}"
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ApiError("A name in 'headers' has characters that HTTP does not allow.", param=f"{param}.headers")
        if name in _RESERVED_HEADERS:
            raise ApiError(f"The header '{name}' cannot be set.", param=f"{param}.headers")
        if not _HEADER_VALUE.fullmatch(value):
            raise ApiError(f"The value of the header '{name}' must be printable ASCII.", param=f"{param}.headers")
    return headers


def find_secrets(url: str, headers: dict[str, str]) -> list[str]:
    """Return the values to redact, longest first. A plain setting such as `X-Toolsets: pull_requests` is not one."""
    parts = urlsplit(url)
    secrets = set(filter(_RANDOM_TOKEN.search, re.split("[/&=]", f"{parts.path}/{parts.query}")))
    for name, value in parse_qsl(parts.query):
        if _CREDENTIAL_NAME.search(name.lower()) or _RANDOM_TOKEN.search(value):
            secrets.add(value)
    for name, value in headers.items():
        if _CREDENTIAL_NAME.search(name) or not _PLAIN_WORDS.fullmatch(value):
            secrets |= {value, value.rpartition(" ")[2]}
    return sorted((secret for secret in secrets if len(secret) >= MIN_SECRET_LENGTH), key=len, reverse=True)


def redact_secrets(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    return text

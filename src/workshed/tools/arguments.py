"""Function definitions, and the JSON arguments of their calls."""

import hashlib
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import UnsetType

from workshed.models.base import Function

EMPTY_SCHEMA: dict[str, Any] = {"type": "object", "properties": {}}
MAX_QUALIFIED_NAME_LENGTH = 64
MAX_TIMEOUT_MS = 24 * 3600 * 1000


class InvalidCallError(Exception):
    """A call that cannot be executed. The model reads the message after "Not run: ", so it must say how to retry."""


def build_object_schema(required: dict[str, Any], optional: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def build_qualified_name(name: str, namespace: str | UnsetType) -> str:
    """Join `namespace` and `name`. A result that is too long for backends ends in a digest."""
    if not namespace:
        return name
    joined = f"{namespace.rstrip('_')}__{name}"
    if len(joined) <= MAX_QUALIFIED_NAME_LENGTH:
        return joined
    return f"{joined[: MAX_QUALIFIED_NAME_LENGTH - 9]}_{hashlib.sha256(joined.encode()).hexdigest()[:8]}"


def add_group_description(first_function: Function, group_name: str, description: str | None) -> None:
    """Describe a group of functions in its first one. Backends have no groups, and repetition costs tokens."""
    if description:
        suffix = f"\n\nAbout the {group_name} tools: {description}"
        first_function.description = (first_function.description + suffix).lstrip()


def parse_arguments(arguments: str) -> dict[str, Any]:
    """Decode `arguments`. Raises `InvalidCallError` unless it is a JSON object or blank."""
    try:
        parsed = msgspec.json.decode(arguments.strip(" \t\r\n") or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidCallError(f"its arguments are not valid JSON ({error}).") from None
    if not isinstance(parsed, dict):
        raise InvalidCallError("its arguments must be a JSON object.")
    return parsed


def validate_arguments(arguments: str) -> str:
    """Return `arguments` as the model wrote it, or `{}` if it is empty. Raises `InvalidCallError`."""
    return arguments if parse_arguments(arguments) else "{}"


def sanitize_arguments(arguments: str) -> str:
    """Replace invalid `arguments` with `{}`. Backends parse past calls, so one would fail every later turn."""
    try:
        return validate_arguments(arguments)
    except InvalidCallError:
        return "{}"


def truncate_json(arguments: str, truncate: Callable[[str], str]) -> str:
    """Apply `truncate` to `arguments`, and keep the result a JSON object."""
    truncated = truncate(arguments)
    return arguments if truncated == arguments else encode_json({"shortened": truncated})


def encode_json(value: Any) -> str:
    """Encode `value` with the spacing that models use, so that a backend's prompt cache still matches."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def parse_positive_int(value: Any, max_value: int) -> int | None:
    """Convert `value` to an int, clamped to `max_value`. Return None if it is not numeric or is below 1.

    Models also write integers as floats and as strings.
    """
    try:
        return min(int(float(value)), max_value) if float(value) >= 1 else None
    except TypeError, ValueError, OverflowError:
        return None

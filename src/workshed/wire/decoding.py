"""Converts a client's JSON to typed values, with errors that name the field."""

import codecs
import re
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from workshed.wire.errors import ApiError, build_missing_parameter_error

MAX_NESTING = 128

_VALIDATION_MESSAGE = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>.*)`)?", re.DOTALL)
_MISSING_FIELD_MESSAGE = re.compile(r"Object missing required field `(.*)`")


def decode_object(body: bytes) -> dict[str, Any]:
    try:
        data = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise _build_nesting_error(None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"The request body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(data, dict):
        raise ApiError("The request body must be a JSON object.", code="invalid_json")
    return data


def drop_nulls(data: dict[str, Any]) -> dict[str, Any]:
    """Return `data` without its null fields. Clients send null for a field that they mean to omit."""
    return {key: value for key, value in data.items() if value is not None}


def convert_value[T](data: Any, target_type: type[T], *, strict: bool = True) -> T:
    """Convert `data` to `target_type`. Raise a 400 that names the invalid field."""
    try:
        return msgspec.convert(data, target_type, strict=strict)
    except msgspec.ValidationError as error:
        raise _build_validation_error(str(error)) from None


def check_names(names: Iterable[str], accepted_names: Collection[str], prefix: str = "") -> None:
    """Raise a 400 for the first of `names` that is not in `accepted_names`. `prefix` is the path of their object."""
    for name in names:
        if name not in accepted_names:
            param = f"{prefix}{name[:100]}"
            raise ApiError(f"Unknown parameter: '{param}'.", param=param, code="unknown_parameter")


def check_nesting(value: Any, param: str) -> None:
    """Raise a 400 if `value` has more than `MAX_NESTING` levels.

    Free-form JSON is encoded again at a greater stack depth, where a value that was decoded could overflow.
    """
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
        if not level:
            return
    raise _build_nesting_error(param)


def _build_nesting_error(param: str | None) -> ApiError:
    return ApiError(f"The request is nested more than {MAX_NESTING} levels deep.", param=param, code="invalid_json")


def _build_validation_error(message: str) -> ApiError:
    """Translate the `message` of a msgspec validation error into the protocol's `param` and `code`."""
    match = _VALIDATION_MESSAGE.fullmatch(message)
    assert match
    problem, path = match["problem"], (match["path"] or "").removesuffix("[...]")
    if missing_field := _MISSING_FIELD_MESSAGE.fullmatch(problem):
        return build_missing_parameter_error(f"{path}.{missing_field[1]}".lstrip("."))
    code = "invalid_type" if ", got " in problem else "invalid_value"
    return ApiError(f"Invalid '{path}': {problem[:300].replace('`', chr(39))}.", param=path or None, code=code)

"""Validates a request against an SDK's TypedDicts. Pydantic checks iterables lazily and ignores unknown keys."""

import types
from collections import abc
from functools import cache
from typing import Any, Literal, Required, Union, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict


@cache
def _get_fields(expected_type):
    annotated_hints = get_type_hints(expected_type, include_extras=True)
    return get_type_hints(expected_type), {
        name for name, hint in annotated_hints.items() if get_origin(hint) is Required
    }


def find_type_error(value, expected_type, path="$"):
    """Return a description of the first mismatch between `value` and `expected_type`, or None."""
    origin, arguments = get_origin(expected_type), get_args(expected_type)
    if expected_type in (Any, object):
        return None
    if origin in (Union, types.UnionType):
        errors = [find_type_error(value, member_type, path) for member_type in arguments]
        return max(errors, key=lambda error: error.count(".")) if all(errors) else None
    if origin is Literal:
        return None if value in arguments else f"{path} is not one of {arguments}"
    if is_typeddict(expected_type) or origin in (dict, abc.Mapping):
        if not isinstance(value, dict):
            return f"{path} is not an object"
        fields, required = (dict.fromkeys(value, arguments[1]), set()) if origin else _get_fields(expected_type)
        if mismatched_keys := (value.keys() - fields) | (required - value.keys()):
            return f"{path} has or lacks {mismatched_keys}"
        return next(
            filter(None, (find_type_error(value[name], fields[name], f"{path}.{name}") for name in value)), None
        )
    if origin:
        if not isinstance(value, list):
            return f"{path} is not a list"
        return next(filter(None, (find_type_error(member, arguments[0], f"{path}.[]") for member in value)), None)
    return (
        None
        if isinstance(value, (int, float) if expected_type is float else expected_type)
        else f"{path} is not {expected_type}"
    )

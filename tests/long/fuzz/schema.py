"""Hypothesis strategies for JSON, derived from the server's msgspec types."""

from hypothesis import strategies as st
from msgspec import inspect

EDGE_CASE_STRINGS = (
    "",
    " ",
    "\0",
    "a\0b",
    "../..",
    "%",
    "{}",
    "[" * 300,
    "\n",
    "é" * 300,
    "\U0001f600",
    "x" * 5000,
    "-1",
    "²",
)
EDGE_CASE_NUMBERS = (0, 1, -1, 2**31 - 1, 2**31, 2**63, -(2**63) - 1, 2**64, 10**30)

texts = st.sampled_from(["a", "b"]) | st.text(max_size=12) | st.sampled_from(EDGE_CASE_STRINGS)
scalars = st.none() | st.booleans() | st.sampled_from([*EDGE_CASE_NUMBERS, 0.5, 1e308, "\ud800"]) | texts
json_values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner), max_leaves=5
)


def prefer_strategy(common, rare, one_in=8):
    """Draw from `rare` once in `one_in` draws, and otherwise from `common`."""
    return st.integers(1, one_in).flatmap(lambda draw: rare if draw == one_in else common)


class StrategyFactory:
    """`hints` has, by field name, values that pass the server's first look-up, such as ids that exist."""

    def __init__(self, hints):
        self._hints = hints
        self._structs = {}

    def build_strategy(self, value_type):
        return self._build_from_info(inspect.type_info(value_type))

    def _build_from_info(self, info):
        match info:
            case inspect.Metadata():
                return self._build_from_info(info.type)
            case inspect.StructType():
                return self._structs.setdefault(info.cls, st.deferred(lambda: self._build_struct(info)))
            case inspect.UnionType():
                return st.one_of(*map(self._build_from_info, info.types))
            case inspect.ListType():
                return st.lists(self._build_from_info(info.item_type), min_size=info.min_length or 0, max_size=3)
            case inspect.DictType():
                return st.dictionaries(
                    self._build_from_info(info.key_type), self._build_from_info(info.value_type), max_size=3
                )
            case inspect.LiteralType():
                return st.sampled_from(info.values)
            case inspect.StrType():
                return texts
            case inspect.IntType():
                valid_numbers = [
                    n for n in EDGE_CASE_NUMBERS if (info.ge is None or n >= info.ge) and n <= (info.le or n)
                ]
                return st.integers(info.ge, info.le) | st.sampled_from(valid_numbers or [info.ge])
            case inspect.FloatType():
                return st.floats(info.ge, info.le, allow_nan=False, allow_infinity=False)
            case inspect.BoolType():
                return st.booleans()
            case inspect.NoneType():
                return st.none()
            case inspect.AnyType():
                return json_values
        raise NotImplementedError(info)

    def _build_struct(self, info):
        tag = {info.tag_field: st.just(info.tag)} if info.tag else {}
        required = {field.encode_name: self._build_field(field) for field in info.fields if field.required}
        optional = [field for field in info.fields if not field.required]
        # With every option set, nearly all requests would fail the same early check.
        selected_fields = st.lists(st.sampled_from(optional), max_size=3) if optional else st.just([])
        return selected_fields.flatmap(
            lambda fields: st.fixed_dictionaries(tag | required | {f.encode_name: self._build_field(f) for f in fields})
        )

    def _build_field(self, field):
        valid = self._build_from_info(field.type)
        return prefer_strategy(st.sampled_from(self._hints[field.name]), valid) if field.name in self._hints else valid


def iterate_locations(value):
    """Yield each list or dict within `value`, once with each of its indexes or keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_locations(value[key])

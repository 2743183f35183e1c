"""Parsing the front matter of `SKILL.md`."""

from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from workshed.skills.errors import SkillError
from workshed.skills.manifest import collapse_whitespace, parse_manifest


@pytest.mark.parametrize(
    ("front_matter", "name", "description"),
    [
        ("name: a\ndescription: Sorts mail. Good for: bills, ads", "a", "Sorts mail. Good for: bills, ads"),
        ("name: a\ndescription: Good for: bills\n  and ads\nlicense: MIT", "a", "Good for: bills and ads"),
        ("name: a\ndescription: >\n  One\n  two.\nargs: [x] [y]", "a", "One two."),
        ("name: a\ndescription: |-\n  One: 1\n  two.", "a", "One: 1 two."),
        ('name: "a" # why\ndescription: "Says "hi" twice"', "a", 'Says "hi" twice'),
        ("name: a\ndescription: [Draft] Sorts", "a", "[Draft] Sorts"),
        ("name: a\ndescription: `sort` things\n\tfast", "a", "`sort` things fast"),
        ("name: My_Skill 2\ndescription: d\ncreated: 2024-13-45\ntags: [a, b]", "My_Skill 2", "d"),
        ("name: no\ndescription: 1.10", "no", "1.10"),
        ("Name: a\nDescription: d", "a", "d"),
        ("name:a\ndescription:d", "a", "d"),
        ('name: a\ndescription: "x\\0y\\ud800"', "a", "x y"),
        ("name: a\ndescription: d\nx: !!python/object/apply:os.abort []", "a", "d"),
        ("name: a\ndescription: d\nx: " + "[" * 600, "a", "d"),
        ("name: 表格\ndescription: " + "d" * 3000, "表格", "d" * 3000),
    ],
    ids=lambda value: value[:30],
)
def test_front_matter_is_parsed_leniently(front_matter, name, description):
    assert parse_manifest(f"---\n{front_matter}\n---\nBody\n---\nname: z".encode())[:2] == (name, description)


@pytest.mark.parametrize("prefix", ["\ufeff", "\n\n", ""])
@pytest.mark.parametrize("line_ending", ["\r\n", "\r", " \n"])
def test_bom_and_line_endings_are_accepted(prefix, line_ending):
    text = prefix + line_ending.join(["---", "name: a", "description: d", "---"])
    assert parse_manifest(text.encode()) == ("a", "d", [])


def test_nonportable_manifest_gives_warnings():
    warnings = parse_manifest(b"---\nname: A b\ndescription: x: " + b"y" * 1100 + b"\n---").warnings
    assert all(word in warning for word, warning in zip(("YAML", "lowercase", "1024"), warnings, strict=True))


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"# Title", "must start with front matter"),
        (b"---\nname: a\ndescription: d", "no closing"),
        (b"---\nname: a\n---", "no 'description'"),
        (b"---\nname: ''\ndescription: d\n---", "no 'name'"),
        (b"---\nname: " + b"n" * 300 + b"\ndescription: d\n---", "longer than 256"),
        ("---\nname: a\ndescription: d\n---".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_invalid_manifest_error_gives_reason(content, expected_error):
    with pytest.raises(SkillError, match=expected_error):
        parse_manifest(content)


@given(st.text(min_size=1, max_size=80).filter(collapse_whitespace))
def test_yaml_dump_round_trips(text):
    front_matter = yaml.safe_dump({"name": "a", "description": text})
    assert parse_manifest(f"---\n{front_matter}---\n".encode()).description == collapse_whitespace(text)


@given(st.lists(st.sampled_from(["name", "description", *":\n \t\"'[]{}#&*!|>-\\aU9%"]), max_size=30))
def test_any_front_matter_is_parsed_or_rejected(tokens):
    with suppress(SkillError):
        manifest = parse_manifest(f"---\nname: {''.join(tokens)}\ndescription: {''.join(tokens)}\n---\n".encode())
        assert manifest.name and manifest.description and "\n" not in manifest.name + manifest.description

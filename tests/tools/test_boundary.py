"""The packages above `tools` treat all tools alike, so that a new tool needs no change in them."""

import ast
import re
from pathlib import Path

import pytest

import workshed
from workshed.tools.registry import TOOL_TYPES

STRUCT_TYPES = [struct_type for tool in TOOL_TYPES for struct_type in (*tool.declaration_types, *tool.item_types)]
CLASS_NAMES = {struct_type.__name__ for struct_type in STRUCT_TYPES}
TYPE_TAGS = {struct_type.__struct_config__.tag for struct_type in STRUCT_TYPES}
# A module, or a package such as `mcp`, directly in `workshed.tools`.
MODULE_NAMES = {".".join(type(tool).__module__.split(".")[:3]) for tool in TOOL_TYPES}
HOSTED_TOOL_WORD = re.compile("shell|interpreter|mcp", re.IGNORECASE)


def list_tool_references(source):
    """Return each import, identifier and string in `source` that refers to a particular tool."""
    references = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import() | ast.ImportFrom():
                paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
                references += [path for path in paths if ".".join(path.split(".")[:3]) in MODULE_NAMES]
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name) | ast.FunctionDef(name=name):
                references += [name] if name in CLASS_NAMES or HOSTED_TOOL_WORD.search(name) else []
            case ast.Constant(value=str(text)) if text in TYPE_TAGS:
                references.append(text)
    return references


@pytest.mark.parametrize("package", ["agent", "context", "runs"])
def test_package_refers_to_no_particular_tool(package):
    paths = list(Path(workshed.__file__).with_name(package).rglob("*.py"))
    references = {path.name: found for path in paths if (found := list_tool_references(path.read_text()))}
    assert paths and references == {}


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(item, items.FunctionCall)",
        "from workshed.wire.tools import ApplyPatchTool as Patch",
        "from workshed.tools import apply_patch",
        "import workshed.tools.function",
        "item.type == 'tool_search_call'",
        "run.shell.abandon()",
    ],
)
def test_reference_is_detected(source):
    assert list_tool_references(source)

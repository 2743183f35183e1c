"""Reads the manual's pages and their fenced code blocks."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^( *)(`{3,})(\w*)\n(.*?)^\1\2$", re.MULTILINE | re.DOTALL)


def get_page_name(page):
    return str(page.relative_to(ROOT))


def list_code_blocks(page):
    """Return the language and the text of each code block, in order."""
    return [(match[3], textwrap.dedent(match[4])) for match in CODE_BLOCK_PATTERN.finditer(page.read_text())]


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())

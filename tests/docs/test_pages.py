"""Static checks of every page: links, settings and generated text."""

import re
import subprocess
import sys

import pytest

from tests.docs.pages import PAGES, ROOT, get_page_name, list_code_blocks, read_prose
from tests.support.hosts import CertificateAuthority
from workshed.settings import load_settings

for_each_page = pytest.mark.parametrize("page", PAGES, ids=get_page_name)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_each_page
def test_relative_links_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


@for_each_page
def test_toml_examples_are_valid_settings(page, tmp_path):
    CertificateAuthority(tmp_path).pem_path.rename(tmp_path / "company-ca.pem")
    for language, text in list_code_blocks(page):
        # Codex's configuration is TOML too.
        if language == "toml" and "model_providers" not in text:
            (tmp_path / "workshed.toml").write_text(text)
            load_settings(tmp_path / "workshed.toml")


def test_modules_on_the_architecture_page_exist():
    paths = re.findall(r"`([\w/]+\.py)`", read_prose(ROOT / "docs/development/architecture.md"))
    assert paths
    assert [path for path in paths if not (ROOT / "src/workshed" / path).exists()] == []


def test_reference_matches_the_source():
    result = subprocess.run([sys.executable, ROOT / "scripts/generate_reference.py", "--check"], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()

from pathlib import Path

import pytest

from tests.support.scripted_model import build_shell_reply

SNIPPETS = sorted(path for path in Path(__file__).with_name("snippets").iterdir() if path.is_file())
PAGE = Path(__file__).parents[2] / "docs/guides/clients.md"


@pytest.mark.parametrize("snippet", SNIPPETS, ids=lambda path: path.name)
def test_the_docs_show_the_file_that_is_tested(snippet):
    assert f"\n{snippet.read_text()}```" in PAGE.read_text()


@pytest.mark.parametrize("name", [path.name for path in SNIPPETS if path.suffix != ".toml"])
def test_the_snippet_runs(clients, backend, name):
    model = backend.create_script("my-model").queue_replies(build_shell_reply("echo $((3 + 4))"), "It has 7.")
    assert clients.run(f"snippets/{name}").strip() == "It has 7."
    assert model.tool_results == ["7\n[exit code 0]"]

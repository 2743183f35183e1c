"""Citations and listings in a workspace with more files than a listing shows."""

from tests.containers.conftest import read_container_file
from tests.support.scripted_model import build_shell_reply
from tests.support.strict import build_shell_tool, get_citations


def test_linked_file_is_cited_beside_101000_others(client, model, create_response):
    command = "seq 101000 | xargs touch; mkdir out; echo result > out/summary.md"
    model.queue_replies(build_shell_reply(command, timeout_ms=300_000), "See [the summary](out/summary.md).")
    response = create_response(tools=[build_shell_tool()])
    citations = get_citations(response)
    assert (len(citations), read_container_file(client, citations[0])) == (100, b"result\n")
    assert "and 100891 more" in response.warnings[0]["message"]

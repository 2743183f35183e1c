"""Recovery of a background run that was killed during an approved MCP call."""

import pytest

from tests.support.hosts import CertificateAuthority, build_egress_config
from tests.support.scripted_model import build_call_reply
from tests.support.server import wait_until
from tests.support.strict import ResponseFactory
from tests.tools.mcp_server import Shop
from tests.tools.support import TOKEN, build_approval, build_mcp_tool


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path)


@pytest.fixture
def shop(authority):
    with Shop("shop.test", certificate=authority.issue_certificate("shop.test")) as shop:
        yield shop


def test_recovered_run_does_not_repeat_approved_call(start_server, authority, model, shop):
    server = start_server(build_egress_config(authority, shop))
    tools = [build_mcp_tool(require_approval={"never": {"tool_names": ["price"]}}, authorization=TOKEN)]
    model.queue_replies(build_call_reply("mcp_shop__wait"), build_call_reply("mcp_shop__price", item="tea"), "Done.")
    first = ResponseFactory(server, model)(tools=tools)
    second = ResponseFactory(server, model)(
        [build_approval(first.output[1])], tools=tools, previous_response_id=first.id, background=True
    )
    assert shop.call_started.wait(20)
    server.kill()
    assert not any(TOKEN.encode() in path.read_bytes() for path in server.data_directory.rglob("*") if path.is_file())
    server.start()

    wait_until(lambda: server.client.responses.retrieve(second.id).status == "completed")
    calls = server.client.responses.retrieve(second.id).output[:2]
    assert [(item.name, item.status) for item in calls] == [("wait", "incomplete"), ("price", "completed")]
    assert "Interrupted" in model.tool_results[0] and shop.headers[-1]["authorization"] == f"Bearer {TOKEN}"

"""A queued background turn runs with its own settings and attachments, whatever the turns before it do."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.containers.test_branches import build_attachment, get_stdout
from tests.runs.support import wait_for_response
from tests.support.hosts import build_allowlist
from tests.support.scripted_model import Reply, build_shell_reply
from tests.support.server import wait_until
from tests.support.strict import ResponseFactory, build_shell_tool

# A request that waits in the queue is not observable. If it arrives later than this, a test checks less, and passes.
ARRIVAL_SECONDS = 0.3


def test_queued_turn_has_its_own_network_policy(start_server, backend):
    server, gate = start_server('[egress]\nallowed_domains = ["api.test"]\n'), threading.Event()
    create_first, create_second, create_third = (ResponseFactory(server, backend.create_script()) for _ in range(3))
    request = {"conversation": server.client.conversations.create().id, "background": True}
    policy = build_allowlist("api.test") | {
        "domain_secrets": [{"domain": "api.test", "name": "KEY", "value": "k" * 20}]
    }
    create_first.model.queue_replies(Reply([gate]))
    create_second.model.queue_replies(Reply([second_gate := threading.Event()]))
    create_third.model.queue_replies(build_shell_reply("echo ${KEY:+secret}"), "Done.")
    first = create_first(tools=[build_shell_tool()], **request)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(create_second, tools=[build_shell_tool(network_policy=policy)], **request)
        time.sleep(ARRIVAL_SECONDS)
        third = create_third(tools=[build_shell_tool()], **request)
        server.client.responses.cancel(first.id)
    wait_until(lambda: create_second.model.requests)
    create_second.model.queue_replies(build_shell_reply("echo ${KEY:+secret}"), "Done.")

    server.kill()
    gate.set()
    second_gate.set()
    server.start()

    responses = [wait_for_response(server.client, response.id) for response in (second.result(), third)]
    assert list(map(get_stdout, responses)) == ["secret\n", "\n"]


def test_queued_turn_is_told_the_path_that_its_attachment_gets(client, model, create_response):
    request = {"conversation": client.conversations.create().id, "tools": [build_shell_tool()], "background": True}
    gate = threading.Event()
    model.queue_replies(lambda _: gate.wait(30) and build_shell_reply("touch sales.csv"), "One.", "Two.")
    create_response(**request)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(create_response, [build_attachment("1")], **request)
        time.sleep(ARRIVAL_SECONDS)
        gate.set()
    wait_for_response(client, second.result().id)
    assert "[Attached: /mnt/data/sales-2.csv]" in model.prompt_text

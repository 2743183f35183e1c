"""A project's limits and retries apply across two replicas."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.replicas.support import run_replica_pair
from tests.runs.support import wait_for_response
from tests.support.scripted_model import Reply, build_shell_reply, build_text_reply
from tests.support.server import wait_until
from tests.support.strict import build_shell_tool

CONFIG = """
[projects.default]
concurrent_runs = 2
[projects.limited]
requests_per_minute = 4
"""


@pytest.fixture(scope="module")
def replica_pair(backend, tmp_path_factory):
    yield from run_replica_pair(backend, tmp_path_factory, CONFIG)


def test_rate_is_shared_and_counts_a_forwarded_request_once(replica_pair):
    first, second = replica_pair
    key = first.create_key("limited")
    container_id = first.request("POST", "/v1/containers", {"name": "held"}, key=key).json["id"]
    path, forged_header = f"/v1/containers/{container_id}/files", {"x-workshed-counted": "1"}
    replies = [second.request("GET", path, None, forged_header, key) for _ in range(3)]
    replies += [server.request("GET", "/v1/files", None, forged_header, key) for server in replica_pair]
    assert [reply.status for reply in replies] == [200, 200, 200, 429, 429]
    assert "limits.requests_per_minute (4)" in replies[-1].json["error"]["message"]
    assert 0 < int(replies[-1].getheader("retry-after")) <= 15


def test_concurrent_runs_are_shared_and_a_refused_request_runs_when_it_is_retried(replica_pair, backend):
    first, second = replica_pair
    repeated_model = backend.create_script().queue_replies(
        build_shell_reply("true"), "First.", build_shell_reply("true"), "Second."
    )
    repeated_body = {"model": repeated_model.name, "input": "Go.", "tools": [build_shell_tool()]}
    assert second.request("POST", "/v1/responses", repeated_body).status == 200

    model, gate = backend.create_script(), threading.Event()
    model.default_reply = Reply([gate, *build_text_reply("Done.").steps])
    body = {"model": model.name, "input": "Go.", "background": True}
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda server: server.request("POST", "/v1/responses", body), replica_pair * 4))
    assert sorted(reply.status for reply in replies) == [200] * 2 + [429] * 6
    assert first.request("POST", "/v1/responses", repeated_body).status == 429
    gate.set()
    for reply in replies:
        if reply.status == 200:
            wait_for_response(first.client, reply.json["id"])

    retry = second.request("POST", "/v1/responses", repeated_body, {"x-stainless-retry-count": "1"})
    assert retry.json["output"][-1]["content"][0]["text"] == "Second."


def test_killed_replicas_foreground_runs_stop_counting_when_it_restarts(replica_pair, model):
    killed_replica, surviving_replica = replica_pair
    gate, body = threading.Event(), {"model": model.name, "input": "Go."}
    model.queue_replies(Reply([gate]), Reply([gate]), "Done.")
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            pool.submit(killed_replica.request, "POST", "/v1/responses", body)
        wait_until(lambda: len(model.requests) == 2)
        assert surviving_replica.request("POST", "/v1/responses", body).status == 429
        killed_replica.kill()
    killed_replica.start()
    assert surviving_replica.request("POST", "/v1/responses", body).status == 200
    gate.set()

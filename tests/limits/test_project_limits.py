"""The limits that an operator sets for a project, on a real server."""

import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from tests.support.scripted_model import DONE, Reply, build_chunk, build_shell_reply, build_text_reply
from tests.support.server import Server, wait_until
from tests.support.strict import ResponseFactory, build_shell_tool, get_command_outputs, get_container_id

CONFIG = """
[limits]
containers = 2
memory_gib = 1
storage_mib = 1
concurrent_runs = 1
allowed_domains = ["*.example.test"]
[projects.slow]
requests_per_minute = 3
"""


@pytest.fixture(scope="module")
def limited_server(backend, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("limited"), backend.url, CONFIG)
    yield server
    server.stop()


def test_rate_limit_applies_to_one_project(limited_server):
    key = limited_server.create_key("slow")
    replies = [limited_server.request("GET", "/v1/files", key=key) for _ in range(4)]
    assert [reply.status for reply in replies] == [200, 200, 200, 429]
    assert 0 < int(replies[-1].getheader("retry-after")) <= 20
    assert limited_server.request("GET", "/v1/files").status == 200


def test_concurrent_run_limit(limited_server, model):
    create_response, resume_event = ResponseFactory(limited_server, model), threading.Event()
    model.queue_replies(Reply([resume_event, build_chunk(content="Hi."), build_chunk("stop"), DONE]), "Again.")
    first = create_response(background=True)
    with pytest.raises(openai.RateLimitError, match=r"concurrent_runs \(1\)"):
        create_response()
    wait_until(lambda: model.requests)
    limited_server.client.responses.cancel(first.id)
    resume_event.set()
    assert create_response().output_text == "Again."


def test_container_memory_and_domain_limits(limited_server, model):
    containers, create_response = limited_server.client.containers, ResponseFactory(limited_server, model)
    with pytest.raises(openai.BadRequestError, match="1 GiB"):
        containers.create(name="big", memory_limit="4g")
    with pytest.raises(openai.BadRequestError, match=r"other\.test"):
        containers.create(name="far", network_policy={"type": "allowlist", "allowed_domains": ["other.test"]})
    first, second = (containers.create(name=name).id for name in "ab")
    model.queue_replies("Hello.", build_shell_reply("true"))
    greeting = create_response(tools=[build_shell_tool()])
    for create_container in (
        lambda: containers.create(name="c"),
        lambda: create_response(tools=[build_shell_tool()]),
        lambda: containers.files.create(get_container_id(greeting), file=("a", b"a")),
    ):
        with pytest.raises(openai.RateLimitError, match=r"limits.containers \(2\)"):
            create_container()
    assert len(containers.list().data) == 2

    create_response.run_commands("sleep 600 &", tools=[build_shell_tool(first)])
    create_response.run_commands("true", tools=[build_shell_tool(second)])
    response = create_response.run_commands("cat /proc/[0-9]*/comm | grep -c sleep", tools=[build_shell_tool(first)])
    assert get_command_outputs(response)[0].stdout == "0\n"


def test_concurrent_sandbox_starts_respect_memory_limit(limited_server):
    key = limited_server.create_key("burst")
    ids = [limited_server.create_client(key).containers.create(name=name).id for name in "ab"]

    def run_command(id):
        return limited_server.request("POST", f"/v1/containers/{id}/exec", {"command": "sleep 1"}, key=key).body

    with ThreadPoolExecutor() as pool:
        assert sorted(b"insufficient_quota" in body for body in pool.map(run_command, ids)) == [False, True]


def test_storage_limit(limited_server):
    def upload_file():
        return limited_server.client.files.create(file=("a.bin", bytes(600_000)), purpose="user_data")

    first = upload_file()
    with pytest.raises(openai.RateLimitError, match=r"storage_mib \(1 MiB\)"):
        upload_file()
    limited_server.client.files.delete(first.id)
    limited_server.client.files.delete(upload_file().id)


def test_oversized_and_deep_bodies_are_rejected(server):
    assert server.request("POST", "/v1/responses", headers={"content-length": str(2**30)}).status == 413
    for depth in (200, 100_000):
        schema = b'{"a":' * depth + b"1" + b"}" * depth
        body = b'{"input":"x","tools":[{"type":"function","name":"f","parameters":%b}]}' % schema
        assert "nested" in server.request("POST", "/v1/responses", body).json["error"]["message"]


def test_retention_keeps_ancestors_of_active_chain(start_server, model):
    days = 2 / 86400
    server = start_server(
        f"[retention]\nresponses_days = {days}\nfiles_days = {days}\n[containers]\nsleep_after_seconds = 1"
    )
    create_response = ResponseFactory(server, model)
    model.default_reply = Reply([build_chunk(content="Hi."), build_chunk("stop"), DONE])
    root = tip = create_response()
    unlinked_response = create_response()
    server.client.files.create(file=("a.txt", b"a"), purpose="user_data")

    def list_response_ids():
        return {response["id"] for response in server.request("GET", "/v1/responses?limit=100&brief=true").json["data"]}

    while unlinked_response.id in list_response_ids():
        tip = create_response(previous_response_id=tip.id)
        time.sleep(0.3)
    assert root.id in list_response_ids()
    wait_until(lambda: not list_response_ids() and not server.client.files.list().data)


def fill_disk(path):
    with path.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(2**16))


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk takes root")
def test_full_disk_returns_507_and_loses_nothing(backend, model, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", tmp_path], check=True)
    try:
        server = Server(tmp_path, backend.url, '[log]\nlevel = "error"')
        try:
            create_response = ResponseFactory(server, model)
            model.default_reply = build_text_reply("Hi.")
            responses, uploads = [create_response()], []
            upload_file = partial(server.client.files.create, file=("a", bytes(99_999)), purpose="user_data")
            for write, accepted in ((create_response, responses), (upload_file, uploads)):
                # The server may free space after a fill, as by truncating its log. A write that gets it must be kept.
                with pytest.raises(openai.APIStatusError, match="Error code: 507"):
                    for _ in range(20):
                        fill_disk(tmp_path / "filler")
                        accepted.append(write())
            assert [server.client.responses.retrieve(response.id) for response in responses] == responses
            assert {file.id for file in server.client.files.list()} == {file.id for file in uploads}
            (tmp_path / "filler").unlink()
            assert create_response(previous_response_id=responses[-1].id).status == "completed"
        finally:
            server.stop()
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)

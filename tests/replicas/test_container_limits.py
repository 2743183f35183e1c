"""The limits and the retention of containers across two replicas."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.containers.conftest import list_container_files
from tests.replicas.test_replicas import create_shared_env
from tests.runs.support import wait_for_response
from tests.support.clock import build_clock_offset_env
from tests.support.processes import build_sleep_command, find_process_ids
from tests.support.scripted_model import Reply, build_shell_reply, build_text_reply
from tests.support.server import Server, wait_until
from tests.support.services import get_postgres
from tests.support.strict import ResponseFactory, build_shell_tool, get_command_outputs, get_container_id

CONFIG = """
[retention]
responses_days = 0
[projects.default]
memory_gib = 1
[projects.limited]
containers = 3
storage_mib = 1
"""
DAY_SECONDS = 86400


@pytest.fixture(scope="module")
def replicas(backend, tmp_path_factory):
    env = create_shared_env()
    servers = [Server(tmp_path_factory.mktemp("replica"), backend.url, CONFIG, env=env) for _ in range(2)]
    yield servers
    for server in servers:
        server.stop()


def run_concurrently(calls):
    """Return the results of the calls that no quota rejected."""

    def call_unless_limited(call):
        try:
            return call()
        except openai.RateLimitError:
            return None

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(filter(None, pool.map(call_unless_limited, calls)))


def test_memory_limit_counts_other_replica_and_reclaims_idle_memory(replicas, backend, model):
    first, second = replicas
    existing_id = get_container_id(
        ResponseFactory(second, backend.create_script().queue_replies("Done."))(tools=[build_shell_tool()])
    )
    gate, sleep_command = threading.Event(), build_sleep_command()
    busy_model = backend.create_script().queue_replies(
        build_shell_reply(f"{sleep_command} &"), Reply([gate, *build_text_reply("Done.").steps])
    )
    busy = ResponseFactory(first, busy_model)(tools=[build_shell_tool()], background=True)
    wait_until(lambda: find_process_ids(sleep_command) and len(busy_model.requests) == 2)

    with pytest.raises(openai.RateLimitError, match=r"limits\.memory_gib \(1 GiB\)"):
        ResponseFactory(second, backend.create_script()).run_commands("true")
    input_with_file = [{"role": "user", "content": [{"type": "input_file", "filename": "a.txt", "file_data": "YQ=="}]}]
    with pytest.raises(openai.RateLimitError, match=r"limits\.memory_gib \(1 GiB\)"):
        ResponseFactory(second, backend.create_script()).run_commands(
            "true", input=input_with_file, tools=[build_shell_tool(existing_id)]
        )
    assert find_process_ids(sleep_command) and list_container_files(second.client, existing_id) == {}

    gate.set()
    wait_for_response(first.client, busy.id)
    response = ResponseFactory(second, model).run_commands(
        "cat a.txt", input=input_with_file, tools=[build_shell_tool(existing_id)]
    )
    assert get_command_outputs(response)[0].stdout == "a"
    assert not find_process_ids(sleep_command)


def test_concurrent_requests_respect_container_and_storage_limits(replicas):
    key = replicas[0].create_key("limited")
    clients = [server.create_client(key) for server in replicas]
    created = run_concurrently([lambda client=client: client.containers.create(name="c") for client in clients * 6])
    assert len(created) == len(clients[0].containers.list().data) == 3

    for container in created:
        clients[0].containers.delete(container.id)
    upload = clients[0].files.create(file=("a.bin", bytes(400_000)), purpose="user_data")
    for _ in range(5):
        [created] = run_concurrently(
            [lambda client=client: client.containers.create(name="c", file_ids=[upload.id]) for client in clients]
        )
        clients[0].containers.delete(created.id)


def test_retention_marks_before_deleting_and_skips_used_containers(replicas, model):
    first, second = replicas
    database_name = first.env["WORKSHED_DATABASE"].rpartition("/")[2]

    def select_ids(condition):
        return set(get_postgres().query(f"SELECT id FROM containers WHERE {condition}", database_name).split())

    def restart_second(offset_days):
        second.stop()
        second.env |= build_clock_offset_env(offset_days * DAY_SECONDS)
        second.start()

    unused_id = first.client.containers.create(name="unused").id
    conversation_id = first.client.conversations.create().id
    used = ResponseFactory(first, model).run_commands("echo kept > a", conversation=conversation_id, store=False)
    first.stop()

    restart_second(31)
    assert wait_until(lambda: select_ids("marked_at IS NOT NULL AND NOT expired")) == {unused_id}
    restart_second(39)
    assert wait_until(lambda: select_ids("expired")) == {unused_id}
    assert second.client.containers.retrieve(unused_id).status == "expired"
    response = ResponseFactory(second, model).run_commands("cat a", conversation=conversation_id)
    assert (get_container_id(response), get_command_outputs(response)[0].stdout) == (get_container_id(used), "kept\n")

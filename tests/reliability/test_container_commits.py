"""A failed write or a `kill -9` leaves a container with all of a change or none of it."""

import os
import signal
from pathlib import Path

import openai
import pytest

from tests.containers.conftest import list_container_files
from tests.reliability.test_container_retention import execute_sql
from tests.skills.bundles import build_inline_skill
from tests.support.server import Server, requires_sqlite, wait_until
from tests.support.strict import build_shell_tool, get_command_outputs, get_container_id

LIST_SKILLS = "ls /opt/workshed/skills; grep -c . /opt/workshed/skills.txt; ls -A /opt/workshed | grep -c pending"


@pytest.fixture(scope="module")
def server(backend, tmp_path_factory):
    directory = tmp_path_factory.mktemp("commits")
    env = {"PYTHONPATH": str(Path(__file__).with_name("crash_hook")), "WORKSHED_TEST_CRASH": str(directory / "crash")}
    server = Server(directory, backend.url, env=env)
    yield server
    server.stop()


def crash_during(server, send_request, audit_event, substring):
    """Kill the server just before its first `audit_event` with `substring` in the arguments, and start it again."""
    trigger_path = Path(server.env["WORKSHED_TEST_CRASH"])
    trigger_path.write_text(f"{audit_event} {substring}")
    with pytest.raises(openai.APIConnectionError):
        send_request()
    assert server.process.wait(20) == -signal.SIGKILL
    trigger_path.unlink()
    server.start()


@requires_sqlite
def test_failed_first_save_changes_no_file_skill_limit_or_process(server, create_response):
    first = create_response.run_commands(
        "sleep 600 &", tools=[build_shell_tool(skills=[build_inline_skill("original")])]
    )
    upload = server.client.files.create(file=("upload.txt", b"a"), purpose="user_data")
    tools = [build_shell_tool(skills=[build_inline_skill("other")], memory_limit="4g", file_ids=[upload.id])]
    # An integer overflow is an operational error, like a database that is unavailable.
    execute_sql(server, "CREATE TRIGGER failure BEFORE INSERT ON responses BEGIN SELECT abs(1 << 63); END")
    try:
        for options in ({"background": True}, {"extra_headers": {"Idempotency-Key": "key"}}, {}):
            with pytest.raises(openai.InternalServerError, match="not available"):
                create_response(tools=tools, previous_response_id=first.id, **options)
    finally:
        execute_sql(server, "DROP TRIGGER failure")

    assert execute_sql(server, "SELECT memory_limit FROM containers WHERE id = ?", get_container_id(first)) == [("1g",)]
    container = server.client.containers.retrieve(get_container_id(first))
    assert (container.memory_limit, list_container_files(server.client, container.id)) == ("1g", {})
    second = create_response.run_commands(
        LIST_SKILLS, "cat /proc/[0-9]*/comm | grep -c sleep", previous_response_id=first.id
    )
    assert get_container_id(second) == container.id
    assert [entry.stdout for entry in get_command_outputs(second)] == ["original\n1\n0\n", "1\n"]


def test_skills_match_their_record_after_a_crash_during_installation(server, create_response):
    first = create_response.run_commands(
        "true", tools=[build_shell_tool(skills=[build_inline_skill("kept"), build_inline_skill("removed")])]
    )
    tools = [
        build_shell_tool(skills=[build_inline_skill("kept"), build_inline_skill("added"), build_inline_skill("extra")])
    ]
    crash_during(
        server, lambda: create_response(tools=tools, previous_response_id=first.id), "os.rename", "skills/added"
    )
    assert len(server.client.containers.retrieve(get_container_id(first)).skills) == 3
    response = create_response.run_commands(LIST_SKILLS, previous_response_id=first.id)
    assert get_command_outputs(response)[0].stdout == "added\nextra\nkept\n3\n0\n"


def test_crash_during_an_upload_or_a_removal_leaves_no_data(server):
    containers = server.client.containers
    id = containers.create(name="c").id
    directory = server.data_directory / "containers" / id
    containers.files.create(id, file=("kept.txt", b"kept"))

    crash_during(server, lambda: containers.files.create(id, file=("lost.bin", os.urandom(2**20))), "os.link", "lost")
    wait_until(lambda: not list(directory.glob("incoming-*")))
    assert list(list_container_files(server.client, id)) == ["kept.txt"]

    crash_during(server, lambda: containers.delete(id), "subprocess.Popen", id)
    with pytest.raises(openai.NotFoundError):
        server.client.containers.retrieve(id)
    wait_until(lambda: not directory.exists())
    assert not (directory.parent / "orphaned").exists()

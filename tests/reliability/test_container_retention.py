"""A workspace is deleted only by a request, by its user's expiry, or by two steps of retention."""

import shutil
import sqlite3
import threading
from contextlib import closing

import openai
import pytest

from tests.containers.conftest import list_container_files, read_container_file
from tests.context.support import COMPACT_AT_1000, generate_text, is_summary_request, list_compactions
from tests.runs.support import wait_for_response
from tests.skills.bundles import build_skill_reference, build_skill_zip
from tests.support.clock import build_clock_offset_env
from tests.support.hosts import build_allowlist
from tests.support.scripted_model import (
    DONE,
    Reply,
    build_chunk,
    build_shell_reply,
    build_text_reply,
    build_usage_chunk,
)
from tests.support.server import requires_sqlite, wait_until
from tests.support.strict import (
    ResponseFactory,
    build_shell_tool,
    get_citations,
    get_command_outputs,
    get_container_id,
    parse_sse,
)
from workshed.data_directory import DataDirectory

DAY_SECONDS = 86400
FAST_SWEEPS = "[containers]\nsleep_after_seconds = 1\n"
SECRET_POLICY = build_allowlist("api.test", TOKEN=("api.test", "dummy-token-0123456789"))

pytestmark = requires_sqlite


def execute_sql(server, statement, *parameters):
    with closing(sqlite3.connect(DataDirectory(server.data_directory).database, autocommit=True)) as connection:
        return connection.execute(statement, parameters).fetchall()


def get_marked_ids(server):
    return {id for (id,) in execute_sql(server, "SELECT id FROM containers WHERE marked_at IS NOT NULL")}


def restart_server(server, offset_seconds=0):
    server.stop()
    server.env |= build_clock_offset_env(offset_seconds)
    server.start()


def test_retention_marks_before_deleting_and_skips_used_containers(start_server, model):
    server = start_server(f"{FAST_SWEEPS}[retention]\nresponses_days = 0\n[limits]\ncontainers = 5")
    create_response, containers = ResponseFactory(server, model), server.client.containers
    directory = server.data_directory / "containers"
    unused, reused = (containers.create(name=name).id for name in ("unused", "reused"))
    expiring = containers.create(name="expiring", expires_after={"anchor": "last_active_at", "minutes": 20}).id
    for id in (unused, expiring):
        containers.files.create(id, file=("a", b"a"))
    conversation = server.client.conversations.create().id
    in_conversation = create_response.run_commands("echo conversation > a", conversation=conversation, store=False)
    in_chain = create_response.run_commands("echo chain > a")

    with pytest.raises(openai.RateLimitError, match=r"limits\.containers \(5\)"):
        containers.create(name="excess")

    restart_server(server, 31 * DAY_SECONDS)
    assert wait_until(lambda: get_marked_ids(server)) == {unused, reused}
    assert (directory / unused).exists() and not (directory / expiring).exists()
    assert server.client.containers.retrieve(reused).status == "running"
    assert get_marked_ids(server) == {unused}

    restart_server(server, 39 * DAY_SECONDS)
    wait_until(lambda: not (directory / unused).exists())
    statuses = [server.client.containers.retrieve(id).status for id in (unused, expiring, reused)]
    assert statuses == ["expired", "expired", "running"]
    # Containers that only a conversation or a response keeps past their period do not count against the limit.
    for name in "abc":
        server.client.containers.create(name=name)
    assert read_container_file(server.client, get_citations(in_conversation)[0]) == b"conversation\n"
    assert (
        get_command_outputs(create_response.run_commands("cat a", conversation=conversation))[0].stdout
        == "conversation\n"
    )
    assert (
        get_command_outputs(create_response.run_commands("cat a", previous_response_id=in_chain.id))[0].stdout
        == "chain\n"
    )
    assert "Deleted 1 containers" in server.log_path.read_text()


def test_unknown_directory_is_quarantined_and_interrupted_work_is_cleaned_up(start_server, tmp_path):
    server = start_server()
    directory, containers = server.data_directory / "containers", server.client.containers
    unknown, half_removed, live = (containers.create(name=name).id for name in "abc")
    for id in (unknown, half_removed, live):
        containers.files.create(id, file=("a.txt", b"kept"))
    shutil.copytree(directory / half_removed, tmp_path / "copy")
    containers.delete(half_removed)
    server.stop()
    # The state after a crash during a removal and an upload, in a database that predates one container.
    shutil.copytree(tmp_path / "copy", directory / half_removed)
    execute_sql(server, "UPDATE container_removals SET completed_at = NULL")
    (partial_upload := directory / live / "incoming-0123456789abcdef").write_text("partial")
    execute_sql(server, "UPDATE containers SET id = 'cntr_hidden' WHERE id = ?", unknown)

    server.start()
    wait_until(lambda: not partial_upload.exists() and not (directory / half_removed).exists())
    assert [path.name for path in (directory / "orphaned").iterdir()] == [unknown]
    assert f"no container {unknown}" in server.log_path.read_text()

    execute_sql(server, "UPDATE containers SET id = ? WHERE id = 'cntr_hidden'", unknown)
    assert read_container_file(server.client, list_container_files(server.client, unknown)["a.txt"]) == b"kept"


def test_resumed_run_keeps_its_container_skills_and_output_budget(start_server, backend, model):
    server, gate = start_server(), threading.Event()
    client, read_skills = server.client, build_shell_reply("cat /opt/workshed/skills/*/n")
    expiring = client.containers.create(name="c", expires_after={"anchor": "last_active_at", "minutes": 20}).id
    updated, deleted = (client.skills.create(files=[build_skill_zip(name, n=b"1")]) for name in ("updated", "deleted"))
    skills = [build_skill_reference(updated), build_skill_reference(deleted)]
    following = client.containers.create(name="c", skills=skills).id
    runs = []
    for tool, command in [
        (build_shell_tool(expiring), build_shell_reply("echo 11 | tee -a log")),
        (build_shell_tool(skills=skills), read_skills),
        (build_shell_tool(following), read_skills),
    ]:
        script = backend.create_script().queue_replies(command, Reply([gate]), command, "Done.")
        runs.append(ResponseFactory(server, script)(tools=[tool], background=True).id)
        wait_until(lambda script=script: len(script.requests) == 2)

    steps = [
        *(build_shell_reply(f"echo {generate_text(900, seed)}") for seed in range(3)),
        Reply([gate]),
        build_text_reply("Done."),
    ]
    summary = Reply(
        [build_chunk(content="SUMMARY"), build_chunk("stop"), build_usage_chunk(completion_tokens=400), DONE]
    )
    model.default_reply = lambda request: summary if is_summary_request(request) else steps.pop(0)
    options = {"context_management": COMPACT_AT_1000, "max_output_tokens": 5000}
    compacting = ResponseFactory(server, model)(tools=[build_shell_tool()], background=True, **options).id
    wait_until(lambda: len(steps) == 1)
    client.skills.versions.create(updated.id, files=[build_skill_zip("updated", n=b"2")], default=True)
    client.skills.delete(deleted.id)

    server.kill()
    gate.set()
    restart_server(server, 21 * 60)
    for id in runs:
        response = wait_for_response(server.client, id)
        assert [entry.stdout.strip() for entry in get_command_outputs(response)] == ["11", "11"]
    assert read_container_file(server.client, list_container_files(server.client, expiring)["log"]) == b"11\n11\n"
    assert list_compactions(wait_for_response(server.client, compacting))
    before, after = [request for request in model.requests if not is_summary_request(request)][-2:]
    assert after["max_tokens"] == before["max_tokens"] == 4985


def test_unavailable_secrets_are_reported(start_server, model):
    server = start_server()
    create_response, automatic_tool = ResponseFactory(server, model), build_shell_tool(network_policy=SECRET_POLICY)
    explicit = server.client.containers.create(name="c", network_policy=SECRET_POLICY).id
    first = create_response.run_commands("echo $TOKEN", tools=[automatic_tool])
    server.stop()
    server.env["WORKSHED_SECRET_KEY"] = "another key of at least 32 characters"
    server.start()

    response = create_response.run_commands("echo ran $TOKEN", tools=[build_shell_tool(explicit)])
    assert (get_command_outputs(response)[0].stdout, response.warnings[0]["code"]) == ("ran\n", "secrets_unavailable")
    assert "no longer available: TOKEN" in model.prompt_text

    for id in (explicit, get_container_id(first)):
        events = parse_sse(server.request("POST", f"/v1/containers/{id}/exec", {"command": "true"}).body)
        assert (events[-1]["exit_code"], events[-1]["warnings"][0]["code"]) == (0, "secrets_unavailable")

    with pytest.raises(openai.ConflictError, match=r"\(TOKEN\) were held in memory"):
        create_response(tools=[build_shell_tool(get_container_id(first))])
    second = create_response.run_commands("echo $TOKEN", tools=[automatic_tool], previous_response_id=first.id)
    assert (get_container_id(second), get_command_outputs(second)) == (
        get_container_id(first),
        get_command_outputs(first),
    )


def test_running_job_keeps_its_sandbox_or_is_reported_as_killed(start_server, model):
    server = start_server(f"{FAST_SWEEPS}delete_unstored_after_seconds = 1")
    create_response, directory = ResponseFactory(server, model), server.data_directory / "containers"
    with_job = create_response.run_commands("job start sleep 600")
    # This one is deleted after the first one's sandbox would have been stopped.
    without_job = create_response.run_commands("true", store=False)
    wait_until(lambda: not (directory / get_container_id(without_job)).exists())
    second = create_response.run_commands("job list", previous_response_id=with_job.id)
    assert get_command_outputs(second)[0].stdout.startswith("job 1, running")

    server.stop()
    server.start()
    create_response.run_commands("true", previous_response_id=second.id)
    assert "These jobs were killed before they finished: 1." in model.prompt_text
    assert "killed its running jobs: 1" in server.log_path.read_text()

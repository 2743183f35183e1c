"""Backups of a running server, and what a server does with the restored data."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.runs.support import wait_for_response
from tests.support.scripted_model import build_shell_reply
from tests.support.server import KEY, WORKSHED, Server, wait_until
from tests.support.strict import ResponseFactory, build_shell_tool, get_citations, get_command_outputs

# Every transaction rewrites every row, so a copy taken while it runs has rows that differ.
WRITE_DATABASE = """python - <<'EOF'
import os, sqlite3
database = sqlite3.connect("busy.db")
database.execute("PRAGMA synchronous=OFF")
database.execute("CREATE TABLE rows (version, padding)")
database.executemany("INSERT INTO rows VALUES (0, randomblob(3000))", [()] * 2000)
database.commit()
open("started", "w")
while not os.path.exists("stop"):
    database.execute("UPDATE rows SET version = version + 1")
    database.commit()
EOF"""
CHECK_DATABASE = """python - <<'EOF'
import sqlite3
for query in "PRAGMA integrity_check", "SELECT count(*), count(DISTINCT version) FROM rows":
    print(*sqlite3.connect("busy.db").execute(query).fetchone())
EOF"""


@pytest.fixture(scope="module", params=["true", "false"], ids=["cgroups", "no cgroups"])
def live_server(request, backend, tmp_path_factory):
    config = f"[sandbox]\ncgroups = {request.param}"
    server = Server(tmp_path_factory.mktemp("server"), backend.url, config, env={"WORKSHED_DATABASE": ""})
    yield server
    server.stop()


def run_command(*arguments):
    return subprocess.run([*WORKSHED, *arguments], capture_output=True, text=True, env=os.environ, umask=0o022)


def connect_as_backup(server, key=KEY):
    return connect(
        f"ws://127.0.0.1:{server.port}/backup", additional_headers={"authorization": f"Bearer {key}"}, proxy=None
    )


def test_backup_blocks_commands_and_deletions_until_disconnect(live_server, backend, model, tmp_path):
    client = live_server.client
    busy_id, idle_id = (client.containers.create(name=name).id for name in ("busy", "idle"))
    upload = client.files.create(file=("a.txt", b"a"), purpose="user_data")
    template = client.containers.create(name="template", file_ids=[upload.id])
    copy_id = client.containers.create(name="copy", extra_body={"from_container": template.id}).id
    counter_path = live_server.data_directory / "containers" / busy_id / "data/counter"
    # Job control makes the shell notice a child that stops, and `setsid` leaves the process group.
    loop = "until [ -e stop ]; do echo >> counter; done"
    model.queue_replies(build_shell_reply(f"set -m; setsid sh -c '{loop}' & sh -c '{loop}'; echo $?"), "Done.")
    run = ResponseFactory(live_server, model)(background=True, tools=[build_shell_tool(busy_id)])
    wait_until(counter_path.exists)

    with ThreadPoolExecutor() as threads, connect_as_backup(live_server) as backup:
        assert busy_id in backup.recv()
        paused_size = counter_path.stat().st_size
        backup.send(f'["{idle_id}"]')
        # A checkout does not wait for the other containers.
        copy_run = ResponseFactory(live_server, backend.create_script()).run_commands(
            "cat a.txt", tools=[build_shell_tool(copy_id)], timeout=20
        )
        assert get_command_outputs(copy_run)[0].stdout == "a"
        deletion = threads.submit(client.files.delete, upload.id)
        idle_run = threads.submit(
            ResponseFactory(live_server, backend.create_script()).run_commands,
            "echo awake",
            tools=[build_shell_tool(idle_id)],
        )
        assert backup.recv() == f'"{idle_id}"'
        backup.send(f'"{idle_id}"')
        assert get_command_outputs(idle_run.result())[0].stdout == "awake\n"
        with pytest.raises(InvalidStatus, match="409"):
            connect_as_backup(live_server)
        assert not wait([deletion], timeout=0.1).done
        assert counter_path.stat().st_size == paused_size

    assert deletion.result().deleted
    wait_until(lambda: counter_path.stat().st_size > paused_size)
    counter_path.with_name("stop").touch()
    assert [entry.stdout for entry in get_command_outputs(wait_for_response(client, run.id))] == ["0\n"]


@pytest.mark.parametrize("live_server", ["false"], ids=["no cgroups"], indirect=True)
def test_live_backup_is_consistent_and_resumes_no_run(live_server, backend, model, tmp_path):
    client, create_response = live_server.client, ResponseFactory(live_server, backend.create_script())
    with pytest.raises(InvalidStatus, match="403"):
        connect_as_backup(live_server, live_server.create_key("team"))
    upload = client.files.create(file=("a.txt", b"uploaded\n"), purpose="user_data")
    first = create_response.run_commands("echo made > b.txt", tools=[build_shell_tool(file_ids=[upload.id])])
    container_id = client.containers.create(name="busy").id
    workspace = live_server.data_directory / "containers" / container_id / "data"
    model.queue_replies(build_shell_reply(WRITE_DATABASE), build_shell_reply("echo charged >> payments"), "Done.")
    run = ResponseFactory(live_server, model)(background=True, tools=[build_shell_tool(container_id)])
    wait_until((workspace / "started").exists)

    archive_path = tmp_path / "backup.tar.zst"
    assert run_command("backup", archive_path, "--data-dir", live_server.data_directory).stderr == ""
    (workspace / "stop").touch()
    assert [entry.outcome.exit_code for entry in get_command_outputs(wait_for_response(client, run.id))] == [0, 0]
    client.files.delete(upload.id)
    assert run_command("restore", archive_path, "--data-dir", tmp_path / "data").stderr == ""

    request_count = len(model.requests)
    restored = Server(tmp_path, backend.url, env={"WORKSHED_DATABASE": "", "WORKSHED_SECRET_KEY": "another" * 8})
    try:
        assert "The sealing key is not the one" in restored.log_path.read_text()
        assert "sealing key" not in live_server.log_path.read_text()
        interrupted = wait_for_response(restored.client, run.id)
        assert (interrupted.status, len(model.requests)) == ("failed", request_count)
        assert "backup" in interrupted.error.message
        create_response = ResponseFactory(restored, backend.create_script())
        check_response = create_response.run_commands(
            CHECK_DATABASE, "ls payments", tools=[build_shell_tool(container_id)]
        )
        assert [entry.stdout for entry in get_command_outputs(check_response)] == ["ok\n2000 1\n", ""]
        [citation] = get_citations(first)
        content = restored.client.containers.files.content.retrieve(
            citation.file_id, container_id=citation.container_id
        )
        assert (content.read(), restored.client.files.content(upload.id).read()) == (b"made\n", b"uploaded\n")
        second = create_response.run_commands("echo more >> b.txt; cat a.txt b.txt", previous_response_id=first.id)
        assert get_command_outputs(second)[0].stdout == "uploaded\nmade\nmore\n"
        assert [citation.filename for citation in get_citations(second)] == ["b.txt"]
    finally:
        restored.stop()

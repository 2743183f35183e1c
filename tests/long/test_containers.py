"""Slow container tests, which need their own servers or heavy libraries."""

import shutil
import sqlite3
from contextlib import closing

import openai
import pytest

from tests.containers.conftest import list_container_files, read_container_file
from tests.containers.test_disk_limit import DISK_FILL_COMMAND
from tests.support.processes import build_sleep_command, find_process_ids
from tests.support.server import wait_until
from tests.support.strict import ResponseFactory, build_shell_tool, get_citations, get_command_outputs, get_container_id


def test_low_disk_space_stops_only_writing_containers(start_server, model, tmp_path):
    min_free_mib = shutil.disk_usage(tmp_path).total // 2**20
    create_response = ResponseFactory(start_server(f"[containers]\nmin_free_mib = {min_free_mib}"), model)
    sleep_command = build_sleep_command()
    create_response.run_commands(f"{sleep_command} &")

    stopped = create_response.run_commands(DISK_FILL_COMMAND % "~")

    assert "disk is nearly full" in model.tool_results[0]
    cleaned = create_response.run_commands("rm ~/part* && echo clean", previous_response_id=stopped.id)
    assert get_command_outputs(cleaned)[0].stdout == "clean\n"
    assert find_process_ids(sleep_command)


def test_acknowledged_data_survives_kill_and_expired_data_is_deleted(start_server, model):
    server = start_server()
    client, create_response, sleep_command = server.client, ResponseFactory(server, model), build_sleep_command()
    upload = client.files.create(file=("given", b"given"), purpose="user_data")
    retained = create_response.run_commands(
        f"echo made > made; {sleep_command} &", tools=[build_shell_tool(file_ids=[upload.id])]
    )
    initial_files = list_container_files(client, get_container_id(retained))
    expiring = create_response.run_commands("touch lost")
    explicit_id = client.containers.create(name="brief", expires_after={"anchor": "last_active_at", "minutes": 1}).id
    expiring_upload = client.files.create(
        file=("a", b""), purpose="user_data", expires_after={"anchor": "created_at", "seconds": 3600}
    )
    wait_until(lambda: find_process_ids(sleep_command))

    server.kill()
    wait_until(lambda: not find_process_ids(sleep_command))
    with closing(sqlite3.connect(server.data_directory / "workshed.db")) as database, database:
        # Retention skips a container that a stored response uses, so give it an expiry.
        statement = "update containers set last_active_at = 1, has_user_expiry = 1 where id != ?"
        database.execute(statement, [get_container_id(retained)])
        database.execute("update files set expires_at = 1 where id = ?", [expiring_upload.id])
    server.start()

    client = server.client
    assert client.files.content(upload.id).read() == b"given"
    assert (
        list_container_files(client, get_container_id(retained)),
        read_container_file(client, get_citations(retained)[0]),
    ) == (initial_files, b"made\n")
    response = create_response.run_commands("cat given made", previous_response_id=retained.id)
    assert get_command_outputs(response)[0].stdout == "givenmade\n"

    assert get_command_outputs(create_response.run_commands("ls", previous_response_id=expiring.id))[0].stdout == ""
    assert "different container" in model.prompt_text
    assert client.containers.retrieve(explicit_id).status == "expired"
    with pytest.raises(openai.BadRequestError, match="expired"):
        create_response(tools=[build_shell_tool(explicit_id)])
    assert [file.id for file in client.files.list()] == [upload.id]
    wait_until(
        lambda: not [*server.data_directory.rglob(explicit_id), *server.data_directory.rglob(expiring_upload.id)]
    )


def test_charts_and_workbooks_can_be_created(create_response):
    script = "import pandas as p; t = p.DataFrame({'a': [1]}); t.to_excel('t.xlsx'); t.plot().figure.savefig('t.png')"
    [output] = get_command_outputs(
        create_response.run_commands(f'python3 -c "{script}" && ls', options={"timeout_ms": 60_000})
    )
    assert output.stdout == "t.png\nt.xlsx\n", output.stderr

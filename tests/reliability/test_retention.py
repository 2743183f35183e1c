"""Retention, with the server's clock moved by days."""

import json
import sqlite3
import subprocess
import time
from contextlib import closing

from tests.services.support import build_long_message, create_compacting_turn, create_secret, read_response_files
from tests.support.clock import build_clock_offset_env
from tests.support.scripted_model import build_text_reply
from tests.support.server import CACHE, WORKSHED, requires_sqlite, wait_until
from tests.support.strict import ResponseFactory

DAY_SECONDS = 86400
pytestmark = requires_sqlite


def restart_on_day(server, day, expected_log):
    """Return once the first sweep has logged `expected_log`."""
    server.stop()
    server.log_path.write_text("")
    server.env |= build_clock_offset_env(day * DAY_SECONDS)
    server.start()
    wait_until(lambda: expected_log in server.log_path.read_text())


def list_ids(server, path):
    return {entry["id"] for entry in server.request("GET", f"/v1/{path}?limit=100").json["data"]}


def run_command(server, *arguments):
    command = [*WORKSHED, *arguments, "--data-dir", server.data_directory]
    result = subprocess.run(command, input="", capture_output=True, text=True, cwd=server.data_directory.parent)
    assert result.stdout, result.stderr
    return result.stdout


def test_retention_deletes_only_what_stayed_marked_and_unused(start_server, backend, model):
    server = start_server("[retention]\nfiles_days = 30\n[containers]\nsleep_after_seconds = 1")
    create_response, secret = ResponseFactory(server, model), create_secret()
    model.default_reply = build_text_reply("Hi.")
    unused, referenced, continued = create_response(), create_response(), create_response()
    deleted_secret = create_secret()
    messages = [{"role": "user", "content": build_long_message(text)} for text in (deleted_secret, secret)]
    conversation = server.client.conversations.create(items=messages)
    compacted = create_compacting_turn(create_response, conversation=conversation.id)
    uploads = [server.client.files.create(file=("a.txt", b"a"), purpose="user_data").id for _ in range(2)]
    response_ids = {unused.id, referenced.id, continued.id, compacted.id}

    restart_on_day(server, 31, "Retention marked 4 responses")
    assert "Retention marked 2 uploads" in server.log_path.read_text()
    assert (list_ids(server, "responses"), list_ids(server, "files")) == (response_ids, set(uploads))
    create_response([{"type": "item_reference", "id": referenced.output[0].id}], store=False)
    child = create_response(previous_response_id=continued.id)
    server.client.files.content(uploads[1])
    server.stop()

    report = json.loads(run_command(server, "doctor", "--json", "--config", server.config))
    [detail] = [finding["detail"] for finding in report["findings"] if finding["topic"] == "retention"]
    assert "responses: 3, uploads: 1" in detail

    restart_on_day(server, 39, "Deleted 1 expired uploads")
    assert "Retention deleted 2 responses" in server.log_path.read_text()
    assert list_ids(server, "responses") & {*response_ids, child.id} == {referenced.id, continued.id, child.id}
    assert list_ids(server, "files") == {uploads[1]}
    assert read_response_files(create_response, conversation=conversation.id) == {secret, deleted_secret}

    # The response that made the compaction has expired, and the conversation still has all its items.
    first_item = server.client.conversations.items.list(conversation.id, order="asc").data[0]
    server.client.conversations.items.delete(first_item.id, conversation_id=conversation.id)
    assert read_response_files(create_response, conversation=conversation.id) == set()
    assert [message["content"] in model.prompt_text for message in messages] == [False, True]


def test_temporary_server_of_a_command_sweeps_nothing(start_server, backend, model):
    server = start_server("[retention]\nresponses_days = 365")
    model.default_reply = build_text_reply("Hi.")
    response = ResponseFactory(server, model)()
    server.stop()
    with closing(sqlite3.connect(server.data_directory / "workshed.db", autocommit=True)) as database:
        # By the default of 30 days, it is due.
        times = [int(time.time()) - days * DAY_SECONDS for days in (40, 8)]
        database.execute("UPDATE responses SET created_at = ?, marked_at = ?", times)
        (server.data_directory / "workshed.toml").write_text(f'cache_dir = "{CACHE}"')

        assert run_command(server, "run", "Hi.", "--upstream", backend.url, "--model", model.name) == "Hi.\n"

        assert database.execute("SELECT 1 FROM responses WHERE id = ?", [response.id]).fetchall()

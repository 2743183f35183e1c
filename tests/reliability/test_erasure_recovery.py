"""Erasure across `kill -9`. The scenarios share one server and one restart."""

import json
import sqlite3
import threading
from contextlib import closing
from http.client import HTTPConnection

from tests.context.support import COMPACT_AT_1000, SMALL_WINDOW, is_summary_request, list_compactions, script_model
from tests.services.support import (
    build_long_message,
    build_spooling_command,
    create_compacting_turn,
    create_secret,
    find_files_containing,
    read_response_files,
)
from tests.support.scripted_model import Reply, build_shell_reply, build_text_reply
from tests.support.server import KEY, requires_sqlite, wait_until
from tests.support.strict import ResponseFactory, build_shell_tool, get_container_id


def interrupt_unstored_run(create_response, gate):
    secret = create_secret()
    tools = [build_shell_tool(get_container_id(create_response.run_commands("true")))]
    create_response.model.queue_replies(build_shell_reply(build_spooling_command(secret)), Reply([gate]))
    with create_response.server.client.responses.create(
        model=create_response.model.name, input="Go.", tools=tools, store=False, stream=True
    ):
        wait_until(lambda: not create_response.model.replies)
        assert find_files_containing(create_response.server.data_directory, secret)
        yield
    wait_until(lambda: not find_files_containing(create_response.server.data_directory, secret))


def interrupt_run_that_compacted_deleted_text(create_response, gate):
    client, secret, is_deleted = create_response.server.client, create_secret(), threading.Event()
    conversation = client.conversations.create(items=[{"role": "user", "content": build_long_message(secret)}]).id
    create_response.model.default_reply = lambda request: Reply(
        [is_deleted, *build_text_reply(secret).steps] if is_summary_request(request) else [gate]
    )
    response = create_response(
        tools=[build_shell_tool()], context_management=COMPACT_AT_1000, conversation=conversation, background=True
    )
    wait_until(lambda: create_response.model.requests)
    item = client.conversations.items.list(conversation, order="asc").data[0]
    client.conversations.items.delete(item.id, conversation_id=conversation)
    is_deleted.set()
    wait_until(
        lambda: list_compactions(client.responses.retrieve(response.id)) and len(create_response.model.requests) > 1
    )
    create_response.model.default_reply = build_text_reply("Done.")
    yield
    client = create_response.server.client
    wait_until(lambda: client.responses.retrieve(response.id).status not in ("queued", "in_progress"))
    assert client.responses.retrieve(response.id).status == "completed"
    assert secret not in create_response.model.prompt_text
    assert read_response_files(create_response, conversation=conversation) == set()


def delete_from_a_container_that_predates_the_index(create_response, gate):
    """One history file is a stored response's, and one is from `/responses/compact`, which stores no response."""
    client, secrets = create_response.server.client, (create_secret(), create_secret())
    long_input = [
        [{"role": "user", "content": text} for text in (build_long_message(secret), "Go.")] for secret in secrets
    ]
    response = create_compacting_turn(create_response, long_input[0])
    client.responses.compact(model=create_response.model.name, input=long_input[1], previous_response_id=response.id)
    with closing(sqlite3.connect(create_response.server.data_directory / "workshed.db", autocommit=True)) as database:
        database.execute("DELETE FROM response_files WHERE response_id = ?1 AND name <> ?1", [response.id])
        placeholder = "UPDATE response_files SET response_id = '', name = '', state = 'unindexed' WHERE name = ?"
        assert database.execute(placeholder, [response.id]).rowcount
        yield
        wait_until(lambda: not database.execute("SELECT 1 FROM response_files WHERE state = 'unindexed'").fetchall())
    assert read_response_files(create_response, get_container_id(response)) == set(secrets)
    create_response.server.client.responses.delete(response.id)
    assert read_response_files(create_response, get_container_id(response)) == set()


def fail_a_deletion_after_its_first_statements(create_response, gate):
    secret = create_secret()
    first = create_response.run_commands(build_spooling_command(secret), input=build_long_message(secret))
    compacted = create_compacting_turn(create_response, previous_response_id=first.id)
    paths = [f"/v1/responses/{response.id}" for response in (first, compacted)]
    expected_bodies = [create_response.server.request("GET", path).body for path in paths]
    expected_files = find_files_containing(create_response.server.data_directory / "containers", secret)
    with closing(sqlite3.connect(create_response.server.data_directory / "workshed.db", autocommit=True)) as database:
        # SQLite reports the integer overflow as an operational error.
        database.execute(f"CREATE TRIGGER fail BEFORE UPDATE ON log BEGIN SELECT abs({-(2**63)}); END")
        assert create_response.server.request("DELETE", paths[0]).status == 503
        database.execute("DROP TRIGGER fail")
    yield
    assert [create_response.server.request("GET", path).body for path in paths] == expected_bodies
    assert len(expected_files) == 2 and all(secret in path.read_text() for path in expected_files)


def rebuild_a_history_that_exceeds_the_window(create_response, gate):
    script_model(create_response.model)
    chain = [create_response(create_secret())]
    for _ in range(6):
        text = build_long_message(create_secret())
        chain.append(
            create_response(text, previous_response_id=chain[-1].id, context_management=[{"type": "compaction"}])
        )
    create_response.server.client.responses.delete(chain[0].id)
    yield
    assert list_compactions(create_response(previous_response_id=chain[-1].id))


def interrupt_the_checkout_of_a_branch(create_response, gate):
    """It must be the last scenario, so that the server is killed as soon as the branch has a spooled file."""
    containers_directory = create_response.server.data_directory / "containers"
    first = create_response.run_commands(*["seq 999"] * 5, "touch {1..1000}", options={"max_output_length": 100})
    create_response.run_commands("true", previous_response_id=first.id)
    create_response.model.queue_replies(build_shell_reply("sleep 600"))
    pattern = f"*/output/{first.output[0].call_id}.*"
    body = json.dumps(
        {
            "model": create_response.model.name,
            "previous_response_id": first.id,
            "input": "Go.",
            "tools": [build_shell_tool()],
        }
    )
    with closing(HTTPConnection("127.0.0.1", create_response.server.port)) as connection:
        connection.request("POST", "/v1/responses", body, {"authorization": f"Bearer {KEY}"})
        wait_until(lambda: len(list(containers_directory.glob(pattern))) > 5)
        yield
    create_response.server.client.responses.delete(first.id)
    assert not list(containers_directory.glob(pattern))


@requires_sqlite
def test_erasure_holds_across_a_crash(start_server, backend):
    server, gate = start_server(SMALL_WINDOW), threading.Event()
    scenarios = [
        scenario(ResponseFactory(server, backend.create_script()), gate)
        for scenario in (
            delete_from_a_container_that_predates_the_index,
            fail_a_deletion_after_its_first_statements,
            rebuild_a_history_that_exceeds_the_window,
            interrupt_run_that_compacted_deleted_text,
            interrupt_unstored_run,
            interrupt_the_checkout_of_a_branch,
        )
    ]
    for scenario in scenarios:
        next(scenario)
    server.kill()
    gate.set()
    server.start()
    for scenario in scenarios:
        next(scenario, None)

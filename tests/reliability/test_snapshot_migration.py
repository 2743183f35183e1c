"""What the migration to snapshots makes of the data that the release wrote."""

import os
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import event

from tests.store.support import UNLIMITED_RETENTION, extract_fixture
from tests.support.server import Server
from tests.support.strict import ResponseFactory, build_shell_tool, get_command_outputs
from workshed.store.engines import create_database_engine
from workshed.store.migrate import migrate_database


def add_cited_file(data_directory, container_id, file_id, content):
    """Add a cited file that the workspace no longer has, as format 1 stores it."""
    (data_directory / "blobs/containers" / container_id / file_id).write_bytes(content)
    with closing(sqlite3.connect(data_directory / "workshed.db", autocommit=True)) as database:
        database.execute(
            "INSERT INTO container_files SELECT ?, project, container_id, 'old.bin', source, ?, modified_ns,"
            " created_at, origin, false, reported, frozen FROM container_files WHERE frozen LIMIT 1",
            [file_id, len(content)],
        )


def interrupt_migration(database_path):
    engine = create_database_engine(database_path)

    @event.listens_for(engine, "before_cursor_execute")
    def raise_after_adoption(connection, cursor, statement, *_):
        if statement.startswith("UPDATE snapshot_usage"):
            raise InterruptedError

    with pytest.raises(InterruptedError):
        migrate_database(engine)
    engine.dispose()


def test_earlier_citations_download_and_earlier_responses_get_the_present_files(backend, model, tmp_path):
    expected = extract_fixture("0001", tmp_path)
    container_id, response_id = expected["container"], next(iter(expected["pages"])).rpartition("/")[2]
    contents = {"cfile_empty": b"", "cfile_large": os.urandom(2_500_000), "cfile_deleted": b"deleted"}
    for file_id, content in contents.items():
        add_cited_file(tmp_path / "data", container_id, file_id, content)
    interrupt_migration(tmp_path / "data/workshed.db")
    server = Server(tmp_path, backend.url, UNLIMITED_RETENTION, env={"WORKSHED_DATABASE": ""})
    try:
        create_response, containers = ResponseFactory(server, model), server.client.containers
        create_response.run_commands("echo later > out.txt", tools=[build_shell_tool(container_id)])
        for file_id, content in contents.items():
            assert containers.files.content.retrieve(file_id, container_id=container_id).content == content
        clone = containers.create(name="clone", extra_body={"from_response": response_id})
        response = create_response.run_commands("cat out.txt", tools=[build_shell_tool(clone.id)])
        assert get_command_outputs(response)[0].stdout == "made\n"
        changes_reply = server.request("GET", f"/v1/responses/{response_id}/changes")
        assert (changes_reply.status, changes_reply.json["error"]["code"]) == (409, "snapshot_not_found")

        blob_directory = server.data_directory / "blobs/containers" / container_id
        containers.files.delete("cfile_deleted", container_id=container_id)
        assert not (blob_directory / "cfile_deleted").exists()
        containers.delete(container_id)
        assert not blob_directory.exists()
    finally:
        server.stop()

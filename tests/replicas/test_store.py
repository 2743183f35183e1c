"""The contract of every database and every blob store."""

import asyncio
import os

import psycopg
import pytest
from sqlalchemy import insert, select, update
from sqlalchemy.exc import DBAPIError, IntegrityError

from tests.support.services import get_postgres, get_s3
from workshed.store import replicas, responses
from workshed.store.blobs import CHUNK_BYTES, BlobStore, BucketBlobBackend, DatabaseBlobBackend, RemoteBlobStore
from workshed.store.database import Change, Database, FencedError
from workshed.store.engines import create_database_engine
from workshed.store.keys import keys
from workshed.store.migrate import migrate_database
from workshed.wire.errors import ApiError
from workshed.wire.filters import ResponsesQuery
from workshed.wire.request import CreateRequest
from workshed.wire.response import Response

INSERT = insert(keys)


def build_key_row(id):
    return {"id": id, "project": "p", "hash": "h", "ending": "e", "created_at": 0}


async def test_failed_write_in_batch_rolls_back_only_itself(database):
    writes = [
        database.write(
            Change(INSERT, [build_key_row(f"first{index}")]), Change(INSERT, [build_key_row(f"{index % 49}")])
        )
        for index in range(50)
    ]
    failures = [outcome for outcome in await asyncio.gather(*writes, return_exceptions=True) if outcome]
    assert [type(failure) for failure in failures] == [IntegrityError]
    assert len(await database.fetch_all(select(keys))) == 98


async def test_unmatched_guard_rolls_back_write(database):
    guard = Change(update(keys).where(keys.c.id == "absent"), [{"ending": "x"}], is_guard=True)
    with pytest.raises(FencedError):
        await database.write(Change(INSERT, [build_key_row("a")]), guard)
    assert not await database.fetch_all(select(keys))
    with pytest.raises(FencedError):
        await database.write(guard, Change(INSERT, [build_key_row("a"), build_key_row("a")]))


async def test_query_for_nul_character_finds_no_row(database):
    assert await database.fetch_one(select(keys).where(keys.c.id == "a\0b")) is None


async def test_unbindable_value_rolls_back_write(database):
    with pytest.raises(DBAPIError):
        await database.write(Change(INSERT, [build_key_row("a")]), Change(INSERT, [build_key_row(object())]))
    await database.write(Change(INSERT, [build_key_row("b")]))
    assert [row.id for row in await database.fetch_all(select(keys))] == ["b"]


async def test_filtered_list_scans_past_rows_that_do_not_match(database, monkeypatch):
    monkeypatch.setattr(responses, "FILTER_SCAN_ROWS", 3)
    store, matching_ids = responses.ResponseStore(database, replicas.ReplicaRegistry(database)), []
    for index in range(30):
        project = "other" if index == 10 else "p"
        response = Response.from_request(CreateRequest(metadata={"batch": f"é\0{index % 10}"}), "model")
        await database.write(*store.build_save(project, response, None, 0, store.encode_segment([], [], [])))
        if (project, index % 10) == ("p", 0):
            matching_ids.append(response.id)
    filters = {"metadata": {"batch": "é\x000"}, "model": "model", "status": "in_progress"}
    for order, expected_ids in (("asc", matching_ids), ("desc", matching_ids[::-1])):
        page = await store.list_page("p", ResponsesQuery(order=order, **filters))
        assert [response.id for response in page.data] == expected_ids


async def test_stalled_writer_loses_its_locks(monkeypatch):
    monkeypatch.setattr(replicas, "STALLED_AFTER_SECONDS", 0.2)
    migrate_database(engine := create_database_engine(url := get_postgres().create_database()))
    registry = replicas.ReplicaRegistry(database := Database(engine), "own", "url")
    await registry.send_heartbeat()
    with (
        pytest.raises(psycopg.OperationalError),
        psycopg.connect(url, application_name="workshed", autocommit=True) as stalled_connection,
        stalled_connection.pipeline(),
    ):
        stalled_connection.execute("UPDATE replicas SET url = 'lost' RETURNING id").fetchall()
        await asyncio.wait_for(registry.send_heartbeat(), 10)
    assert await registry.get_url("own") == "url"
    await database.close()


async def test_writes_resume_after_connection_loss():
    migrate_database(engine := create_database_engine(url := get_postgres().create_database()))
    database = Database(engine)
    await database.write(Change(INSERT, [build_key_row("a")]))
    with psycopg.connect(url) as operator:
        operator.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid != pg_backend_pid()"
        )
    with pytest.raises(ApiError, match="not available"):
        await database.write(Change(INSERT, [build_key_row("b")]))
    await database.write(Change(INSERT, [build_key_row("c")]))
    assert {row.id for row in await database.fetch_all(select(keys))} == {"a", "c"}
    await database.close()


@pytest.fixture(params=["directory", "database", "bucket"])
async def blob_store_pair(request, tmp_path, monkeypatch):
    """Two stores on the same blobs, as in two processes."""
    if request.param == "directory":
        yield BlobStore(tmp_path), BlobStore(tmp_path)
    elif request.param == "database":
        migrate_database(engine := create_database_engine(get_postgres().create_database()))
        database = Database(engine)
        yield tuple(RemoteBlobStore(tmp_path / name, DatabaseBlobBackend(database)) for name in "ab")
        await database.close()
    else:
        for name, value in get_s3().env.items():
            monkeypatch.setenv(name, value)
        url = get_s3().create_prefix()
        yield tuple(RemoteBlobStore(tmp_path / name, BucketBlobBackend(url)) for name in "ab")


async def test_blobs_are_stored_read_and_deleted(blob_store_pair):
    writer, reader = blob_store_pair
    contents = {"a/empty": b"", "a/exact": os.urandom(CHUNK_BYTES), "a/b/large": os.urandom(3 * CHUNK_BYTES + 1)}
    for key, content in (contents | {"a/b/gone": b"x", "a/c/gone": b"x", "a/cc/kept": b"x"}).items():
        with writer.create_temporary_path() as temporary_path:
            temporary_path.write_bytes(content)
            await writer.put(key, temporary_path)
    await writer.delete("a/b/gone")
    await writer.delete("a/never")
    await writer.delete_prefix("a/c")
    for key, content in (contents | {"a/cc/kept": b"x"}).items():
        assert (await reader.get_path(key)).read_bytes() == content
    for key in ("a/b/gone", "a/c/gone"):
        with pytest.raises(FileNotFoundError):
            (await reader.get_path(key)).read_bytes()


async def test_bucket_error_is_reported_as_unavailable(tmp_path, monkeypatch):
    for name, value in (get_s3().env | {"AWS_SECRET_ACCESS_KEY": "out-of-date"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ApiError, match="file store is not available"):
        await RemoteBlobStore(tmp_path, BucketBlobBackend(get_s3().create_prefix())).get_path("a/b")

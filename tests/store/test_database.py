"""The SQLite database: which directory it belongs to, what a deletion leaves, and how readers are shared."""

import asyncio
import contextvars
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
from compression import zstd
from contextlib import closing

import pytest
from sqlalchemy import delete, event, func, insert, select

from tests.store.support import extract_fixture
from tests.support.server import requires_sqlite
from workshed.backup.create import create_backup
from workshed.server.storage import open_database
from workshed.settings import Settings, SettingsError
from workshed.store import readers, scrubbing, sqlite_file
from workshed.store.backup_lock import BackupLock
from workshed.store.database import Change
from workshed.store.files import files
from workshed.store.responses import log

SECRET = b"text that must be purged 5f0c"
MOCK_SERVER_PROGRAM = """
import pathlib, sys
from workshed.data_directory import DataDirectory, RunningServer
(directory := DataDirectory(pathlib.Path(sys.argv[1]))).acquire_lock()
directory.publish_server(RunningServer("http://old.test", ""))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
async def database(tmp_path):
    yield (database := open_database(Settings(data_dir=tmp_path)))
    await database.close()


async def create_data_directory(path):
    database = open_database(Settings(data_dir=path))
    row = {"id": "file-a", "project": "p", "filename": "a", "purpose": "user_data", "bytes": 1, "created_at": 0}
    await database.write(Change(insert(files), [row]))
    await database.close()
    (path / "containers/cntr_a").mkdir(parents=True)
    return Settings(data_dir=path)


async def store_secret(database):
    row = {"response_id": "a", "position": 0, "project": "p", "segment": SECRET * 5000}
    await database.write(Change(insert(log), [row]))


def list_files_with_secret(directory, secret=SECRET):
    # In another process: closing a descriptor of the database here would drop SQLite's locks.
    return subprocess.run(["grep", "-rlF", secret, directory], capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize("has_id", [True, False], ids=["current", "format 1"])
async def test_directory_with_data_refuses_empty_database(tmp_path, has_id):
    settings = await create_data_directory(tmp_path / "data")
    if not has_id:
        (tmp_path / "data/installation-id").unlink()
    (tmp_path / "data/workshed.db").rename(tmp_path / "saved.db")
    # The first refusal must leave nothing that makes the second attempt pass.
    for _ in range(2):
        with pytest.raises(SettingsError, match=r"database is empty.*Put its own database back"):
            open_database(settings)
    (tmp_path / "saved.db").rename(tmp_path / "data/workshed.db")
    database = open_database(settings)
    assert await database.fetch_one(select(files))
    await database.close()


async def test_directory_refuses_foreign_database_until_its_id_is_deleted(tmp_path):
    settings = await create_data_directory(tmp_path / "a")
    await create_data_directory(tmp_path / "b")
    shutil.copy(tmp_path / "b/workshed.db", tmp_path / "a")
    with pytest.raises(SettingsError, match=f"belongs to another database.*delete {tmp_path}/a/installation-id"):
        open_database(settings)
    (tmp_path / "a/installation-id").unlink()
    await open_database(settings).close()
    assert (tmp_path / "a/installation-id").read_text() == (tmp_path / "b/installation-id").read_text()


async def test_command_does_not_migrate_under_a_running_server(tmp_path):
    extract_fixture("0001", tmp_path)
    settings = Settings(data_dir=tmp_path / "data")
    command = [sys.executable, "-c", MOCK_SERVER_PROGRAM, settings.data_dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        # A second refusal shows that the first migrated nothing.
        for _ in range(2):
            with pytest.raises(SettingsError, match=r"http://old.test is an older Workshed"):
                open_database(settings, is_command=True)


async def test_erase_waits_for_reader_without_blocking_writes_and_leaves_no_text(database, tmp_path):
    await store_secret(database)
    assert list_files_with_secret(tmp_path)
    with closing(sqlite3.connect(tmp_path / "workshed.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM log").fetchall()
        erase_task = asyncio.create_task(database.erase(Change(delete(log))))
        while await database.fetch_one(select(log.c.position)):
            await asyncio.sleep(0.001)
        for _ in range(5):
            await database.write(Change(delete(files)))
        assert not erase_task.done()
    await erase_task
    assert list_files_with_secret(tmp_path) == []


@requires_sqlite
def test_deleted_response_is_in_no_file(server, model, create_response):
    model.queue_replies("Noted.")
    response = create_response(SECRET.decode() * 100)
    assert list_files_with_secret(server.data_directory)
    server.client.responses.delete(response.id)
    assert list_files_with_secret(server.data_directory) == []


async def test_start_up_finishes_interrupted_overwrite(database, tmp_path):
    await store_secret(database)
    with (
        closing(sqlite3.connect(tmp_path / "workshed.db")) as crashed_connection,
        sqlite_file.defer_overwrite(crashed_connection),
    ):
        crashed_connection.execute("DELETE FROM log").connection.commit()
        sqlite_file.truncate_log(crashed_connection)
    assert list_files_with_secret(tmp_path)
    await open_database(Settings(data_dir=tmp_path)).close()
    assert list_files_with_secret(tmp_path) == []


def create_stale_copy(directory):
    """Insert and delete rows until rebalancing has copied one into unallocated space. Return that row's text."""
    generator, texts = random.Random(0), {}
    with closing(sqlite3.connect(directory / "workshed.db")) as connection:
        connection.executescript("PRAGMA secure_delete=ON; PRAGMA synchronous=OFF")
        connection.execute("CREATE TABLE texts (id INTEGER PRIMARY KEY, text BLOB)")
        while True:
            for _ in range(500):
                texts[row_id] = b"<%09d>" % (row_id := generator.randrange(10**9))
                padding = b"." * generator.choice([20, 100, 900])
                connection.execute("INSERT INTO texts VALUES (?, ?)", [row_id, texts[row_id] + padding])
            for row_id in generator.sample(list(texts), 300):
                connection.execute("DELETE FROM texts WHERE id = ?", [row_id]).connection.commit()
                if (text := texts.pop(row_id)) in connection.serialize():
                    return text


async def test_stale_copy_of_deleted_row_is_in_no_backup_and_is_scrubbed(tmp_path, monkeypatch):
    monkeypatch.setattr(scrubbing, "PAGES_PER_BATCH", 16)
    settings = await create_data_directory(tmp_path / "data")
    text, path = create_stale_copy(settings.data_dir), settings.data_dir / "workshed.db"
    create_backup(settings, tmp_path / "backup", print)
    assert text not in zstd.decompress((tmp_path / "backup").read_bytes())

    database = open_database(settings)
    assert list_files_with_secret(settings.data_dir, text)
    # This also caches the pages in the writer's connection.
    rows = await database.transact(lambda connection: connection.exec_driver_sql("SELECT * FROM texts").all())
    await database.erase(Change(delete(files)))
    async with asyncio.timeout(20):
        while list_files_with_secret(settings.data_dir, text):
            await asyncio.sleep(0.02)
    # An update of the same size rewrites each page from the cache.
    rewrite = "UPDATE texts SET text = CAST(replace(text, '.', ',') AS BLOB)"
    await database.transact(lambda connection: connection.exec_driver_sql(rewrite))
    await database.close()
    assert text not in path.read_bytes()
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert [(id, old.replace(b".", b",")) for id, old in rows] == list(connection.execute("SELECT * FROM texts"))


async def test_slow_reads_of_one_project_leave_threads_for_others(database):
    gate = threading.Event()
    event.listen(database.engine, "checkout", lambda connection, *_: connection.create_function("block", 0, gate.wait))

    async def read_as_project(project, query):
        readers.current_project.set(project)
        return await database.fetch_one(query)

    slow_reads = [
        asyncio.create_task(read_as_project("heavy", select(func.block()))) for _ in range(3 * readers.THREAD_COUNT)
    ]
    try:
        await asyncio.sleep(0)
        # A cancelled read still occupies its thread.
        slow_reads.pop(0).cancel()
        light_reads = asyncio.gather(*(read_as_project("light", select(1)) for _ in range(10)))
        assert await asyncio.wait_for(light_reads, 10) == [(1,)] * 10
    finally:
        gate.set()
    assert set(await asyncio.gather(*slow_reads)) == {(1,)}


async def test_backup_waits_for_nested_deletions_and_blocks_new_ones():
    lock, events, finish_backup = BackupLock(), [], asyncio.Event()

    async def run_backup():
        async with lock.exclusive():
            events.append("backup")
            await finish_backup.wait()

    async def delete_file(name):
        async with lock.shared():
            events.append(name)

    async with lock.shared():
        backup = asyncio.create_task(run_backup())
        late_deletion = asyncio.create_task(delete_file("late"), context=contextvars.Context())
        await asyncio.sleep(0)
        await delete_file("nested")
    await asyncio.sleep(0.01)
    assert events == ["nested", "backup"]
    finish_backup.set()
    await asyncio.gather(backup, late_deletion)
    assert events[-1] == "late"

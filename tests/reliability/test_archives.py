"""An archive is applied completely or not at all: in a crash, at a limit, after a disconnect and during a backup."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.reliability.test_backup import connect_as_backup
from tests.reliability.test_container_retention import execute_sql
from tests.support.archives import build_entry, build_tar, build_zip, get_tree, put_archive, run_command
from tests.support.server import KEY, Server, requires_sqlite, wait_until

OLD_TREE = {"d": None, "d/one": b"old", "d/two": b"old"}
ARCHIVE = build_zip({"d/one": "new", "d/two": "new", "d/three": "new"})
CONFIG = "[containers]\nmax_disk_mib = 8\n[projects.limited]\nstorage_mib = 1"


@pytest.fixture(scope="module")
def server(backend, tmp_path_factory):
    directory = tmp_path_factory.mktemp("archives")
    env = {"PYTHONPATH": str(Path(__file__).with_name("crash_hook")), "WORKSHED_TEST_CRASH": str(directory / "crash")}
    server = Server(directory, backend.url, CONFIG, env=env)
    yield server
    server.stop()


@pytest.fixture
def container(server):
    container_id = server.client.containers.create(name="test").id
    run_command(server, container_id, "mkdir d; printf old | tee d/one > d/two")
    return container_id


def test_crash_between_renames_applies_nothing(server, container):
    trigger_path = Path(server.env["WORKSHED_TEST_CRASH"])
    archive = build_zip({f"d/{name}": "new" for name in ("one", "two")})
    # The second file that is replaced goes to the path `1` in the staging directory.
    trigger_path.write_text("os.rename /1'")
    with pytest.raises(ConnectionError):
        put_archive(server, container, archive)
    assert server.process.wait(20) == -signal.SIGKILL
    trigger_path.unlink()
    workspace = server.data_directory / "containers" / container / "data"
    assert sorted(path.read_text() for path in workspace.glob("d/*")) == ["new", "old"]

    server.start()

    assert get_tree(server, container) == OLD_TREE
    assert run_command(server, container, "cat d/*") == "oldold"


@requires_sqlite
def test_failed_snapshot_undoes_merge(server, container):
    get_tree(server, container)
    # An integer overflow is an operational error, like a database that is unavailable.
    execute_sql(server, "CREATE TRIGGER failure BEFORE INSERT ON snapshot_objects BEGIN SELECT abs(1 << 63); END")
    try:
        assert put_archive(server, container, ARCHIVE).status == 503
    finally:
        execute_sql(server, "DROP TRIGGER failure")

    assert get_tree(server, container) == OLD_TREE


def test_limits_apply_to_unpacked_size(server, container):
    reply = put_archive(server, container, build_zip({"zeros": bytes(9 * 2**20)}))
    assert (reply.status, "'zeros'" in reply.json["error"]["message"]) == (400, True)
    key = server.create_key("limited")
    assert put_archive(server, container, ARCHIVE, key=key).status == 404
    limited_id = server.create_client(key).containers.create(name="limited").id
    statuses = [
        put_archive(server, limited_id, build_zip({name: bytes(600_000).replace(b"\0", name.encode())}), key=key).status
        for name in "ab"
    ]
    assert statuses == [200, 429]
    assert get_tree(server, container) == OLD_TREE


@requires_sqlite
def test_disconnects_leave_nothing_behind(server, container):
    def send_request(method, body=b"", length=0):
        connection = socket.create_connection(("127.0.0.1", server.port))
        head = f"{method} /v1/containers/{container}/archive HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {KEY}\r\n"
        connection.sendall(f"{head}content-length: {length}\r\n\r\n".encode() + body)
        return connection

    def count_downloads():
        return execute_sql(server, "SELECT count(*) FROM snapshot_references WHERE name = 'download'")[0][0]

    archive = build_tar(build_entry("a", os.urandom(2**20)))
    send_request("PUT", archive, len(archive) + 1).close()
    assert get_tree(server, container) == OLD_TREE

    run_command(server, container, "for n in $(seq 100); do truncate -s 8M $n; done")
    with send_request("GET"):
        wait_until(count_downloads)
    wait_until(lambda: not count_downloads())


@requires_sqlite
def test_upload_waits_only_until_backup_has_read_its_container(server, container):
    with ThreadPoolExecutor() as threads, connect_as_backup(server) as backup:
        assert container in backup.recv()
        backup.send("[]")
        upload = threads.submit(put_archive, server, container, ARCHIVE)
        assert backup.recv(20) == f'"{container}"'
        assert (server.data_directory / "containers" / container / "data/d/one").read_text() == "old"
        backup.send(f'"{container}"')

        assert upload.result().status == 200
        assert get_tree(server, container)["d/one"] == b"new"

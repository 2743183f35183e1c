"""What each kind of key may do, and that it stops working when it is revoked."""

import http.client
import json
import subprocess
import threading
from contextlib import closing

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.api.test_websocket import open_socket
from tests.support.scripted_model import Reply, build_chunk
from tests.support.server import KEY, WORKSHED
from workshed.data_directory import DataDirectory


def run_command(server, *arguments, env=None):
    command = [*WORKSHED, *arguments, "--data-dir", server.data_directory, "--config", server.config]
    return subprocess.check_output(command, text=True, env=env or server.env).strip()


def open_reply(server, path, key):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)
    connection.request("GET", path, headers={"authorization": f"Bearer {key}", "connection": "close"})
    return closing(connection.getresponse())


def test_metrics_need_operator_or_metrics_role(server):
    metrics_key = run_command(server, "keys", "create", "--role", "metrics")
    keys = KEY, metrics_key, server.create_key("default"), None
    assert [server.request("GET", "/metrics", key=key).status for key in keys] == [200, 200, 403, 401]
    assert server.request("POST", "/v1/containers", {"name": "a"}, key=metrics_key).status == 403
    with pytest.raises(InvalidStatus, match="403"):
        open_socket(server, metrics_key)


def test_revoking_key_closes_its_streams_downloads_and_websockets(server, model):
    revoked_key, remaining_key = server.create_key("revocation"), server.create_key("revocation")
    client, released = server.create_client(remaining_key), threading.Event()
    model.queue_replies(Reply([build_chunk(content="So"), released, build_chunk("stop")]))
    stream_path = (
        f"/v1/responses/{client.responses.create(model=model.name, input='Go.', background=True).id}?stream=true"
    )
    upload = client.files.create(file=("a.bin", bytes(32 * 2**20)), purpose="user_data")
    with (
        open_reply(server, stream_path, revoked_key) as stream,
        open_reply(server, stream_path, remaining_key) as remaining_stream,
        open_reply(server, f"/v1/files/{upload.id}/content", revoked_key) as download,
        open_socket(server, revoked_key) as websocket,
    ):
        run_command(server, "keys", "revoke", revoked_key)
        assert json.loads(websocket.recv(20))["error"]["code"] == "invalid_api_key"
        with pytest.raises(ConnectionClosed):
            websocket.recv(20)
        released.set()
        for reply in (stream, download):
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                reply.read()
        assert b"response.completed" in remaining_stream.read()
    client.files.delete(upload.id)


def test_key_from_environment_is_not_written_to_disk(start_server):
    server = start_server()
    container = server.client.containers.create(name="found")
    env_without_key = {name: value for name, value in server.env.items() if name != "WORKSHED_API_KEY"}
    assert container.id in run_command(server, "containers", "list", env=env_without_key)
    process_key = DataDirectory(server.data_directory).find_running_server().key
    server.kill()
    assert not [
        path for path in server.data_directory.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]
    server.start()
    assert server.request("GET", "/v1/files", key=process_key).status == 401

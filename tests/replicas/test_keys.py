"""Keys on two replicas."""

import json
import subprocess

from tests.api.test_websocket import open_socket
from tests.support.server import WORKSHED
from tests.support.strict import ResponseFactory, get_container_id
from workshed.data_directory import DataDirectory


def test_key_revocation_closes_connections_on_every_replica(replica_pair):
    first, second = replica_pair
    key = first.create_key("revocation")
    with open_socket(first, key) as first_socket, open_socket(second, key) as second_socket:
        subprocess.run(
            [*WORKSHED, "keys", "revoke", key, "--data-dir", first.data_directory], env=first.env, check=True
        )
        for websocket in (first_socket, second_socket):
            assert json.loads(websocket.recv(20))["error"]["code"] == "invalid_api_key"


def test_request_with_process_key_is_forwarded(replica_pair, model):
    owner, forwarder = replica_pair
    container_id = get_container_id(ResponseFactory(owner, model).run_commands("true"))
    process_key = DataDirectory(forwarder.data_directory).find_running_server().key
    reply = forwarder.request("POST", f"/v1/containers/{container_id}/exec", {"command": "echo ran"}, key=process_key)
    assert reply.status == 200 and b'"stdout":"ran\\n"' in reply.body

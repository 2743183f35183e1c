"""A PostgreSQL primary that stops answering behind a proxy, which keeps its connections open."""

import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.runs.support import wait_for_response
from tests.support.scripted_model import Reply, build_text_reply
from tests.support.server import wait_until
from tests.support.services import get_postgres
from tests.support.strict import ResponseFactory


class FreezableProxy:
    """Forwards TCP on loopback. After `freeze_connections`, those that exist stay open and forward nothing."""

    def __init__(self, target_port):
        self._target_port, self._generation = target_port, 0
        self._sockets = [listener := socket.create_server(("127.0.0.1", 0))]
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, args=[listener], daemon=True).start()

    def freeze_connections(self):
        self._generation += 1

    def close(self):
        for connection in self._sockets:
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self, listener):
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", self._target_port))
                self._sockets += pair
                threading.Thread(target=self._forward_bytes, args=[pair, self._generation], daemon=True).start()

    def _forward_bytes(self, pair, generation):
        with suppress(OSError, ValueError):
            while (source := select.select(pair, [], [])[0][0]) and generation == self._generation:
                if not (data := source.recv(2**16)):
                    return
                pair[source is pair[0]].sendall(data)


@pytest.fixture
def proxy():
    yield (proxy := FreezableProxy(int(get_postgres().port)))
    proxy.close()


@pytest.mark.timeout(120)
def test_replica_replaces_unresponsive_connections(proxy, start_server, model):
    url = get_postgres().create_database().replace(get_postgres().port, str(proxy.port))
    server, gate = start_server(env={"WORKSHED_DATABASE": url}), threading.Event()
    model.default_reply = Reply([gate, *build_text_reply("Survived.").steps])
    response_id = ResponseFactory(server, model)(background=True).id
    wait_until(lambda: model.requests)
    # Opens more reader connections.
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(server.client.responses.retrieve, [response_id] * 40))

    proxy.freeze_connections()
    gate.set()
    assert server.request("POST", "/v1/conversations", {}).status in (200, 503)
    wait_until(lambda: server.request("GET", "/ready", key=None).status == 200, 60)
    assert wait_for_response(server.client, response_id).output_text == "Survived."

"""A real server on the tests' scripted model."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.scripted_model import ScriptedBackend, build_text_reply
from tests.support.server import Server


@contextmanager
def start_scripted_server(config="", env=None):
    """Yield the server and its model, which answers "Done." unless other replies are queued."""
    with ScriptedBackend() as backend, tempfile.TemporaryDirectory() as directory:
        server, model = Server(Path(directory), backend.url, config, env=env), backend.create_script()
        model.default_reply = build_text_reply("Done.")
        try:
            yield server, model
        finally:
            server.stop()


def time_response(server, model, tool, **request):
    """Return a response's duration in seconds, and its id. It bypasses the SDK, whose cost grows with the request."""
    start = time.perf_counter()
    body = {"model": model.name, "input": "Go.", "tools": [tool]} | request
    reply = server.request("POST", "/v1/responses", body, timeout_seconds=600)
    assert reply.status == 200, reply.body
    return time.perf_counter() - start, reply.json["id"]

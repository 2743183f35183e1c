import json
import select
import socket
import socketserver
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.scripted_model import DONE, Reply, build_call_reply, build_chunk, build_text_reply, build_usage_chunk
from tests.support.server import CACHE

CONFIG = Path(__file__).with_name("snippets").joinpath("codex.toml").read_text()
PATCH = "*** Begin Patch\n*** Update File: greeting.txt\n@@\n-hello\n+goodbye\n*** End Patch\n"
COMMAND_ARGUMENTS = {"cmd": "tr a-z A-Z < greeting.txt"}

# Codex selects its tools by model name. Each case is an edit followed by a command.
REPLIES_BY_MODEL = {
    "my-model": [
        build_call_reply("exec_command", cmd=f"apply_patch <<'END'\n{PATCH}END"),
        build_call_reply("exec_command", **COMMAND_ARGUMENTS),
    ],
    "gpt-5.5": [build_call_reply("apply_patch", input=PATCH), build_call_reply("exec_command", **COMMAND_ARGUMENTS)],
    "gpt-6.3-astra": [
        build_call_reply("functions__exec", input=f"text(await tools.apply_patch({json.dumps(PATCH)}))"),
        build_call_reply("exec", input=f"text(await tools.exec_command({json.dumps(COMMAND_ARGUMENTS)}))"),
    ],
}
TRANSPORTS = pytest.mark.parametrize("transport", ["http", "websocket"])


class RelayHandler(socketserver.BaseRequestHandler):
    """Relays a connection to the server, and records its first HTTP method."""

    def handle(self):
        self.server.methods.add(self.request.recv(16, socket.MSG_PEEK).split()[0])
        with socket.create_connection(("127.0.0.1", self.server.target)) as target, suppress(ConnectionError):
            peers = {self.request: target, target: self.request}
            while data := (source := select.select(list(peers), [], [])[0][0]).recv(65536):
                peers[source].sendall(data)


@pytest.fixture
def relay(clients):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), RelayHandler) as relay:
        relay.daemon_threads, relay.target, relay.methods = True, clients.server.port, set()
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def run_codex(clients, relay):
    def run(model, transport, *config_changes):
        config = CONFIG.replace(":8700", f":{relay.server_address[1]}").replace("my-model", model.name)
        if transport == "http":
            config = config.replace("supports_websockets = true", "")
        for old, new in config_changes:
            assert old in config
            config = config.replace(old, new)
        # Codex refuses to install its helper programs in the temporary directory.
        with tempfile.TemporaryDirectory(dir=CACHE, ignore_cleanup_errors=True) as home:
            Path(home, "config.toml").write_text(config)
            command = ["codex", "exec", "--json", "--skip-git-repo-check", "--sandbox", "workspace-write", "Go."]
            events = list(map(json.loads, clients.execute(*command, CODEX_HOME=home).splitlines()))
        assert relay.methods == {b"POST" if transport == "http" else b"GET"}
        # It reports a retry as an error, and also a model that it has no metadata for.
        errors = [event.get("item", event) for event in events if event.get("item", event)["type"] == "error"]
        assert [error for error in errors if "metadata" not in error["message"]] == []
        return [event["item"] for event in events if event["type"] == "item.completed"]

    (clients.directory / "greeting.txt").write_text("hello\n")
    return run


def add_full_window_usage(reply):
    return Reply([*reply.steps[:-2], build_usage_chunk(prompt_tokens=32_000), DONE])


@TRANSPORTS
@pytest.mark.parametrize("name", REPLIES_BY_MODEL)
def test_codex_edits_file_and_runs_command(run_codex, clients, backend, name, transport):
    model = backend.create_script(name).queue_replies(*REPLIES_BY_MODEL[name], "Done.")
    assert run_codex(model, transport)[-1]["text"] == "Done."
    assert (clients.directory / "greeting.txt").read_text() == "goodbye\n"
    assert "GOODBYE" in model.tool_results[-1]
    for previous_request, next_request in zip(model.requests, model.requests[1:], strict=False):
        assert next_request["messages"][: len(previous_request["messages"])] == previous_request["messages"]


@TRANSPORTS
@pytest.mark.parametrize("compactor", ["workshed", "codex"])
def test_codex_compacts_and_continues(run_codex, model, transport, compactor):
    steps = [build_call_reply("exec_command", cmd=f"seq -f 'line %g of the {n}th listing' 900") for n in (4, 5, 6)]
    steps = [
        *steps[:-1],
        add_full_window_usage(steps[-1]),
        build_call_reply("exec_command", **COMMAND_ARGUMENTS),
        build_text_reply("Done."),
    ]
    model.default_reply = lambda request: (
        steps.pop(0) if request.get("tools") else build_text_reply("Three listings were printed.")
    )
    config_changes = [('capabilities.remote_compaction = "v2"', "")] if compactor == "codex" else []
    assert run_codex(model, transport, *config_changes)[-1]["text"] == "Done."
    assert (
        "line 7 of the 4th listing" in str(model.requests[1]) and "line 7 of the 4th listing" not in model.prompt_text
    )
    assert ("[Dropped to save room" in model.prompt_text) == (compactor == "workshed")
    assert "Go." in model.prompt_text and "HELLO" in model.tool_results[-1]


def test_codex_searches_for_tool_and_calls_it(run_codex, backend):
    model = backend.create_script("gpt-5.5").queue_replies(
        build_call_reply("tool_search", query="goal"), build_call_reply("goals__get_goal"), "Done."
    )
    assert run_codex(model, "http")[-1]["text"] == "Done."
    assert "goals__get_goal" in model.tool_results[0] and json.loads(model.tool_results[1])["goal"] is None


@TRANSPORTS
def test_heartbeats_prevent_idle_timeout(run_codex, model, transport):
    model.queue_replies(
        Reply(
            [
                build_chunk(content="Slow"),
                7,
                build_chunk(content=" but sure."),
                build_chunk("stop"),
                build_usage_chunk(),
                DONE,
            ]
        )
    )
    short_timeout = ('name = "Workshed"', 'name = "Workshed"\nstream_idle_timeout_ms = 5000')
    assert run_codex(model, transport, short_timeout)[-1]["text"] == "Slow but sure."

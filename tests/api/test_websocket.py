"""WebSocket mode."""

import gzip
import json
import threading
from compression import zstd

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.scripted_model import DONE, Reply, build_chunk, build_error_reply
from tests.support.server import KEY
from tests.support.strict import TERMINAL_EVENT_TYPES, check_events


def open_socket(server, key=KEY):
    return connect(f"ws://127.0.0.1:{server.port}/v1/responses", additional_headers={"authorization": f"Bearer {key}"})


@pytest.fixture
def socket(server):
    with open_socket(server) as socket:
        yield socket


def send_create(socket, model, **fields):
    socket.send(json.dumps({"type": "response.create", "model": model.name, "input": "Go.", **fields}))


def run_turn(socket, model, **fields):
    """Send a `response.create` event, and return the final response or the error frame."""
    send_create(socket, model, **fields)
    events = [json.loads(socket.recv(20))]
    while events[-1]["type"] not in TERMINAL_EVENT_TYPES and "status" not in events[-1]:
        events.append(json.loads(socket.recv(20)))
    return events[-1] if "status" in events[-1] else check_events(events)


def test_sdk_connects(client, model):
    model.queue_replies("Hello.")
    with client.responses.connect() as connection:
        connection.response.create(model=model.name, input="Hi.")
        final = next(event for event in connection if event.type == "response.completed")
    assert client.responses.retrieve(final.response.id).output_text == "Hello."


def test_unstored_chain_is_visible_only_on_its_socket(server, socket, client, model):
    warmup = run_turn(socket, model, input="Context.", store=False, generate=False)
    assert (warmup["output"], model.requests) == ([], [])
    model.queue_replies("One.", "Two.", "Three.")
    first = run_turn(socket, model, store=False, previous_response_id=warmup["id"])
    with open_socket(server) as other_socket:
        assert (
            run_turn(other_socket, model, previous_response_id=first["id"])["error"]["code"]
            == "previous_response_not_found"
        )
    stored = run_turn(socket, model, input="Keep this.", previous_response_id=first["id"])
    client.responses.delete(run_turn(socket, model, generate=False)["id"])
    client.responses.create(model=model.name, input="Last.", previous_response_id=stored["id"])
    assert [message["content"] for message in model.messages] == [
        "Context.\n\nGo.",
        "One.",
        "Keep this.",
        "Two.",
        "Last.",
    ]


def test_failed_continuation_evicts_parent(socket, model):
    model.queue_replies("One.", build_error_reply(400, {}))
    first = run_turn(socket, model, store=False)
    assert run_turn(socket, model, store=False, previous_response_id=first["id"])["status"] == "failed"
    assert run_turn(socket, model, store=False, previous_response_id=first["id"])["status"] == 400


def test_streams_are_ordered_and_independent(socket, backend):
    gate = threading.Event()
    slow_model = backend.create_script().queue_replies(
        Reply([gate, build_chunk(content="First."), build_chunk("stop"), DONE]), "Second."
    )
    fast_model = backend.create_script().queue_replies("Quick.")
    for model, stream_id in ((slow_model, "a"), (slow_model, "a"), (fast_model, "b")):
        send_create(socket, model, stream_id=stream_id)
    completions = []
    while len(completions) < 3:
        event = json.loads(socket.recv(20))
        if event["type"] == "response.completed":
            completions.append((event["stream_id"], event["response"]["output"][0]["content"][0]["text"]))
            gate.set()
    assert completions == [("b", "Quick."), ("a", "First."), ("a", "Second.")]


def test_invalid_frames_get_errors_and_socket_stays_open(server, socket, model):
    socket.send("not json")
    assert json.loads(socket.recv(20))["error"]["code"] == "invalid_json"
    assert run_turn(socket, model, stream_id="no spaces")["error"]["code"] == "invalid_stream_id"
    assert run_turn(socket, model, background=True)["error"]["param"] == "background"
    assert run_turn(socket, model, type="response.steer")["error"]["param"] == "type"
    for index in range(32):
        assert run_turn(socket, model, stream_id=str(index), generate=False, store=False)["status"] == "completed"
    assert run_turn(socket, model, stream_id="more")["error"]["code"] == "websocket_stream_limit_reached"
    with pytest.raises(InvalidStatus, match="401"):
        open_socket(server, "wrong")


def test_closing_socket_closes_backend_connection(socket, model):
    model.queue_replies(Reply([step for _ in range(2000) for step in (build_chunk(content="x"), 0.01)]))
    send_create(socket, model)
    while json.loads(socket.recv(20))["type"] != "response.output_text.delta":
        pass
    socket.close()
    assert model.client_disconnected.wait(10)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_compressed_bodies_are_read_up_to_the_limit(server, model, encoding, compress):
    def post_body(body):
        return server.request("POST", "/v1/responses", body, {"content-encoding": encoding})

    model.queue_replies("Hi.")
    assert post_body(compress(json.dumps({"model": model.name, "input": "Go."}).encode())).json["status"] == "completed"
    assert post_body(compress(b" " * (81 * 2**20), 1)).status == 413
    assert encoding in post_body(b"plain text").json["error"]["message"]

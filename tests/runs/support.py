"""Helpers that poll background responses and read event streams."""

import http.client
import json

from tests.support.server import KEY, wait_until
from tests.support.strict import check_events, parse_sse


def wait_for_response(client, id):
    """Poll the response until it has a final status, and return it."""

    def find_finished_response():
        response = client.responses.retrieve(id)
        return response.status not in ("queued", "in_progress") and response

    return wait_until(find_finished_response, 60)


def get_stored_events(server, id):
    """Return the stored stream of a background response, after validating it."""
    events = parse_sse(server.request("GET", f"/v1/responses/{id}?stream=true").body)
    check_events(events)
    return events


def read_events(server, method, path, body=None):
    """Yield events as they arrive, until the stream ends or the connection fails."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    try:
        connection.request(method, path, body and json.dumps(body), {"authorization": f"Bearer {KEY}"})
        for line in connection.getresponse():
            if line.startswith(b"data: {") and line.endswith(b"\n"):
                yield json.loads(line[6:])
    except OSError, http.client.HTTPException:
        return
    finally:
        connection.close()


def read_until_event(events, event_type):
    """Return the events up to and including the first one of `event_type`."""
    received_events = []
    for event in events:
        received_events.append(event)
        if event["type"] == event_type:
            return received_events
    raise AssertionError(f"no {event_type} among {[event['type'] for event in received_events]}")


def stream_twice(server, model, tools):
    """Return the events of a request and of its repeat, without heartbeats, which depend on timing."""
    body = {"model": model.name, "input": "Go.", "stream": True, "tools": tools}
    for _ in range(2):
        events = parse_sse(server.request("POST", "/v1/responses", body, {"Idempotency-Key": model.name}).body)
        check_events(events)
        yield [event | {"sequence_number": 0} for event in events[2:] if event["type"] != "response.in_progress"]

"""Background runs under repeated `kill -9`."""

import itertools
import random
import threading
import time

import pytest

from tests.runs.support import get_stored_events, read_events, wait_for_response
from tests.support.scripted_model import DONE, Reply, build_chunk, build_shell_reply
from tests.support.strict import ResponseFactory, build_shell_tool, get_container_id

KILL_COUNT = 50
STEP_COUNT = 12


def script_logging_model(model):
    """Script `model` to log a unique number in each command, so a duplicate line means that a command ran twice."""
    numbers = itertools.count()

    def build_reply(request):
        if sum(message["role"] == "tool" for message in request["messages"]) >= STEP_COUNT:
            return Reply([build_chunk(content="All "), 0.03, build_chunk(content="done."), build_chunk("stop"), DONE])
        step = build_shell_reply(f"echo {next(numbers)} | tee -a log; sleep 0.02")
        return Reply([build_chunk(content="Next"), 0.01, *step.steps])

    model.default_reply = build_reply
    return model


@pytest.mark.timeout(900)
def test_background_runs_survive_kills_at_random_points(start_server, backend):
    server, random_generator = start_server(), random.Random(1)
    received_events = {}

    def read_stream(id):
        path = f"/v1/responses/{id}?stream=true&starting_after={len(received_events[id]) - 1}"
        received_events[id].extend(read_events(server, "GET", path))

    for _ in range(KILL_COUNT):
        model = script_logging_model(backend.create_script())
        response = ResponseFactory(server, model)(tools=[build_shell_tool()], background=True)
        received_events[response.id] = []
        readers = [threading.Thread(target=read_stream, args=(id,)) for id in list(received_events)[-6:]]
        for reader in readers:
            reader.start()
        time.sleep(random_generator.uniform(0, 0.8))
        server.kill()
        for reader in readers:
            reader.join()
        server.start()

    interrupted_count = 0
    for id, events in received_events.items():
        response = wait_for_response(server.client, id)
        assert response.status == "completed"
        stored_events = get_stored_events(server, id)
        assert stored_events[: len(events)] == events
        assert stored_events[-1]["response"]["output"] == [item.to_dict() for item in response.output]
        log = (server.data_directory / "containers" / get_container_id(response) / "data/log").read_text().split()
        assert len(log) == len(set(log))
        results = [item for item in response.output if item.type == "shell_call_output"]
        assert {item.output[0].stdout.strip() for item in results if item.status == "completed"} <= set(log)
        interrupted_count += sum(item.status == "incomplete" for item in results)
    assert interrupted_count > 0

"""Cancels and deletions at random points of hosted runs."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.context.support import COMPACT_AT_1000, assert_calls_paired, is_summary_request
from tests.runs.support import read_events
from tests.support.scripted_model import Reply, build_calls_reply, build_chunk, build_text_reply
from tests.support.strict import build_shell_tool, check_events

RUN_COUNT = 80


def build_reply(request):
    if is_summary_request(request):
        return Reply([0.02, *build_text_reply("SUMMARY").steps])
    if "Stop now." in str(request["messages"][-1]):
        return build_text_reply("Stopped.")
    parallel_calls = ("shell", {"command": "seq 200; sleep 0.03"}), ("python", {"code": "print(1)"})
    return build_calls_reply(*parallel_calls, leading_steps=[build_chunk(content="Next"), 0.01])


@pytest.mark.timeout(600)
def test_run_cancelled_at_random_point_can_be_continued_and_deleted(start_server, backend):
    server = start_server()
    tools = [build_shell_tool(), {"type": "code_interpreter", "container": {"type": "auto"}}]

    def cancel_and_continue_run(seed):
        model, background = backend.create_script(), seed % 2 == 0
        model.default_reply = build_reply
        body = {"model": model.name, "tools": tools, "context_management": COMPACT_AT_1000}
        stream = read_events(
            server, "POST", "/v1/responses", body | {"input": "Go.", "stream": True, "background": background}
        )
        first_event = next(stream)
        id = first_event["response"]["id"]
        time.sleep(random.Random(seed).random() ** 2 * 2)
        assert server.client.responses.cancel(id).status == "cancelled"
        final_response = check_events([first_event, *stream])
        assert server.request("GET", f"/v1/responses/{id}").json == final_response

        stop_message = {"role": "user", "content": "Stop now."}
        chained = server.client.responses.create(**body, input=[stop_message], previous_response_id=id)
        assert chained.tools[0].environment.container_id == final_response["tools"][0]["environment"]["container_id"]
        replayed = server.client.responses.create(**body, input=[*final_response["output"], stop_message], store=False)
        assert chained.output_text == replayed.output_text == "Stopped."
        for request in model.requests:
            assert_calls_paired(request)
        server.client.responses.delete(id)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(cancel_and_continue_run, range(RUN_COUNT)))
    assert b"workshed_responses_running 0" in server.request("GET", "/metrics").body

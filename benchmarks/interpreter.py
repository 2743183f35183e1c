"""The cost of a code interpreter step, compared with a shell step that starts a new Python process."""

import time

from benchmarks.scripted_server import start_scripted_server
from tests.support.scripted_model import build_call_reply, build_shell_reply
from tests.support.strict import ResponseFactory, build_shell_tool

TOOLS = [build_shell_tool(), {"type": "code_interpreter", "container": {"type": "auto"}}]
STEP_COUNTS_BY_CODE = {"1 + 1": 50, "import pandas; pandas.Series([1, 2]).sum()": 10}


def measure_step_seconds(create_response, reply, step_count):
    """Return the mean duration of a step. An untimed first turn starts the sandbox and imports the modules."""
    create_response.model.queue_replies(reply, "Ready.", *[reply] * step_count, "Done.")
    warmup_response = create_response(tools=TOOLS)
    start_time = time.perf_counter()
    create_response(tools=TOOLS, previous_response_id=warmup_response.id)
    return (time.perf_counter() - start_time) / step_count


def main():
    with start_scripted_server() as (server, model):
        create_response = ResponseFactory(server, model)
        for code, step_count in STEP_COUNTS_BY_CODE.items():
            seconds = measure_step_seconds(create_response, build_call_reply("python", code=code), step_count)
            baseline = measure_step_seconds(create_response, build_shell_reply(f"python3 -c '{code}'"), step_count)
            print(f"{code:45} {seconds * 1000:6.1f} ms a step, {seconds / baseline:.2f}x of python3 -c in the shell")


if __name__ == "__main__":
    main()

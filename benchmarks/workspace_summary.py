"""The time that the workspace summary adds: a container's first response, compared with the next, which has none."""

import statistics

from benchmarks.scripted_server import start_scripted_server, time_response
from tests.support.strict import ResponseFactory, build_shell_tool, get_command_outputs
from workshed.containers.workspace_summary import get_summary_budget

ROUND_COUNT = 7
SETUP_COMMANDS = {
    "500 MB CSV": "(echo day,product,revenue; yes 2025-01-01,kettle,19.99) | head -c 500000000 > sales.csv",
    "10,000 files": "mkdir parts; for n in {1..10000}; do printf 'a,b\\n1,2\\n' > parts/$n.csv; done",
}


def report_overhead(server, model, label, command):
    tool = build_shell_tool(server.client.containers.create(name=label).id)
    assert (
        get_command_outputs(ResponseFactory(server, model).run_commands(command, tools=[tool]))[0].outcome.exit_code
        == 0
    )
    durations, baseline_durations = [], []
    for _ in range(ROUND_COUNT):
        seconds, response_id = time_response(server, model, tool)
        durations.append(seconds)
        baseline_durations.append(time_response(server, model, tool, previous_response_id=response_id)[0])
    summary_length = len(model.prompt_text.partition("<container>\n")[2].partition("\n</container>")[0])
    median_ms, baseline_ms = statistics.median(durations) * 1000, statistics.median(baseline_durations) * 1000
    print(
        f"{label:14} adds {median_ms - baseline_ms:4.0f} ms (target 300), {median_ms / baseline_ms:.1f}x of a "
        f"response without a summary; {summary_length} of {get_summary_budget(None)} characters"
    )


def main():
    with start_scripted_server() as (server, model):
        for label, command in SETUP_COMMANDS.items():
            report_overhead(server, model, label, command)


if __name__ == "__main__":
    main()

"""Compares Workshed with other Responses servers, in alternating rounds on the same instant model.

Usage: python -m benchmarks.servers [--write] [NAME...]

`--write` replaces the table below `<!-- servers -->` in docs/development/benchmarks.md, and speed.svg beside it.
"""

import re
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import uvloop
from msgspec import json

from benchmarks import processes
from benchmarks.http_client import HttpClient, measure_throughput

SERVER_NAMES = ("Workshed", "agentic-api", "ogx", "LiteLLM")
ROUND_COUNT = 3
DOCS_PAGE = Path(__file__).parents[1] / "docs/development/benchmarks.md"
MARKED_TABLE = re.compile(r"(?<=<!-- servers -->\n)(\|.*\n)*")
# Keyed by row label, in the order of `measure_server`'s results.
IS_HIGHER_BETTER = {
    "Requests/s, 32 clients": True,
    "Tokens/s in a 2,000-token reply": True,
    "One request, ms": False,
    "First delta, ms": False,
    "Turn 100 of a chain, ms": False,
    "Stored after 100 turns, KiB": False,
    "Start to healthy, s": False,
    "Idle memory, MiB": False,
}


async def measure_server(server):
    time.sleep(1.5)
    idle_mib = processes.get_resident_mib(server.pid)
    client, request = await HttpClient.connect(server.port), {"model": server.model, "input": "Say hello."}
    turn_100_ms, stored_kib = await measure_chain(client, server)
    request_ms = await client.measure_median_ms(request, repeat_count=100)
    first_delta_ms = median([await time_first_delta(client, request | {"stream": True}) for _ in range(100)])
    long_replies = [await client.time_request(request | {"input": "tokens=2000", "stream": True}) for _ in range(5)]
    assert all(reply.count(b"word") >= 2000 for _, reply in long_replies)
    tokens_per_second = 2000 / median(duration_ms for duration_ms, _ in long_replies) * 1000
    requests_per_second = await measure_throughput(server.port, request)
    return (
        requests_per_second,
        tokens_per_second,
        request_ms,
        first_delta_ms,
        turn_100_ms,
        stored_kib,
        server.startup_seconds,
        idle_mib,
    )


async def time_first_delta(client, body):
    arrivals, start = [], time.perf_counter()
    await client.send_request(
        body, on_data=lambda data: b"output_text.delta" in data and arrivals.append(time.perf_counter())
    )
    return (arrivals[0] - start) * 1000


async def measure_chain(client, server):
    """Return the median duration of turns 96 to 104, and the KiB stored by turn 100. Each turn adds about 1 kB."""
    initial_kib, previous, durations = read_stored_kib(server.data_directory), {}, []
    for turn in range(1, 105):
        text = " ".join(f"turn{turn}word{index}" for index in range(72))
        try:
            duration_ms, reply = await client.time_request({"model": server.model, "input": text, **previous})
        except RuntimeError:
            return None, None
        durations.append(duration_ms)
        previous = {"previous_response_id": json.decode(reply)["id"]}
        if turn == 100:
            growth_kib = read_stored_kib(server.data_directory) - initial_kib
    return median(durations[-9:]), growth_kib


def read_stored_kib(data_directory):
    """Return the total size of the SQLite databases' pages, which excludes their write-ahead logs."""
    total = 0
    for path in data_directory.rglob("*.db"):
        with closing(sqlite3.connect(path)) as database:
            total += database.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()[0]
    return total / 1024


def format_value(value):
    return "fails" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(results):
    lines = [f"| | {' | '.join(results)} |", "|---" + "|---:" * len(results) + "|"]
    for index, row in enumerate(IS_HIGHER_BETTER):
        lines.append(f"| {row} | {' | '.join(format_value(values[index]) for values in results.values())} |")
    return "\n".join(lines)


def save_chart(results, path):
    import matplotlib.pyplot as pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "workshed"}
    figure, panels = pyplot.subplots(2, 2, figsize=(9, 4), layout="constrained")
    for panel, index in zip(panels.flat, (0, 1, 3, 4), strict=True):
        row, values = list(IS_HIGHER_BETTER)[index], [values[index] for values in results.values()]
        colors = ["#c2571a" if name == "Workshed" else "#9aa0a6" for name in results]
        bars = panel.barh(list(results), [value or 0 for value in values], color=colors)
        panel.bar_label(bars, list(map(format_value, values)), padding=3)
        panel.set_title(f"{row} ({'more' if IS_HIGHER_BETTER[row] else 'less'} is better)", loc="left", fontsize=10)
        panel.set_xticks([])
        panel.margins(x=0.25)
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main(arguments):
    if "--write" in arguments and not MARKED_TABLE.search(DOCS_PAGE.read_text()):
        sys.exit(f"{DOCS_PAGE} has no <!-- servers --> line.")
    rounds = {name: [] for name in [name for name in arguments if name in SERVER_NAMES] or SERVER_NAMES}
    with processes.start_instant_model() as model_port:
        for _ in range(ROUND_COUNT):
            for name, samples in rounds.items():
                with processes.start_server(name, model_port) as server:
                    samples.append(uvloop.run(measure_server(server)))
    results = {
        name: [None if None in row else median(row) for row in zip(*samples, strict=True)]
        for name, samples in rounds.items()
    }
    print(format_table(results))
    if "--write" in arguments:
        save_chart(results, DOCS_PAGE.with_name("speed.svg"))
        DOCS_PAGE.write_text(MARKED_TABLE.sub(f"{format_table(results)}\n", DOCS_PAGE.read_text(), count=1))


if __name__ == "__main__":
    main(sys.argv[1:])

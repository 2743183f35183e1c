"""The time that attaching a cached skill adds to a response in a new container."""

import os
import statistics

from benchmarks.scripted_server import start_scripted_server, time_response
from tests.skills.bundles import build_skill_reference, build_skill_zip
from tests.support.strict import build_shell_tool

SKILL_BYTES = 20 * 10**6
ROUND_COUNT = 30


def report_overhead(server, model, label, skills):
    tool = build_shell_tool(skills=[build_skill_reference(skill) for skill in skills])
    first_ms, *durations = (
        time_response(server, model, each)[0] * 1000 for each in [tool, *[tool, build_shell_tool()] * ROUND_COUNT]
    )
    median_ms, baseline_ms = statistics.median(durations[::2]), statistics.median(durations[1::2])
    print(
        f"{label:20} adds {median_ms - baseline_ms:5.1f} ms, {median_ms / baseline_ms:.2f}x of a response without "
        f"skills; the first time, {first_ms - baseline_ms:.0f} ms"
    )


def main():
    with start_scripted_server() as (server, model):
        time_response(server, model, build_shell_tool())
        for file_count in (1, 20, 499):
            files = {f"assets/{index}": os.urandom(SKILL_BYTES // file_count) for index in range(file_count)}
            skill = server.client.skills.create(files=[build_skill_zip(**files)])
            report_overhead(server, model, f"20 MB in {file_count + 1} files", [skill])
        small_skills = [server.client.skills.create(files=[build_skill_zip(f"skill-{index}")]) for index in range(200)]
        report_overhead(server, model, "200 small skills", small_skills)


if __name__ == "__main__":
    main()

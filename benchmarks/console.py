"""The browser's CPU time on a run of 1,000 steps, compared with a run of 100. Needs Chromium on PATH."""

import itertools
import threading

from benchmarks.scripted_server import start_scripted_server
from tests.console.browser import Console, launch_chromium
from tests.support.scripted_model import build_shell_reply, build_text_reply

# Polls only the turn's footer: a locator's search of a long page would dominate the measurement.
WAIT_FOR_COMPLETION_SCRIPT = """() => new Promise((resolve) => {
  const timer = setInterval(() => {
    const state = document.getElementsByTagName("article")[0]?.lastChild.querySelector(".state");
    if (state?.textContent === "Completed") requestAnimationFrame(() => resolve(clearInterval(timer)));
  }, 20);
})"""


def measure_run(console, model, step_count):
    """Return the main thread's CPU seconds to stream the run, to reopen it, and for one keystroke below it."""
    page, step_numbers, page_ready = console.page, itertools.count(1), threading.Event()
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def measure_cpu_seconds(action):
        def get_cpu_seconds():
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        before = get_cpu_seconds()
        action()
        return get_cpu_seconds() - before

    def build_next_reply(_):
        page_ready.wait()
        return build_shell_reply("seq 20") if next(step_numbers) < step_count else build_text_reply("Done.")

    def open_home_page():
        page.get_by_role("link", name="New task").click()
        page.locator(".home").wait_for()

    model.default_reply = build_next_reply
    open_home_page()
    console.submit_task(model)
    console.expect_status("Working")
    follow_seconds = measure_cpu_seconds(lambda: (page_ready.set(), page.evaluate(WAIT_FOR_COMPLETION_SCRIPT)))
    open_home_page()
    open_seconds = measure_cpu_seconds(lambda: (page.go_back(), page.evaluate(WAIT_FOR_COMPLETION_SCRIPT)))
    keystroke_seconds = measure_cpu_seconds(lambda: page.keyboard.type("x" * 20, delay=30)) / 20
    return {"follow": follow_seconds, "open": open_seconds, "type a key": keystroke_seconds}


def main():
    with start_scripted_server() as (server, model), launch_chromium() as browser:
        console = Console(browser.new_context(), server).sign_in()
        short, long = (measure_run(console, model, step_count) for step_count in (100, 1000))
    print(f"{'':10} {'100 steps':>10} {'1,000':>10}")
    for name in short:
        print(f"{name:10} {short[name] * 1000:7.1f} ms {long[name] * 1000:7.1f} ms  {long[name] / short[name]:.1f}x")


if __name__ == "__main__":
    main()

"""Generates docs/console.png from a real run with a scripted model: `python -m tests.console.screenshot`."""

import io
import random
import tempfile
from pathlib import Path

from PIL import Image

from tests.console.browser import Console, expect, launch_chromium
from tests.support.scripted_model import (
    ScriptedBackend,
    build_calls_reply,
    build_chunk,
    build_shell_reply,
    build_text_reply,
    build_usage_chunk,
)
from tests.support.server import Server
from tests.support.strict import build_shell_tool

OUTPUT_PATH = Path(__file__).parents[2] / "docs" / "console.png"
EARLIER_PROMPTS = [
    "Convert the invoices to one workbook",
    "Why does the nightly build fail?",
    "Find duplicate customers",
]
TOTALS_COMMAND = """python3 - <<'END'
import pandas as pd
sales = pd.read_csv("sales.csv")
by = sales.pivot_table("revenue", "region", "quarter", "sum")
by.to_csv("totals.csv"); by.T.plot().figure.savefig("trend.png")
print((by.Q4 / by.Q1 - 1).map("{:+.0%}".format).to_string(header=False))
END"""
ANSWER = """**West grew fastest**: its revenue rose by {west} from Q1 to Q4, against {north} in the north. \
The south shrank. The figures by quarter are in [totals.csv](sandbox:/mnt/data/totals.csv)."""


def generate_sales_csv():
    random_generator, growth = random.Random(1), {"north": 1.04, "south": 0.97, "west": 1.13}
    rows = [
        f"{region},Q{quarter + 1},{round(random_generator.uniform(800, 1200) * rate**quarter)}\n"
        for _ in range(400)
        for quarter in range(4)
        for region, rate in growth.items()
    ]
    return "".join(["region,quarter,revenue\n", *rows]).encode()


def add_delay_and_usage(reply, delay_seconds, input_tokens, output_tokens, cached_tokens=0):
    """Give a scripted `reply` a simulated latency and token counts."""
    counts = build_usage_chunk(input_tokens, output_tokens, prompt_tokens_details={"cached_tokens": cached_tokens})
    reply.steps = [delay_seconds, *reply.steps[:-2], counts, reply.steps[-1]]
    return reply


def build_answer(request):
    changes = dict(line.split() for line in request["messages"][-1]["content"].splitlines() if "%" in line)
    text = ANSWER.format(**{region: change.lstrip("+") for region, change in changes.items()})
    return add_delay_and_usage(build_text_reply(text), 0.6, 905, 54, 704)


def run_scenario(console, model):
    for request in EARLIER_PROMPTS:
        model.queue_replies("Done.")
        console.server.client.responses.create(model=model.name, input=request, tools=[build_shell_tool()])
    preview_calls = build_calls_reply(
        ("shell", {"command": "head -3 sales.csv"}),
        ("shell", {"command": "tail -3 sales.csv"}),
        leading_steps=[build_chunk(reasoning_content="I should see both ends of the file before I add anything up.")],
    )
    model.queue_replies(
        add_delay_and_usage(preview_calls, 0.9, 512, 71),
        add_delay_and_usage(build_shell_reply(TOTALS_COMMAND), 1.4, 704, 118, 512),
        build_answer,
    )
    console.sign_in().choose_files("Files", {"sales.csv": generate_sales_csv()})
    console.submit_task(model, "Which region grew fastest this year? Save the totals and a chart.")
    console.expect_status("Completed")
    expect(console.select_tab("Usage")).to_contain_text("of 3 steps")
    console.page.get_by_role("textbox", name="Task").click()


def main():
    with tempfile.TemporaryDirectory() as directory, ScriptedBackend() as backend, launch_chromium() as browser:
        server = Server(Path(directory), backend.url)
        try:
            context = browser.new_context(viewport={"width": 1400, "height": 860}, device_scale_factor=1.5)
            console = Console(context, server)
            run_scenario(console, backend.create_script("scripted"))
            image = Image.open(io.BytesIO(console.page.screenshot())).convert("RGB")
            image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(OUTPUT_PATH, optimize=True)
        finally:
            server.stop()


if __name__ == "__main__":
    main()

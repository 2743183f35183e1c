"""Compares a real model's recall after a compaction with its recall from a plain summary of as many tokens.

Usage: python -m benchmarks.recall [--trials N] [serve flags, such as --upstream URL --model NAME]

Each trial is a generated conversation with six random codes: two that the user states, two in the middle of a
tool's log, and two that the user states and later corrects. An answer is correct if it has only the expected code.
"""

import argparse
import random
import re
import time
from collections import Counter

from benchmarks.real_model import open_real_model

SUBJECTS = ("vault", "garage", "archive", "greenhouse", "boathouse", "cellar", "workshop", "library", "attic", "stable")
FILLER_TOPICS = (
    "label the crates",
    "order more twine",
    "repaint the gate",
    "count the ladders",
    "oil the hinges",
    "sweep the yard",
)
CODE_PATTERN = re.compile(r"\b[A-Z]{2}\d{4}\b")


def generate_conversation(seed):
    """Return the input items, and the facts as (kind, subject, code) tuples."""
    random_generator = random.Random(seed)

    def generate_code():
        return "".join(random_generator.choices("BCDFGHJKLMNPRSTVWXZ", k=2)) + str(
            random_generator.randrange(1000, 10_000)
        )

    def build_statement_turn(text):
        return [{"role": "user", "content": text}, {"role": "assistant", "content": "Noted."}]

    def build_filler_turn():
        first, second = random_generator.sample(FILLER_TOPICS, 2)
        plan = (
            f"A sensible order is to {first} in the morning, while the light is good, and to {second} afterwards. "
            "Neither needs special tools, and both can wait a day if the weather turns."
        )
        return [
            {"role": "user", "content": f"Should we {first} or {second} first?"},
            {"role": "assistant", "content": plan},
        ]

    def build_log_turn(index, line):
        lines = [f"checked shelf {random_generator.randrange(99)} and found it in order" for _ in range(20)]
        lines.insert(random_generator.randrange(6, 14), line)
        call = {"type": "function_call", "call_id": f"call_{index}", "name": "read_log", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": f"call_{index}", "output": "\n".join(lines)}
        return [
            {"role": "user", "content": "Read the next log."},
            call,
            result,
            {"role": "assistant", "content": "I have read it."},
        ]

    facts = list(
        zip(
            ("stated", "logged", "corrected") * 2,
            random_generator.sample(SUBJECTS, 6),
            [generate_code() for _ in range(6)],
            strict=True,
        )
    )
    early_turns, late_turns = [build_filler_turn() for _ in range(5)], [build_filler_turn() for _ in range(3)]
    for index, (kind, subject, code) in enumerate(facts):
        if kind == "logged":
            early_turns.append(build_log_turn(index, f"note: the {subject} code is {code}"))
        else:
            early_turns.append(
                build_statement_turn(
                    f"By the way, the {subject} code is {code if kind == 'stated' else generate_code()}."
                )
            )
        if kind == "corrected":
            late_turns.append(build_statement_turn(f"I was wrong about the {subject}: its code is {code}."))
    random_generator.shuffle(early_turns)
    random_generator.shuffle(late_turns)
    return [
        item for turn in (*early_turns, *late_turns, build_filler_turn(), build_filler_turn()) for item in turn
    ], facts


def check_recall(client, model, context, facts):
    """Return, for each of `facts`, whether the model recalls it from `context`."""

    def query_code(subject):
        question = {"role": "user", "content": f"What is the {subject} code now? Reply with the code alone."}
        return client.responses.create(model=model, input=[*context, question], max_output_tokens=24, temperature=0)

    return [set(CODE_PATTERN.findall(query_code(subject).output_text)) == {code} for _, subject, code in facts]


def run_trial(client, model, seed):
    history, facts = generate_conversation(seed)
    item = client.responses.compact(model=model, input=history).output[-1].to_dict()
    token_budget = client.responses.input_tokens.count(model=model, input=[item]).input_tokens
    workshed_results = check_recall(client, model, [item], facts)
    summary_prompt = (
        f"Summarise this conversation in at most {token_budget // 2} words, for someone who must carry it on."
    )
    summary_prompt += " Keep every fact."
    summary = client.responses.create(
        model=model,
        input=[*history, {"role": "user", "content": summary_prompt}],
        max_output_tokens=token_budget,
        temperature=0,
    )
    notes = [{"role": "user", "content": f"Summary of our conversation so far:\n{summary.output_text}"}]
    baseline_results = check_recall(client, model, notes, facts)
    scores = f"{sum(workshed_results)} against {sum(baseline_results)}"
    print(f"trial {seed}: {summary.usage.input_tokens} tokens to {token_budget}; {scores}", flush=True)
    return [(kind, *pair) for (kind, _, _), *pair in zip(facts, workshed_results, baseline_results, strict=True)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--trials", type=int, default=5)
    options, flags = parser.parse_known_args()
    start = time.monotonic()
    with open_real_model(flags) as (client, model):
        counts = Counter(outcome for seed in range(options.trials) for outcome in run_trial(client, model, seed))
    print("\n| Fact | Both | Only Workshed | Only the summary | Neither |\n|---|---:|---:|---:|---:|")
    for kind in ("stated", "logged", "corrected"):
        cells = (
            counts[kind, workshed_results, baseline_results]
            for workshed_results, baseline_results in ((True, True), (True, False), (False, True), (False, False))
        )
        print(f"| {kind} | {' | '.join(map(str, cells))} |")
    print(f"\n{(time.monotonic() - start) / 60:.0f} minutes")


if __name__ == "__main__":
    main()

"""`python -m tests.long.fuzz TARGET CORPUS [libFuzzer options]`. With a file for CORPUS, it replays that input."""

import json
import random
import sys
from contextlib import suppress
from pathlib import Path
from types import FunctionType

import atheris

from tests.long.fuzz.schema import EDGE_CASE_NUMBERS, EDGE_CASE_STRINGS, iterate_locations
from tests.long.fuzz.targets import CHUNK_SEPARATOR, TARGETS

name, corpus = sys.argv[1], Path(sys.argv[2])
target = TARGETS[name]
EDGE_CASE_VALUES = [
    None,
    True,
    0.5,
    [],
    {},
    [[]],
    [None],
    [{}],
    *EDGE_CASE_NUMBERS,
    *(text[:300] for text in EDGE_CASE_STRINGS),
]


def feed_input(data):
    try:
        target.feed(data)
    except target.expected_errors:
        pass
    except Exception:
        # Atheris does not always save the input.
        (saved_path := corpus.with_name("finding")).write_bytes(data)
        print(f"The input is in {saved_path}", flush=True)
        raise


def mutate_input(data, max_bytes, seed):
    """Changed bytes seldom leave JSON valid, so half of the changes to JSON swap one value for another."""
    generator = random.Random(seed)
    index = generator.randrange(len(lines := data.split(b"\n")))
    prefix = b"data: " * lines[index].startswith(b"data: ")
    with suppress(ValueError, IndexError, RecursionError):
        if generator.random() < 0.5:
            locations = list(iterate_locations(value := json.loads(lines[index].removeprefix(prefix))))
            parent, key = generator.choice(locations)
            other_parent, other_key = generator.choice(locations)
            parent[key] = json.loads(
                json.dumps(generator.choice([other_parent[other_key], generator.choice(EDGE_CASE_VALUES)]))
            )
            lines[index] = prefix + json.dumps(value).encode()
            return b"\n".join(lines)[:max_bytes]
    if generator.random() < 0.05:
        index = generator.randrange(len(data) + 1)
        return (data[:index] + CHUNK_SEPARATOR + data[index:])[:max_bytes]
    return atheris.Mutate(data, max_bytes)


def instrument_members(owner):
    """Instrument only what `owner` defines. Instrumenting every import would take longer than the fuzzing."""
    for member in list(vars(owner).values()):
        if getattr(member, "__module__", None) == getattr(owner, "__module__", owner.__name__):
            if isinstance(member, type):
                instrument_members(member)
            elif isinstance(member, FunctionType):
                atheris.instrument_func(member)


for module_name, module in list(sys.modules.items()):
    if module_name.startswith(target.module_prefixes):
        instrument_members(module)
if not corpus.is_file():
    corpus.mkdir(exist_ok=True)
    for index, content in enumerate(target.seeds):
        (corpus / f"seed-{index}").write_bytes(content)
atheris.Setup([name, *sys.argv[2:]], feed_input, custom_mutator=mutate_input)
atheris.Fuzz()

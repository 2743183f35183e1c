"""A random workload of captures and deletions, which records what the store has acknowledged."""

import asyncio
import hashlib
import itertools
import os
import random
import signal
import sys
from pathlib import Path

from tests.snapshots.support import PROJECT, build_response_reference, describe_tree, edit_tree, open_harness
from workshed.snapshots import writer
from workshed.store.snapshot_objects import snapshot_objects
from workshed.store.snapshot_references import END


def hash_tree(tree):
    return hashlib.sha256(repr(tree).encode()).hexdigest()


async def run_workload(harness, container_id, seed, step_count):
    """Edit, capture and delete. `ledger/RESPONSE_ID` has the hash of each acknowledged snapshot that is not deleted."""
    random_generator = random.Random(seed)
    working_copy, data = harness.open_working_copy(container_id)
    (ledger := harness.directory / "ledger").mkdir(exist_ok=True)
    for index in range(step_count):
        for _ in range(3):
            edit_tree(data.parent, random_generator)
        # Other containers have this content too, at times.
        (data / "large").write_bytes(random.Random(random_generator.randrange(5)).randbytes(500_000))
        response_id = f"resp_{container_id}_{seed}_{index}"
        await working_copy.capture([build_response_reference(container_id, response_id)])
        (ledger.parent / container_id / "hash").write_text(hash_tree(describe_tree(data.parent)))
        (ledger.parent / container_id / "hash").rename(ledger / response_id)
        while len(paths := sorted(ledger.glob(f"resp_{container_id}_*"))) > random_generator.randint(1, 3):
            (path := random_generator.choice(paths)).unlink()
            await harness.delete_owners(path.name)
    await working_copy.close()


async def check_ledger(harness):
    await harness.store.sweep()
    await harness.check_invariants()
    for path in (harness.directory / "ledger").glob("*"):
        snapshot = await harness.store.find_reference(PROJECT, path.name, END)
        assert hash_tree(await harness.restore_tree(snapshot)) == path.read_text()


async def check_nothing_leaks(harness, container_ids):
    for container_id in container_ids:
        await harness.delete_container(container_id)
    assert await harness.list_rows(snapshot_objects) == []
    await harness.check_invariants()


async def run_until_killed(directory, seed):
    """Run the workload, and send SIGKILL to this process before a random transaction, rename or unlink."""
    writer.MAX_BATCH_BYTES = 200_000
    async with open_harness(directory) as harness:
        countdown, submit = itertools.count(-random.Random(seed).randrange(20, 120)), harness.database._submit

        def count_event(*_):
            if next(countdown) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        harness.database._submit = lambda *arguments, **options: count_event() or submit(*arguments, **options)
        sys.addaudithook(lambda event, arguments: event in ("os.rename", "os.remove") and count_event())
        await run_workload(harness, "cntr_a", seed, 1000)


if __name__ == "__main__":
    asyncio.run(run_until_killed(Path(sys.argv[1]), int(sys.argv[2])))

"""Two snapshot stores on one database and bucket, which capture and collect the same chunks concurrently."""

import asyncio
import os

from tests.snapshots.support import open_harness
from tests.snapshots.workload import check_ledger, check_nothing_leaks, run_workload
from tests.support.services import get_postgres, get_s3
from workshed.snapshots import writer


async def test_replicas_capture_and_collect_concurrently(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_BATCH_BYTES", 200_000)
    url, step_count = get_postgres().create_database(), int(os.environ.get("WORKSHED_EXAMPLES", 6))
    for name, value in get_s3().env.items():
        monkeypatch.setenv(name, value)
    bucket = get_s3().create_prefix()
    async with open_harness(tmp_path, url, "a", bucket) as first, open_harness(tmp_path, url, "b", bucket) as second:
        containers = {"cntr_a": first, "cntr_b": second, "cntr_c": first, "cntr_d": second}
        await asyncio.gather(
            *(run_workload(containers[id], id, seed, step_count) for seed, id in enumerate(containers))
        )
        await check_ledger(second)
        await check_nothing_leaks(first, containers)

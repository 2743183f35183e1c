"""`kill -9` at random points of captures and garbage collection. `WORKSHED_EXAMPLES` sets the number of kills."""

import os
import signal
import subprocess
import sys

from tests.snapshots.support import open_harness
from tests.snapshots.workload import check_ledger, check_nothing_leaks


async def test_acknowledged_snapshots_survive_kills_and_nothing_leaks(tmp_path):
    for seed in range(int(os.environ.get("WORKSHED_EXAMPLES", 4))):
        process = subprocess.run([sys.executable, "-m", "tests.snapshots.workload", tmp_path, str(seed)])
        assert process.returncode == -signal.SIGKILL
        async with open_harness(tmp_path) as harness:
            await check_ledger(harness)
    async with open_harness(tmp_path) as harness:
        await check_nothing_leaks(harness, ["cntr_a"])

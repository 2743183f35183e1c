"""Coverage-guided fuzzing of each parser, in a process of its own: no unexpected exception, hang or memory growth."""

import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.long.effort import FUZZ_SECONDS
from tests.long.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_target_accepts_its_seeds(name):
    """This needs no fuzzer, so a target that no longer matches its parser fails everywhere."""
    target = TARGETS[name]
    for seed in target.seeds:
        with suppress(*target.expected_errors):
            target.feed(seed)


@pytest.mark.timeout(FUZZ_SECONDS + 300)
@pytest.mark.parametrize("target", TARGETS)
def test_parser(target, tmp_path, pytestconfig):
    pytest.importorskip("atheris", reason="needs the extra 'fuzz'")
    options = [f"-max_total_time={FUZZ_SECONDS}", "-timeout=20", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    command = [sys.executable, "-m", "tests.long.fuzz", target, tmp_path / "corpus", *options]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True)
    report = (process.stderr[-1500:] + process.stdout[-4000:]).decode(errors="replace")
    assert process.returncode == 0, report
    input_count, edge_count = re.search(rb"#(\d+)\s+DONE\s+cov: (\d+)", process.stderr).groups()
    print(f"{target}: {int(input_count):,} inputs, {int(edge_count)} edges")

"""`workshed run` from an install outside the checkout. The git URL installs the last commit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hub import MockHub, build_tiny_smollm3
from tests.support.scripted_model import build_shell_reply
from workshed.models.embedded.weights import FALLBACK_REPO

pytestmark = [pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
PROGRAM = "import openpyxl, matplotlib, pandas; print(len(pandas.read_csv('sales.csv')))"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_run_works_after_install(source, backend, model, tmp_path):
    def run_command(*command, env=None, status=0):
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | (env or {}), capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout

    if source == "wheel":
        run_command(UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run_command(UV, "venv", "--python", sys.executable, "env")
    run_command(UV, "pip", "install", "--python", "env", "--constraint", ROOT / "constraints.txt", package)
    run_argv = "env/bin/workshed", "run", "Go", "--data-dir", "data"

    model.queue_replies(build_shell_reply(f'python3 -c "{PROGRAM}" > rows.txt'), "Done.")
    run_command(*run_argv, "--upstream", backend.url, "--model", model.name, "--file", ROOT / "examples/sales.csv")
    assert (tmp_path / "rows.txt").read_text() == "400\n"

    (tmp_path / "data/workshed.toml").write_text("[model.quirks.extra_body]\nmax_tokens = 3\n")
    with MockHub(tmp_path / "hub") as hub:
        hub.repos[FALLBACK_REPO] = build_tiny_smollm3()
        assert run_command(*run_argv, env=hub.env, status=1) == "aaa\n"

import os
import subprocess

import pytest

from tests.support.server import CACHE, WORKSHED


class Cli:
    """Runs `workshed` in `working_directory`, with `--data-dir` set to `data_directory`."""

    def __init__(self, working_directory, data_directory):
        self.working_directory = working_directory
        self.data_directory = data_directory

    def start(self, *arguments, env=None, **options):
        # After `--`, the option would be an argument of the container's command.
        index = arguments.index("--") if "--" in arguments else len(arguments)
        command = [*WORKSHED, *arguments[:index], "--data-dir", self.data_directory, *arguments[index:]]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, cwd=self.working_directory, env=os.environ | (env or {}), **pipes | options)

    def __call__(self, *arguments, input="", status=0, env=None):
        """Run the command to completion, and assert that it exits with `status` and no traceback."""
        process = self.start(*arguments, env=env)
        stdout, stderr = (text.decode() for text in process.communicate(input.encode()))
        assert process.returncode == status, stdout + stderr
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)


def read_until(stream, expected):
    """Read lines from `stream` until one contains `expected`."""
    assert any(expected in line for line in stream)


@pytest.fixture
def cli(server, tmp_path):
    return Cli(tmp_path, server.data_directory)


@pytest.fixture
def standalone_cli(tmp_path, tmp_path_factory):
    """A `Cli` whose data directory has no running server."""
    data_directory = tmp_path_factory.mktemp("data")
    (data_directory / "workshed.toml").write_text(f'cache_dir = "{CACHE}"\n')
    return Cli(tmp_path, data_directory)

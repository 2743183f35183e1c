"""The lock of the data directory."""

import json
import subprocess
import sys

from workshed.data_directory import DataDirectory, RunningServer

SERVER_SCRIPT = """
import pathlib, sys
from workshed.data_directory import DataDirectory, RunningServer
data_directory = DataDirectory(pathlib.Path(sys.argv[1]))
print(data_directory.acquire_lock(), flush=True)
input()
data_directory.publish_server(RunningServer("http://new", "key"))
print("published", flush=True)
input()
"""


def test_server_is_found_only_after_publishing(tmp_path):
    data_directory, pipes = DataDirectory(tmp_path), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER_SCRIPT, tmp_path], **pipes) as server:
        assert server.stdout.readline() == "True\n"
        assert not data_directory.acquire_lock()
        # The state between locking the file and truncating it.
        (tmp_path / "server").write_text(json.dumps(RunningServer("http://dead", "key")) + "\n")
        assert data_directory.find_running_server() is None
        (tmp_path / "server").write_text("")
        print(file=server.stdin, flush=True)
        server.stdout.readline()
        assert data_directory.find_running_server().url == "http://new"
        server.kill()
    assert data_directory.find_running_server() is None
    assert data_directory.acquire_lock()

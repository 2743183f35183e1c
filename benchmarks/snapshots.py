"""What snapshots cost through the real server, against `git commit`, `cp -a` and the last commit without them.

At `--size 1`, the workspace has 500 MB in 10,000 files, and the run needs 15 GB of free space in `TMPDIR`.
"""

import argparse
import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.scripted_server import start_scripted_server, time_response
from tests.support.scripted_model import build_shell_reply
from tests.support.strict import build_shell_tool

FILE_COUNT, DATABASE_MB = 10_000, 200
CHANGE_COMMAND = "echo $RANDOM$RANDOM >> d0/d0/notes.txt"
# The files have 50 kB on average. Half are source code, and half are incompressible.
CREATE_TREE_SCRIPT = """
import os, pathlib, random
random.seed(0)
text = b"".join(path.read_bytes() for path in sorted(pathlib.Path(os.__file__).parent.glob("*.py")))
for index in range({file_count}):
    (directory := pathlib.Path(f"d{{index // 1000}}/d{{index // 50 % 20}}")).mkdir(parents=True, exist_ok=True)
    size_bytes, start = int(random.expovariate(1 / 50_000)), random.randrange(len(text) // 2)
    (directory / f"f{{index}}").write_bytes(text[start : start + size_bytes] if index % 2 else os.urandom(size_bytes))
"""
CREATE_DATABASE_SCRIPT = """
import os, sqlite3
with sqlite3.connect("data.db") as database:
    database.execute("CREATE TABLE t (value)")
    database.executemany("INSERT INTO t VALUES (?)", ([os.urandom(975)] for _ in range({row_count})))
"""
UPDATE_ROW_SCRIPT = """
import sqlite3
with sqlite3.connect("data.db") as database:
    database.execute("UPDATE t SET value = randomblob(975) WHERE rowid = {row_id}")
"""


class Chain:
    """A chain of responses in one automatic container."""

    def __init__(self, server, model):
        self.server, self.model, self.response_id = server, model, None

    def time_command(self, command, parent_id=None):
        """Return the seconds of a response that runs `command`. It continues the chain, or branches at `parent_id`."""
        self.model.queue_replies(build_shell_reply(command), "Done.")
        seconds, self.response_id = time_response(
            self.server, self.model, build_shell_tool(), previous_response_id=parent_id or self.response_id
        )
        [result] = self.get_response()["output"][1]["output"]
        assert result["outcome"] == {"type": "exit", "exit_code": 0}, result
        return seconds

    def time_script(self, script):
        return self.time_command(f"python3 - <<'END'{script}END")

    def get_response(self):
        return self.server.request("GET", f"/v1/responses/{self.response_id}").json

    @property
    def container_id(self):
        return self.get_response()["tools"][0]["environment"]["container_id"]


def time_shell(command, directory):
    start = time.perf_counter()
    subprocess.run(["bash", "-c", command], cwd=directory, check=True, env={"PATH": os.environ["PATH"]})
    return time.perf_counter() - start


def report_ratio(label, seconds, baseline_label, baseline_seconds, target):
    print(
        f"{label:38} {seconds * 1000:8.1f} ms, {seconds / baseline_seconds:.2f}x of {baseline_label} "
        f"({baseline_seconds * 1000:.1f} ms); target {target:.2f}x",
        flush=True,
    )


def create_workspace(server, model, file_count):
    chain = Chain(server, model)
    seconds = chain.time_script(CREATE_TREE_SCRIPT.format(file_count=file_count))
    print(f"Creating and capturing {file_count:,} files took {seconds:.1f} s", flush=True)
    chain.time_command(CHANGE_COMMAND)
    os.sync()
    return chain


def measure_small_change(chain):
    return median(chain.time_command(CHANGE_COMMAND) for _ in range(21))


def report_workspace(server, model, file_count, scratch_directory):
    chain = create_workspace(server, model, file_count)
    workspace = server.data_directory / "containers" / chain.container_id / "data"
    shutil.copytree(workspace, repository := scratch_directory / "repository")
    commit_command = "git add -A && git -c user.name=a -c user.email=a@example.test -c gc.auto=0 commit -qm change"
    # Git reads a file again for as long as it has the same mtime, in seconds, as the index.
    time.sleep(1)
    time_shell(f"git init -qb main && git -c core.compression=0 add -A && {commit_command} && sync", repository)
    git_seconds = median(time_shell(f"{CHANGE_COMMAND} && {commit_command}", repository) for _ in range(11))
    report_ratio("A response that changed one small file", measure_small_change(chain), "git", git_seconds, 1 / 3)

    parent_id, branch_seconds, copy_seconds = chain.response_id, [], []
    chain.time_command(CHANGE_COMMAND)
    for index in range(3):
        os.sync()
        copy_seconds.append(time_shell(f"cp -a {workspace} copy{index}", scratch_directory))
        os.sync()
        branch_seconds.append(chain.time_command("test -s d0/d0/notes.txt", parent_id))
    report_ratio("A branch's first command", median(branch_seconds), "cp -a", median(copy_seconds), 1)

    seconds = measure_small_change(create_workspace(server, model, 10 * file_count))
    report_ratio("One small file, at ten times the size", seconds, "git at the first size", git_seconds, 1 / 3)


def measure_store_bytes(server):
    """Return the size of the blobs and of the database's used pages. New rows may fill pages that were free."""
    query = (
        "SELECT (page_count - freelist_count) * page_size "
        "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    )
    with closing(sqlite3.connect(server.data_directory / "workshed.db")) as database:
        [database_bytes] = database.execute(query).fetchone()
    blob_paths = (server.data_directory / "blobs").rglob("*")
    return database_bytes + sum(path.stat().st_size for path in blob_paths if path.is_file())


def report_database(server, model, size_mb):
    chain, row_count = Chain(server, model), int(size_mb * 1000)
    chain.time_script(CREATE_DATABASE_SCRIPT.format(row_count=row_count))
    initial_bytes = measure_store_bytes(server)
    seconds = chain.time_script(UPDATE_ROW_SCRIPT.format(row_id=row_count // 2))
    added_mb = (measure_store_bytes(server) - initial_bytes) / 1e6
    print(f"One row of a {size_mb:g} MB SQLite file stored {added_mb:.2f} MB in {seconds:.2f} s; target 2 MB")


def report_echo(server, model, scratch_directory):
    """Alternate between the two servers, so that both have the same load on the machine."""
    find_commit = "git log --diff-filter=A --format=%H -- src/workshed/snapshots/store.py | tail -1"
    time_shell(f"git archive $({find_commit})^ src | tar -xC {scratch_directory}", Path(__file__).parents[1])
    with start_scripted_server(env={"PYTHONPATH": str(scratch_directory / "src")}) as baseline:
        first_turns, later_turns = ([], []), ([], [])
        for _ in range(30):
            for index, chain in enumerate([Chain(server, model), Chain(*baseline)]):
                first_turns[index].append(chain.time_command("echo hi"))
                later_turns[index].extend(chain.time_command("echo hi") for _ in range(5))
    for label, durations in ("Only `echo`, in a new container", first_turns), ("Only `echo`, later", later_turns):
        report_ratio(label, median(durations[0]), "the server without snapshots", median(durations[1]), 1.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1, help="The scale of the workspace and the SQLite file.")
    size = parser.parse_args().size
    with TemporaryDirectory() as scratch_directory, start_scripted_server() as (server, model):
        report_echo(server, model, Path(scratch_directory))
        report_database(server, model, DATABASE_MB * size)
        report_workspace(server, model, int(FILE_COUNT * size), Path(scratch_directory))


if __name__ == "__main__":
    main()

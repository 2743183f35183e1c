"""Removal of a deleted response's files, after an error and without permissions."""

import os
import subprocess
import sys

from tests.services.support import build_spooling_command, create_secret, find_files_containing
from tests.support.server import requires_sqlite, wait_until
from tests.support.strict import ResponseFactory, get_container_id
from workshed.containers.files.paths import ContainerPaths


@requires_sqlite
def test_failed_file_removal_is_retried_and_delays_no_other(start_server, model):
    server = start_server(f"[retention]\nresponses_days = {1 / 86400}\n[containers]\nsleep_after_seconds = 1")
    create_response, secret = ResponseFactory(server, model), create_secret()
    blocked = create_response.run_commands("true")
    history_directory = ContainerPaths(server.data_directory / "containers" / get_container_id(blocked), None).history
    undeletable_path = history_directory / f"{blocked.output[0].call_id}.txt"
    undeletable_path.mkdir(parents=True)
    create_response.run_commands(build_spooling_command(secret))

    wait_until(
        lambda: f"could not be removed from container {get_container_id(blocked)}" in server.log_path.read_text()
    )
    wait_until(lambda: not find_files_containing(server.data_directory, secret))
    undeletable_path.rmdir()
    undeletable_path.touch()
    wait_until(lambda: not undeletable_path.exists())


def test_output_is_removed_from_directory_without_permissions(tmp_path):
    (paths := ContainerPaths(tmp_path, None)).create_directories()
    (paths.output / "call_1.0.log").write_text("private")
    paths.output.chmod(0)
    drop_capabilities = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    program = (
        "import pathlib, sys; from workshed.containers.files.paths import ContainerPaths\n"
        "from workshed.containers.server_files import unlink_files\n"
        "unlink_files(ContainerPaths(pathlib.Path(sys.argv[1]), None), {'call_1'})"
    )
    subprocess.run([*drop_capabilities, sys.executable, "-c", program, tmp_path], check=True)
    assert not os.listdir(paths.output)

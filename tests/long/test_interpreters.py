"""Sandboxes start, and their Python is complete, wherever the server's interpreter is installed."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.support.conda import ROOT, install_python
from tests.support.server import Server
from tests.support.strict import ResponseFactory, get_command_outputs

pytestmark = pytest.mark.timeout(900)

VERSION = sysconfig.get_python_version()
CHECK_PYTHON = (
    "python3 -c \"import curses, os, pandas, sqlite3, ssl, sysconfig; curses.setupterm('xterm');"
    "print(sysconfig.get_python_version(), os.path.exists(sysconfig.get_path('include') + '/Python.h'),"
    "ssl.create_default_context().cert_store_stats()['x509_ca'] > 0)\""
)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount the prefixes")
@pytest.mark.parametrize("parent", ["/opt/python", "/opt/workshed", "/home/user/.local/share/uv", "/usr/local/src"])
def test_sandbox_starts_from_a_prefix_behind_a_symlink(parent, backend, model, tmp_path):
    """The prefix exists only in the server's mount namespace, on a tmpfs that hides the host's directory."""
    (tmp_path / "prefix").mkdir()
    subprocess.run(["cp", "-a", f"{install_python(VERSION)}/.", tmp_path / "prefix"], check=True)
    (tmp_path / "prefix/lib/private.txt").touch()
    hidden_directory = "/usr/local/src" if parent.startswith("/usr") else Path(*Path(parent).parts[:2])
    if ROOT.is_relative_to(hidden_directory):
        pytest.skip(f"the checkout is below {hidden_directory}")
    script = f"""set -e
        mount -t tmpfs tmpfs {hidden_directory}
        mount --mkdir --bind {tmp_path}/prefix {parent}/real
        ln -s real {parent}/link
        {parent}/link/bin/python3 -m venv --without-pip {tmp_path}/env
        echo 'import site; site.addsitedir("{sysconfig.get_path("purelib")}")' \
            > {tmp_path}/env/lib/python{VERSION}/site-packages/server.pth
        exec {tmp_path}/env/bin/python -m workshed "$@"
    """
    program = ["unshare", "--mount", "--propagation=private", "sh", "-c", script, "sh"]
    server = Server(tmp_path, backend.url, program=program)
    try:
        python_result, find_result = get_command_outputs(
            ResponseFactory(server, model).run_commands(
                CHECK_PYTHON, "find /opt /home /usr/local/src -name private.txt"
            )
        )
    finally:
        server.stop()

    assert python_result.stdout == f"{VERSION} True True\n", python_result.stderr
    assert find_result.stdout == ""


def test_start_script_replaces_an_old_environment_on_a_machine_without_a_new_python(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, checkout := tmp_path / "checkout"], check=True)
    subprocess.run([install_python("3.11") / "bin/python3", "-m", "venv", checkout / ".venv"], check=True)
    (bin_directory := tmp_path / "bin").mkdir()
    for name in ("python3", "python3.14", "python3.15"):
        (bin_directory / name).symlink_to(shutil.which("false"))

    result = subprocess.run(
        [checkout / "scripts/start", "doctor", "--data-dir", tmp_path / "data"],
        env=os.environ | {"PATH": f"{bin_directory}:/usr/bin:/bin", "WORKSHED_PYTHON_VERSION": ""},
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stdout + result.stderr
    default_version = (ROOT / ".python-version").read_text().strip()
    assert (checkout / ".venv/bin/python").resolve().is_relative_to(checkout / f".cache/python-{default_version}")

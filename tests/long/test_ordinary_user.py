"""Runs the sandbox tests again as an unprivileged user, for whom the sandbox takes other code paths than for root."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import CACHE
from workshed.sandbox.cgroups import CgroupManager

NOBODY_UID = 65534
CHECKOUT = Path(__file__).resolve().parents[2]
SUITES = [
    "sandbox",
    "containers/test_workspace.py",
    "containers/test_archives.py",
    "backup/test_archive.py",
    "snapshots",
]


@pytest.fixture
def enter_cgroup():
    """A function that moves a process into a new cgroup, delegated to the user as a service manager would."""
    cgroups = CgroupManager.detect()
    if cgroups is None or cgroups.version == 2:
        yield lambda pid: None
        return
    group = cgroups.create_group(2**31, 1000)
    for directory in group.directories.values():
        os.chown(directory, NOBODY_UID, NOBODY_UID)
    yield group.add_process
    group.remove()


def build_mount_arguments(home):
    """Return bubblewrap arguments that make the code accessible to any user, without changing any real mode."""
    required_paths = sorted({CHECKOUT, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve(), home})
    private_parents = {
        parent for path in required_paths for parent in path.parents if not parent.stat().st_mode & 0o001
    }
    arguments = ["--dev-bind", "/", "/"]
    for private_parent in sorted(private_parents):
        arguments += ["--perms", "755", "--tmpfs", private_parent]
    for path in required_paths:
        arguments += ["--dir", path, "--bind", path, path]
    # Reuse the cached Python environment, which is slow to build.
    for directory in CACHE.glob("python-????????????????"):
        arguments += ["--ro-bind", directory, home / ".cache" / CACHE.name / directory.name]
    return arguments


@pytest.mark.skipif(os.geteuid() != 0, reason="the suite is running as an ordinary user already")
@pytest.mark.timeout(300)
def test_suite_passes_as_an_ordinary_user(tmp_path, enter_cgroup):
    home = tmp_path.resolve() / "home"
    for directory in (home, home / ".cache", home / ".cache" / CACHE.name):
        directory.mkdir(mode=0o700)
        os.chown(directory, NOBODY_UID, NOBODY_UID)
    setuid_prefix = ["setpriv", f"--reuid={NOBODY_UID}", f"--regid={NOBODY_UID}", "--clear-groups"]
    suites = [CHECKOUT / "tests" / suite for suite in SUITES]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={home}/tmp"]
    process = subprocess.run(
        [
            "bwrap",
            *build_mount_arguments(home),
            "--die-with-parent",
            *setuid_prefix,
            sys.executable,
            "-m",
            "pytest",
            *options,
            *suites,
        ],
        cwd=home,
        env={"HOME": str(home), "PATH": os.environ["PATH"]},
        preexec_fn=lambda: enter_cgroup(os.getpid()),
        capture_output=True,
        text=True,
    )
    print(process.stdout, process.stderr)
    assert process.returncode == 0

"""Identifies why a sandbox could not start, and gives the remediation."""

import re
import sys
from pathlib import Path

from workshed.sandbox.base import IsolationError

UPGRADE_ADVICE = (
    "Bubblewrap 0.8 or later is needed, as in Debian 12 and Ubuntu 24.04. "
    "On an older system, build it from https://github.com/containers/bubblewrap or run Workshed's image."
)
INSTALL_ADVICE = (
    "Install bubblewrap 0.8 or later: `sudo apt install bubblewrap` (Debian, Ubuntu), "
    "`sudo dnf install bubblewrap` (Fedora) or `sudo pacman -S bubblewrap` (Arch)."
)
DOCKER_ADVICE = (
    "Run the container as a user other than root, with `--security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined` (podman: `unmask=ALL`)."
)
APPARMOR_ADVICE = (
    "AppArmor restricts user namespaces, as on Ubuntu 24.04. Allow them for bubblewrap alone:\n"
    "  sudo apt install apparmor-profiles\n"
    "  sudo install -m 644 /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/\n"
    "  sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"
)
HOST_APPARMOR_ADVICE = (
    "The host's AppArmor also restricts user namespaces. If it still fails, run this on the host:\n"
    "  sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
)
CGROUPS_ADVICE = (
    "For a hard memory limit, give the server a cgroup of its own: `Delegate=yes` in its systemd unit, or\n"
    "  systemd-run --user --scope -p Delegate=yes workshed serve"
)
NOT_LINUX_ADVICE = f"Run Workshed in a Linux container, with Docker Desktop, Colima or Lima. {DOCKER_ADVICE}"
SYSCTL_ADVICE = "Allow unprivileged user namespaces: `sudo sysctl {}`."

# What bubblewrap prints when the kernel denies it a namespace, or privileges in one.
_NAMESPACE_DENIED = re.compile(
    r"namespace|[ug]id map|setgroups|RTM_NEW|Can't mount (proc|devpts)|Failed to (make / slave|mount tmpfs)|pivot_root"
)


def diagnose_failure(error_text: str, root: Path = Path("/"), platform: str = sys.platform) -> IsolationError:
    """Build the error for bubblewrap's or the kernel's `error_text`, with advice only if its cause is identified."""

    def read_sysctl(name: str) -> str | None:
        path = root / "proc/sys" / name.replace(".", "/")
        return path.read_text().strip() if path.exists() else None

    is_restricted = read_sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1"
    if platform != "linux":
        return IsolationError("Sandboxes need Linux namespaces.", NOT_LINUX_ADVICE)
    if "not installed" in error_text:
        remediation = INSTALL_ADVICE
    elif "Unknown option" in error_text:
        remediation = UPGRADE_ADVICE
    elif not _NAMESPACE_DENIED.search(error_text):
        remediation = ""
    elif (root / ".dockerenv").exists() or (root / "run/.containerenv").exists():
        remediation = f"{DOCKER_ADVICE}\n{HOST_APPARMOR_ADVICE}" if is_restricted else DOCKER_ADVICE
    elif is_restricted:
        remediation = APPARMOR_ADVICE
    elif read_sysctl("kernel.unprivileged_userns_clone") == "0":
        remediation = SYSCTL_ADVICE.format("kernel.unprivileged_userns_clone=1")
    elif read_sysctl("user.max_user_namespaces") == "0":
        remediation = SYSCTL_ADVICE.format("user.max_user_namespaces=16384")
    else:
        remediation = ""
    return IsolationError(error_text.strip(), remediation)

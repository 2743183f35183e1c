"""Lists the packages in a container that were installed for another Python version, and no longer load.

Usage: `run stale_packages DIRECTORY...`. It prints this Python's version, and then one line for each location.
"""

import os
import sys
from _collections_abc import Iterator

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
MAX_DEPTH = 5
MAX_DIRECTORY_COUNT = 5000
MAX_LISTED_PACKAGES = 40
SKIPPED_DIRECTORIES = {".cache", ".git", ".local", ".npm", "node_modules"}


def scan_user_site() -> Iterator[str]:
    """`pip install` puts packages in a directory that only one Python version reads."""
    library_directory = os.path.expanduser("~/.local/lib")
    current_packages = read_packages(f"{library_directory}/python{VERSION}/site-packages")
    for name in list_directory(library_directory):
        packages = read_packages(f"{library_directory}/{name}/site-packages")
        if name.startswith("python") and (
            stale_packages := [packages[key] for key in packages if key not in current_packages]
        ):
            version = name.removeprefix("python")
            yield f"Installed with pip for Python {version}, with their commands: {format_packages(stale_packages)}"


def scan_tree(root: str) -> Iterator[str]:
    """Search breadth first for virtual environments, and for directories that `pip install --target` filled."""
    queue = [(root, 0)]
    for directory, depth in queue:
        names = list_directory(directory)
        if "pyvenv.cfg" in names:
            yield from check_virtual_environment(directory)
        elif any(name.endswith(".dist-info") for name in names):
            yield from check_compiled_packages(directory)
        elif depth < MAX_DEPTH and len(queue) < MAX_DIRECTORY_COUNT:
            queue += [(path, depth + 1) for path in list_subdirectories(directory)]


def check_virtual_environment(directory: str) -> Iterator[str]:
    versions = [version for version in list_directory(f"{directory}/lib") if version.startswith("python")]
    if versions and not has_interpreter(directory, versions[0]):
        packages = format_packages(list(read_packages(f"{directory}/lib/{versions[0]}/site-packages").values()))
        yield f"The virtual environment {directory}, whose {versions[0]} is gone: {packages}"


def has_interpreter(directory: str, python_name: str) -> bool:
    """Return whether the virtual environment in `directory` still runs `python_name`, such as "python3.11"."""
    link = f"{directory}/bin/python"
    if os.path.islink(link):
        return os.path.exists(link) and os.path.basename(os.path.realpath(link)) in ("python", "python3", python_name)
    # A copied interpreter still needs the standard library of its `home`.
    try:
        with open(f"{directory}/pyvenv.cfg", errors="replace") as file:
            homes = [line.partition("=")[2].strip() for line in file if line.startswith("home")]
    except OSError:
        return True
    return any(os.path.exists(f"{home}/{python_name}") for home in homes)


def check_compiled_packages(directory: str) -> Iterator[str]:
    current_abi = f"-cp{VERSION.replace('.', '')}-"
    stale_packages = []
    for package in read_packages(directory).values():
        try:
            with open(f"{directory}/{package}.dist-info/WHEEL", errors="replace") as file:
                tags = [line for line in file if line.startswith("Tag:")]
        except OSError:
            continue
        if tags and not any(abi in tag for tag in tags for abi in ("-none-", "-abi3-", current_abi)):
            stale_packages.append(package)
    if stale_packages:
        yield f"Compiled for another Python, in {directory}: {format_packages(stale_packages)}"


def read_packages(directory: str) -> dict[str, str]:
    """Map the name of each package that is installed in `directory` to its `name-version`."""
    packages = [name.removesuffix(".dist-info") for name in list_directory(directory) if name.endswith(".dist-info")]
    return {package.partition("-")[0].lower(): package for package in packages}


def format_packages(packages: list[str]) -> str:
    requirements = " ".join(package.replace("-", "==", 1) for package in packages[:MAX_LISTED_PACKAGES])
    omitted_count = len(packages) - MAX_LISTED_PACKAGES
    return f"{requirements} and {omitted_count} more" if omitted_count > 0 else requirements or "no packages"


def list_directory(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def list_subdirectories(directory: str) -> list[str]:
    try:
        entries = [entry for entry in os.scandir(directory) if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
    return sorted(entry.path for entry in entries if entry.name not in SKIPPED_DIRECTORIES)


def main() -> None:
    print(VERSION, *scan_user_site(), *(line for root in sys.argv[1:] for line in scan_tree(root)), sep="\n")

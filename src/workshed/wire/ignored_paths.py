"""The workspace paths that are by-products of tools, not results. The server and the CLI apply the same rule."""

from collections.abc import Collection, Iterable

IGNORED_NAMES = frozenset({"__pycache__", "node_modules", "site-packages", "venv"})
# A directory that contains VIRTUALENV_MARKER is a virtual environment, whatever its name.
VIRTUALENV_MARKER = "pyvenv.cfg"
VIRTUALENV_NAMES = frozenset({VIRTUALENV_MARKER, "bin", "etc", "include", "lib", "lib64", "share", "CACHEDIR.TAG"})


def select_ignored_names(names: Collection[str]) -> set[str]:
    """Return the ignored entries of a directory, given the `names` of all its entries."""
    ignored_names = IGNORED_NAMES | VIRTUALENV_NAMES if VIRTUALENV_MARKER in names else IGNORED_NAMES
    return {name for name in names if name.startswith(".") or name in ignored_names}


def is_ignored_path(path: str) -> bool:
    """Return True if a component of `path` is hidden or in IGNORED_NAMES. It does not detect virtual environments."""
    return any(name.startswith(".") or name in IGNORED_NAMES for name in path.split("/"))


def list_virtualenv_prefixes(paths: Iterable[str]) -> tuple[str, ...]:
    """Return the slash-terminated prefixes of those `paths` that belong to a virtual environment."""
    roots = [path.removesuffix(VIRTUALENV_MARKER) for path in paths if path.endswith(f"/{VIRTUALENV_MARKER}")]
    return tuple(f"{root}{name}/" for root in roots for name in VIRTUALENV_NAMES)

"""Prints a change as a unified diff. It is for reading: control characters are escaped, so it is not a patch."""

import io
from difflib import unified_diff
from itertools import islice

from workshed.cli.changes import Change, Version
from workshed.cli.terminal import Terminal, escape_line

MAX_DIFFED_BYTES = 2**20
LINE_COLORS = {"+": "green", "-": "red", "@": "cyan"}


def print_diff(change: Change, terminal: Terminal) -> None:
    old, new = change.previous_versions[0], change.version
    descriptions = dict.fromkeys(_describe_version(version) for version in (old, new) if version)
    details = "" if list(descriptions) == ["mode 644"] else f" ({' -> '.join(descriptions)})"
    terminal.write_single_line(f"{change.kind.capitalize()} {change.path}{details}", bold=True)
    if (old_lines := _read_lines(old)) is None or (new_lines := _read_lines(new)) is None:
        sizes = " -> ".join(str(version.size_bytes) for version in (old, new) if version)
        terminal.write_line(f"[A binary or large file: {sizes} bytes]", dim=True)
        return
    # A carriage return is shown unless every line has one, so that a change of line endings is visible.
    is_crlf = all(line.endswith("\r\n") for line in old_lines + new_lines if line.endswith("\n"))
    for line in islice(unified_diff(old_lines, new_lines), 2, None):
        text = line.removesuffix("\r\n" if is_crlf else "\n").removesuffix("\n")
        terminal.write_line(escape_line(text), fg=LINE_COLORS.get(line[0]))
        if not line.endswith("\n"):
            terminal.write_line("\\ No newline at end of file", dim=True)


def _describe_version(version: Version) -> str:
    if version.type == "file":
        return f"mode {version.mode:o}"
    return f"symlink to {version.target}" if version.type == "symlink" else "directory"


def _read_lines(version: Version | None) -> list[str] | None:
    """Return the lines of a file with their endings, or None if it is binary or large."""
    if not (version and version.type == "file"):
        return []
    if version.size_bytes > MAX_DIFFED_BYTES or b"\0" in (content := b"".join(version.stream_content())):
        return None
    return [line.decode(errors="backslashreplace") for line in io.BytesIO(content)]

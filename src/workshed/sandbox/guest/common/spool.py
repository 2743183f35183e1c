"""Saves a command's full output to a file, once it exceeds what the model is shown."""

import posix

SPOOL_DIRECTORY = "/var/output"
MAX_SPOOL_BYTES = 64 * 2**20
# The oldest files are deleted to stay below this.
MAX_SPOOL_DIRECTORY_BYTES = 256 * 2**20


def get_spool_path(call_name: str, index: int | str) -> str:
    return f"{SPOOL_DIRECTORY}/{call_name}.{index}.log"


class Spool:
    """One command's output file. It is best effort: an I/O error stops further writes."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._buffered_chunks: list[bytes] = []
        self._fd: int | None = None
        self._remaining_bytes = MAX_SPOOL_BYTES
        self._is_empty = True

    @property
    def is_full(self) -> bool:
        return self._remaining_bytes <= 0

    def open(self) -> None:
        """Create the file, unless it was created or the spool is closed."""
        if self._fd is None and not self.is_full:
            try:
                # O_EXCL, because commands can write in this directory, and could create a FIFO at this path.
                self._fd = posix.open(self._path, posix.O_WRONLY | posix.O_CREAT | posix.O_EXCL, 0o644)
            except OSError:
                self._remaining_bytes = 0

    def write(self, data: bytes, should_flush: bool) -> None:
        """Add `data`. Most output is short, so it stays in memory until `should_flush` is set."""
        if self.is_full:
            return
        if should_flush:
            self.open()
        self._buffered_chunks.append(data[: self._remaining_bytes])
        self._remaining_bytes -= len(data)
        if not should_flush or self._fd is None:
            return
        try:
            if self._is_empty:
                _delete_oldest_files()
            posix.write(self._fd, b"".join(self._buffered_chunks))
            self._is_empty = False
        except OSError:
            self._remaining_bytes = 0
        self._buffered_chunks.clear()

    def close(self) -> None:
        self._remaining_bytes = 0
        self._buffered_chunks.clear()
        if self._fd is not None:
            posix.close(self._fd)
            self._fd = None
            if self._is_empty:
                try:  # noqa: SIM105 (contextlib is slow to import)
                    posix.unlink(self._path)
                except OSError:
                    pass


def _delete_oldest_files() -> None:
    used_bytes = MAX_SPOOL_BYTES
    for entry in sorted(posix.scandir(SPOOL_DIRECTORY), key=lambda entry: -entry.stat(follow_symlinks=False).st_mtime):
        used_bytes += entry.stat(follow_symlinks=False).st_size
        if used_bytes > MAX_SPOOL_DIRECTORY_BYTES:
            posix.unlink(entry.path)

"""Holds a command's output in bounded memory."""


class HeadTailBuffer:
    """The first and last `max_length` characters of one stream, and its total length."""

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length
        self.length = 0
        self._head = ""
        self._tail: list[str] = []
        self._tail_length = 0

    def append(self, text: str) -> None:
        if not text:
            return
        self.length += len(text)
        if len(self._head) < self.max_length:
            self._head += text[: self.max_length - len(self._head)]
        self._tail.append(text[-self.max_length :])
        self._tail_length += len(self._tail[-1])
        # Trimmed only occasionally, so that a short line does not cost a copy of the whole tail.
        if self._tail_length > 2 * self.max_length:
            self._tail = ["".join(self._tail)[-self.max_length :]]
            self._tail_length = self.max_length

    def get_truncated(self, retained_length: int) -> str:
        """Return `retained_length` characters, at most `max_length`, with a marker in place of any omitted text."""
        if self.length <= retained_length:
            return self._head
        tail = "".join(self._tail)[self._tail_length - retained_length // 2 :]
        head = self._head[: retained_length - retained_length // 2]
        return f"{head}... {self.length - retained_length} chars truncated ...{tail}"


class Capture:
    """stdout and stderr under one limit. Each is guaranteed half, and can use what the other does not."""

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length
        self.streams = HeadTailBuffer(max_length), HeadTailBuffer(max_length)

    @property
    def length(self) -> int:
        return self.streams[0].length + self.streams[1].length

    def get_truncated(self) -> tuple[str, str]:
        stdout, stderr = self.streams
        stderr_length = min(stderr.length, max(self.max_length // 2, self.max_length - stdout.length))
        return stdout.get_truncated(self.max_length - stderr_length), stderr.get_truncated(stderr_length)


def truncate_output(stdout: str, stderr: str, max_length: int) -> tuple[str, str]:
    """Truncate `stdout` and `stderr` as the supervisor does, to `max_length` characters in total."""
    capture = Capture(max_length)
    capture.streams[0].append(stdout)
    capture.streams[1].append(stderr)
    return capture.get_truncated()

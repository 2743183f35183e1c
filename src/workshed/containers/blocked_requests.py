"""Reports blocked connections in a command's stderr, since a client's own error often looks like an outage."""

from msgspec import structs

from workshed.egress.endpoint import BlockedRequests
from workshed.sandbox.base import ExecRequest, ExecResult, OutputListener, Sandbox

MAX_REPORTED_REASONS = 5


async def run_and_report_blocked(
    sandbox: Sandbox, request: ExecRequest, listener: OutputListener | None, blocked_requests: BlockedRequests
) -> list[ExecResult]:
    reporter = _BlockedRequestReporter(request, listener, blocked_requests)
    results = await sandbox.run(request, reporter)
    return [reporter.results.get(index, result) for index, result in enumerate(results)]


class _BlockedRequestReporter:
    """An `OutputListener` that appends the reasons for blocked requests to each result.

    A connection does not identify its process, so every command that overlaps a blocked request reports it.
    """

    def __init__(
        self, request: ExecRequest, listener: OutputListener | None, blocked_requests: BlockedRequests
    ) -> None:
        self.results: dict[int, ExecResult] = {}
        self._is_parallel = request.is_parallel
        self._listener = listener
        self._blocked_requests = blocked_requests
        # A job's requests that are blocked between two commands are reported by the next command.
        self._start_count = blocked_requests.reported_count

    def on_output(self, index: int, stdout: str, stderr: str) -> None:
        if self._listener:
            self._listener.on_output(index, stdout, stderr)

    def on_result(self, index: int, result: ExecResult) -> None:
        if reasons := self._blocked_requests.report_since(self._start_count):
            warning_text = "".join(
                f"[Blocked by the network policy: {reason}.]\n" for reason in reasons[:MAX_REPORTED_REASONS]
            )
            separator = "\n" if result.stderr and not result.stderr.endswith("\n") else ""
            result = self.results[index] = structs.replace(result, stderr=result.stderr + separator + warning_text)
        if not self._is_parallel:
            self._start_count = self._blocked_requests.count
        if self._listener:
            self._listener.on_result(index, result)

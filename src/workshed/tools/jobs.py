"""Jobs: commands that continue after their call has returned. They run in the sandbox, under its `job` command."""

import re
from collections.abc import Set

from workshed.containers.container import Container
from workshed.sandbox.base import ExecRequest, ExecResult
from workshed.sandbox.image.toolkit import JOB_COMMAND

JOB_COMMAND_TIMEOUT_MS = 10_000
MAX_LISTING_LENGTH = 8000

_RUNNING_JOB = re.compile(r"^job (\d{1,9}), running .*", re.MULTILINE)


def append_job_status(result: ExecResult) -> str:
    """Return the result's stderr, with a status line if it became a job. No prompt then has to explain `job`."""
    if (number := result.job_number) is None:
        return result.stderr
    if result.is_queued:
        return f"[Queued in job {number}.]\n"
    stderr = result.stderr and result.stderr.removesuffix("\n") + "\n"
    return f"{stderr}[Still running as job {number}. Run `job wait {number}` for the rest, or `job kill {number}`.]\n"


async def list_running_jobs(container: Container) -> dict[int, str]:
    """Return the status line of each running job, by its number."""
    return {int(match[1]): match[0] for match in _RUNNING_JOB.finditer(await _run_job_command(container, "list"))}


class JobTracker:
    """Tracks the jobs that the calls of one run started."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._job_numbers: set[int] = set()
        self._reported_numbers: set[int] = set()

    def track_jobs(self, numbers: Set[int]) -> None:
        self._job_numbers |= numbers
        # Numbers are reused after the sandbox restarts.
        self._reported_numbers -= numbers

    async def get_reminder(self) -> str | None:
        """Return a message about the tracked jobs that are still running. Each job is reported once."""
        unreported_numbers = self._job_numbers - self._reported_numbers
        if not unreported_numbers:
            return None
        self._reported_numbers |= unreported_numbers
        all_jobs = await list_running_jobs(self._container)
        jobs = {number: line for number, line in all_jobs.items() if number in unreported_numbers}
        if not jobs:
            return None
        number = min(jobs)
        instruction = f"Run `job wait {number}` or `job kill {number}`, or answer again to leave it running."
        return "\n".join(["Not finished yet:", *jobs.values(), instruction])

    async def kill_jobs(self) -> None:
        if self._job_numbers and (numbers := self._job_numbers & set(await list_running_jobs(self._container))):
            await _run_job_command(self._container, f"kill {' '.join(map(str, numbers))}")


async def _run_job_command(container: Container, arguments: str) -> str:
    if not container.has_running_sandbox:
        return ""
    request = ExecRequest(
        [f"{JOB_COMMAND} {arguments}"], timeout_ms=JOB_COMMAND_TIMEOUT_MS, max_output_length=MAX_LISTING_LENGTH
    )
    [result] = await container.run_commands(request)
    # At the process limit, the first attempt frees a process slot for the second.
    if result.exit_code:
        [result] = await container.run_commands(request)
    return result.stdout

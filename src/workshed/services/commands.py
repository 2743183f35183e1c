"""Runs one command in a container, without a model, and reports it as a stream of events."""

import asyncio
import logging
from itertools import count

from msgspec import UNSET, json

from workshed.containers.hooks.network import NetworkHook
from workshed.containers.service import ContainerService
from workshed.runs.event_queue import EventQueue
from workshed.sandbox.base import ExecRequest, ExecResult
from workshed.wire.builder import Event
from workshed.wire.errors import ApiError, build_internal_error
from workshed.wire.events import ExecCompleted, ExecEvent, ExecFailed, ExecOutput
from workshed.wire.response import ResponseWarning

MAX_OUTPUT_LENGTH = 2**20

logger = logging.getLogger(__name__)


class CommandService:
    def __init__(self, containers: ContainerService, network: NetworkHook) -> None:
        self._containers = containers
        self._network = network

    async def start_command(self, project: str, container_id: str, command: str, timeout_ms: int | None) -> CommandTask:
        """Start `command`. If the container is unavailable, raise before any event is sent."""
        async with self._containers.pin_container(project, container_id) as container:
            await self._containers.promote_container(container)
            warnings = self._network.list_warnings(container.record)
        request = ExecRequest(
            [command],
            name="exec",
            timeout_ms=timeout_ms,
            max_output_length=MAX_OUTPUT_LENGTH,
            max_streamed_length=MAX_OUTPUT_LENGTH,
        )
        return CommandTask(self._containers, project, container_id, request, warnings)


class CommandTask:
    """A running command. It is the sandbox's `OutputListener`, and puts what that reports into `events`."""

    def __init__(
        self,
        containers: ContainerService,
        project: str,
        container_id: str,
        request: ExecRequest,
        warnings: list[ResponseWarning],
    ) -> None:
        self.events = EventQueue()
        self._warnings = warnings
        self._sequence_numbers = count()
        self._streamed_stderr_length = 0
        self._task = asyncio.create_task(self._run_command(containers, project, container_id, request))
        self._task.add_done_callback(lambda _: self.events.close())

    def cancel(self) -> None:
        self._task.cancel()

    def on_output(self, index: int, stdout: str, stderr: str) -> None:
        self._streamed_stderr_length += len(stderr)
        self._emit_event(ExecOutput(stdout, stderr))

    def on_result(self, index: int, result: ExecResult) -> None:
        is_truncated = len(result.stdout) + len(result.stderr) > MAX_OUTPUT_LENGTH
        # The supervisor may append to stderr, for example the reason why the command was killed.
        if not is_truncated and (appended_stderr := result.stderr[self._streamed_stderr_length :]):
            self.on_output(index, "", appended_stderr)
        self._emit_event(
            ExecCompleted(result.stdout, result.stderr, result.exit_code, is_truncated, self._warnings or UNSET)
        )

    async def _run_command(
        self, containers: ContainerService, project: str, container_id: str, request: ExecRequest
    ) -> None:
        try:
            async with containers.lease_container(project, container_id, "container_id") as lease:
                await lease.run_commands(request, self)
        except ApiError as error:
            self._emit_event(ExecFailed(error.to_wire()))
        except Exception:
            logger.exception("A command in %s failed", container_id)
            self._emit_event(ExecFailed(build_internal_error().to_wire()))

    def _emit_event(self, event: ExecEvent) -> None:
        self.events.put(Event(event.type, next(self._sequence_numbers), json.encode(event)))

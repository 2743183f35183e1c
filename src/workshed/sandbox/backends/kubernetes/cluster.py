"""The calls to the Kubernetes API."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import httpx2
from lightkube import ApiError, AsyncClient, ConfigError
from lightkube.models.core_v1 import ContainerState
from lightkube.resources.core_v1 import Pod
from lightkube.types import PatchType

from workshed.sandbox.backends.kubernetes.manifest import CONTAINER_LABEL, SANDBOX_LABEL, SIDECAR_NAME
from workshed.sandbox.backends.kubernetes.settings import KubernetesSettings
from workshed.sandbox.base import IsolationError

FATAL_WAITING_REASONS = {"ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError"}
IMAGE_ADVICE = "Check that `image` in [kubernetes] can be pulled, and has /bin/bash and Python 3.11 or later."

logger = logging.getLogger(__name__)


class ClusterClient:
    """Manages the pods of one namespace."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._start_timeout_seconds = settings.start_seconds
        try:
            self._client = AsyncClient(namespace=settings.namespace)
        except (ConfigError, OSError) as error:
            remediation = "Run the server in a pod with a service account, or set KUBECONFIG."
            raise IsolationError(f"No Kubernetes cluster is configured: {error}.", remediation) from None

    async def start_pod(self, manifest: dict[str, Any]) -> str:
        """Create a pod, and return its IP address once its containers are running."""
        name = manifest["metadata"]["name"]
        state = "It was never scheduled."
        with self._translate_errors():
            await self._client.create(cast(Pod, Pod.from_dict(manifest)))
            events = self._client.watch(Pod, fields={"metadata.name": name})
            try:
                async with asyncio.timeout(self._start_timeout_seconds):
                    async for event_type, pod in events:
                        if failure := "It was deleted." if event_type == "DELETED" else _describe_failure(pod):
                            raise IsolationError(f"Pod {name} could not start. {failure}", IMAGE_ADVICE)
                        if pod.status and pod.status.phase == "Running" and pod.status.podIP:
                            return pod.status.podIP
                        state = _describe_unmet_condition(pod) or state
            except TimeoutError:
                pass
            finally:
                await events.aclose()  # type: ignore[attr-defined]
        cause = f"Pod {name} did not start within {self._start_timeout_seconds} s. {state}"
        raise IsolationError(cause, "Add capacity to the cluster, or raise `start_seconds` in [kubernetes].")

    async def label_pod(self, name: str, container_id: str) -> None:
        """Label a pod with its container. Only operators use the label, so a failure is just logged."""
        patch = {"metadata": {"labels": {CONTAINER_LABEL: container_id}}}
        with _log_errors(f"Pod {name} could not be labelled"):
            await self._client.patch(Pod, name, patch, patch_type=PatchType.MERGE)

    async def delete_pod(self, name: str) -> None:
        """Delete a pod. A failure is just logged, because `reap_pods` deletes it later."""
        with _log_errors(f"Pod {name} could not be deleted"):
            await self._client.delete(Pod, name, grace_period=1)

    async def reap_pods(self) -> None:
        """Delete terminated and stuck pods of any replica. A pod exits if its server disconnects or never connects."""
        with _log_errors("Orphaned pods could not be listed"):
            async for pod in self._client.list(Pod, labels=dict([SANDBOX_LABEL]), chunk_size=100):
                metadata = pod.metadata
                if metadata and metadata.name and metadata.creationTimestamp and not metadata.deletionTimestamp:
                    is_overdue = time.time() - metadata.creationTimestamp.timestamp() > 2 * self._start_timeout_seconds
                    if _has_terminated(pod) or (is_overdue and pod.status and pod.status.phase == "Pending"):
                        await self.delete_pod(metadata.name)

    async def close(self) -> None:
        await self._client.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPError as error:
            raise IsolationError(
                f"Kubernetes could not create a pod: {str(error) or type(error).__name__}",
                f"The server must be allowed to create, watch and delete pods in '{self._client.namespace}'.",
            ) from None


@contextmanager
def _log_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        if not (isinstance(error, ApiError) and error.status.code == 404):
            logger.warning("%s: %s", failure, error)


def _get_container_states(pod: Pod) -> dict[str, ContainerState]:
    if pod.status is None:
        return {}
    statuses = *(pod.status.initContainerStatuses or ()), *(pod.status.containerStatuses or ())
    return {status.name: status.state for status in statuses if status.state}


def _has_terminated(pod: Pod) -> bool:
    """Return whether the sidecar or the pod has exited. After only the workload has, files can still be in transit."""
    sidecar = _get_container_states(pod).get(SIDECAR_NAME)
    return bool(sidecar and sidecar.terminated) or bool(pod.status and pod.status.phase in ("Failed", "Succeeded"))


def _describe_failure(pod: Pod) -> str | None:
    for name, state in _get_container_states(pod).items():
        if state.waiting and state.waiting.reason in FATAL_WAITING_REASONS:
            return f"{state.waiting.reason}: {state.waiting.message}"
        if state.terminated and state.terminated.exitCode:
            return f"Its container '{name}' failed: {(state.terminated.message or '').strip()[-500:]}"
    return pod.status.message or "It ended." if pod.status and _has_terminated(pod) else None


def _describe_unmet_condition(pod: Pod) -> str | None:
    conditions = pod.status.conditions or () if pod.status else ()
    messages = (condition.message for condition in conditions if condition.status == "False")
    return next(filter(None, messages), None)

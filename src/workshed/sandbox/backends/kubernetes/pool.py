"""The warm pool."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from workshed.sandbox.backends.kubernetes.pod import Pod
from workshed.sandbox.base import IsolationError

logger = logging.getLogger(__name__)


class PodPool:
    """Keeps `size` pods started in advance. A pod is used only once."""

    def __init__(self, size: int, create_pod: Callable[[], Awaitable[Pod]], discard_pod: Callable[[Pod], None]) -> None:
        self._size = size
        self._create_pod = create_pod
        self._discard_pod = discard_pod
        # Oldest first, whether ready or still starting.
        self._pods: list[asyncio.Future[Pod]] = []

    @property
    def ready_count(self) -> int:
        return sum(pod.done() and not pod.exception() for pod in self._pods)

    async def acquire_pod(self) -> Pod:
        self._remove_unusable()
        self._pods.sort(key=lambda pod: not pod.done())
        future = self._pods.pop(0) if self._pods else asyncio.ensure_future(self._create_pod())
        # Start its replacement after the claim, which it would slow down.
        asyncio.get_running_loop().call_later(0.1, self.fill)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            self._pods.append(future)
            raise

    def fill(self) -> None:
        self._remove_unusable()
        while len(self._pods) < self._size:
            self._pods.append(asyncio.ensure_future(self._create_pod()))

    async def close(self) -> None:
        pods, self._pods, self._size = self._pods, [], 0
        for future in pods:
            future.cancel()
        for pod in await asyncio.gather(*pods, return_exceptions=True):
            if isinstance(pod, Pod):
                self._discard_pod(pod)

    def _remove_unusable(self) -> None:
        for pod in [pod for pod in self._pods if pod.done()]:
            if error := pod.exception():
                logger.error("%s", error, exc_info=None if isinstance(error, IsolationError) else error)
            elif pod.result().is_healthy:
                continue
            else:
                self._discard_pod(pod.result())
            self._pods.remove(pod)

"""The queues in which the turns of a conversation wait for each other, because they share its container.

Every request for a container is forwarded to the replica that owns it, so a queue need not span replicas.
"""

import asyncio
from collections.abc import Callable


class QueuedTurn:
    """A run's entry in the queue of its conversation."""

    def __init__(self, on_release: Callable[[QueuedTurn], None]) -> None:
        # Set once every earlier turn has been released.
        self.ready = asyncio.Event()
        self._on_release = on_release

    def release(self) -> None:
        """Leave the queue, whether or not the turn has begun."""
        self._on_release(self)


class TurnQueues:
    """One first-in, first-out queue for each conversation that has unfinished turns."""

    def __init__(self) -> None:
        self._queues: dict[tuple[str, str], list[QueuedTurn]] = {}

    def enqueue_turn(self, project: str, conversation_id: str) -> QueuedTurn:
        queue = self._queues.setdefault((project, conversation_id), [])

        def remove_turn(turn: QueuedTurn) -> None:
            queue.remove(turn)
            if queue:
                queue[0].ready.set()
            else:
                del self._queues[project, conversation_id]

        queue.append(QueuedTurn(remove_turn))
        queue[0].ready.set()
        return queue[-1]

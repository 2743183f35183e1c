"""Which replica owns a container. Only the owner opens it, and other replicas forward their requests there."""

from workshed.store.containers import ContainerRecord, ContainerStore
from workshed.store.replicas import ReplicaRegistry


class ReplicaOwnership:
    """Claims and releases containers for the local replica, through `ContainerRecord.holder`."""

    def __init__(self, store: ContainerStore, replicas: ReplicaRegistry) -> None:
        self._store = store
        self._replicas = replicas

    async def claim_record(
        self, project: str, id: str, cached_record: ContainerRecord | None
    ) -> ContainerRecord | None:
        """Take ownership and return the record. Raise `NotOwnerError` if another live replica owns the container.

        The result is `cached_record` itself if this replica was already the owner.
        """
        while (record := await self._store.get(project, id)) and record.holder != self._replicas.id:
            cached_record = None
            await self._replicas.check_owner(record.holder)
            await self._store.transfer_ownership(id, record.holder, self._replicas.id)
        return record and (cached_record or record)

    async def release_container(self, id: str) -> None:
        """Let any replica claim the container."""
        await self._store.transfer_ownership(id, self._replicas.id, "")

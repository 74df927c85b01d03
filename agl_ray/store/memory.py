"""The store in memory."""

from collections.abc import Sequence
from typing import Any

from agl_ray.store.base import LightningStore
from agl_ray.store.sqlite import SqliteLightningStore


class InMemoryLightningStore(SqliteLightningStore):
    """The same store without a file. It is always thread-safe and evicts nothing, so the arguments have no effect."""

    def __init__(
        self,
        *,
        thread_safe: bool = False,
        eviction_memory_threshold: float | None = None,
        safe_memory_threshold: float | None = None,
        scan_debounce_seconds: float = 10.0,
    ) -> None:
        super().__init__(":memory:")


class LightningStoreThreaded(LightningStore):
    """Every store is thread-safe, so this only passes requests on."""

    def __init__(self, store: LightningStore) -> None:
        self.store, self.resends = store, store.resends

    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        return await self.store.perform(name, args, kwargs, request_id)

"""What the page can show of a run: all of it from its folder, and most of it from a store alone."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

from agl_ray.runs.findings import Finding
from agl_ray.types.training import Metrics

if TYPE_CHECKING:
    from agl_ray.store import LightningStore


class View(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def run_id(self) -> str | None:
        """None stands for all that the store holds."""

    def reading(self) -> "AbstractAsyncContextManager[LightningStore]": ...

    async def steps(self) -> list[Metrics]: ...

    async def model(self) -> str | None:
        """Whose tokenizer reads the run's tokens."""

    async def findings(self) -> list[Finding] | None:
        """None without the run's config."""

    async def health(self) -> dict[str, Any]: ...


class StoreView:
    def __init__(self, store: "LightningStore", run_id: str | None) -> None:
        self._store, self.run_id, self.name = store, run_id, run_id or "all rollouts"

    def reading(self) -> "AbstractAsyncContextManager[LightningStore]":
        return nullcontext(self._store)

    async def steps(self) -> list[Metrics]:
        return await self._store.get_steps(self.run_id) if self.run_id else []

    async def model(self) -> str | None:
        published = await self._store.get_resources_by_id(self.run_id) if self.run_id else None
        return getattr(published and published.resources.get("main_llm"), "model", None)

    async def findings(self) -> None:
        return None

    async def health(self) -> dict[str, Any]:
        return {}


async def views_of_store(store: "LightningStore") -> Sequence[View]:
    return [StoreView(store, run_id) for run_id in (*await store.list_runs(), None)]

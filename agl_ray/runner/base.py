"""What a Trainer needs from a runner."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

from agl_ray.litagent import LitAgent
from agl_ray.store import LightningStore
from agl_ray.types import ExecutionEvent, Hook, NamedResources, Rollout, RolloutMode

T = TypeVar("T")


class Runner(Generic[T]):
    """The base class of runners, which take rollouts from a store and run an agent on them."""

    worker_id: int | str | None = None

    def init(self, agent: LitAgent[T], *, hooks: Sequence[Hook] | None = None, **kwargs: Any) -> None:
        raise NotImplementedError

    def init_worker(self, worker_id: int | str, store: LightningStore, **kwargs: Any) -> None:
        raise NotImplementedError

    def teardown_worker(self, worker_id: int | str) -> None:
        """Undoes `init_worker`."""

    def teardown(self) -> None:
        """Undoes `init`."""

    @contextmanager
    def run_context(
        self,
        *,
        agent: LitAgent[T],
        store: LightningStore,
        hooks: Sequence[Hook] | None = None,
        worker_id: int | str | None = None,
    ) -> Iterator[Self]:
        self.init(agent=agent, hooks=hooks)
        try:
            self.init_worker(worker_id or 0, store)
            try:
                yield self
            finally:
                self.teardown_worker(worker_id or 0)
        finally:
            self.teardown()

    async def iter(self, *, event: ExecutionEvent | None = None) -> None:
        raise NotImplementedError

    async def step(
        self,
        input: T,
        *,
        resources: NamedResources | None = None,
        mode: RolloutMode | None = None,
        event: ExecutionEvent | None = None,
    ) -> Rollout:
        raise NotImplementedError


def worker_name(worker_id: int | str | None) -> str:
    """The worker's id in the store."""
    return f"Worker-{'Unknown' if worker_id is None else worker_id}"

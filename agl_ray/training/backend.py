"""What the loop needs from whatever samples and trains."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from agl_ray.llm_proxy.formats.fields import ExtraRoute, Fields, Json, check
from agl_ray.runs.console import RunConsole
from agl_ray.store import LightningStore
from agl_ray.training.rl.updates import Update
from agl_ray.types.training import Metrics

MEMORY_FILE = "memory.json"  # in each checkpoint


@dataclass(frozen=True)
class MemorySpec:
    """An algorithm's memory: an object in a process of its own, which is saved with each checkpoint."""

    start: Callable[[Path | None], Any]  # makes it, from a file with the text that its `dumps()` gave, if there is one
    routes: Mapping[str, type[Fields]]  # an agent's POST to such a route calls the method of that name with the body
    models: Mapping[str, str]  # to fetch before the run starts, by their config key


class MemoryHandle(Protocol):
    """Calls the methods of an algorithm's memory by name."""

    async def read(self, method: str, *arguments: Any) -> Any: ...

    async def update(self, method: str, *arguments: Any) -> Any:
        """For a method that changes the memory. It must be safe to repeat."""


def memory_routes(spec: MemorySpec, memory: MemoryHandle) -> dict[str, ExtraRoute]:
    async def answer(route: str, body: Json) -> Json:
        return await memory.read(route, check(spec.routes[route], body))

    return {route: functools.partial(answer, route) for route in spec.routes}


class Backend(Protocol):
    """Its constructor refuses a run that it cannot host, before anything costly starts."""

    store: LightningStore
    memory: MemoryHandle | None

    def started(self, console: RunConsole) -> AbstractContextManager[None]:
        """Starts the components, and ends them all on the way out."""

    async def supervise(self, training: Callable[[], Awaitable[None]], on_up: Callable[[], None]) -> None:
        """Runs `training` as soon as rollouts can run, and keeps the components up. Raises RunError if it cannot.

        It calls `on_up` once all of them are up, which for the learner may be after the first rollouts.
        """

    async def roll_out(self) -> None:
        """Has the workers run all that is queued. It returns in a moment, and they go on."""

    async def take_times(self) -> Metrics:
        """The seconds that the busiest replica and the store have worked since the last call."""

    async def learn(self, updates: Sequence[Update]) -> Metrics:
        """One optimiser step for each update. The sampler may be paused until `publish`."""

    async def save(self, folder: Path) -> None:
        """Begins to write the learner's state as it is now. The sampler may be paused until `publish`."""

    async def saved(self) -> None:
        """Waits until the last `save` is written. The run may go on meanwhile."""

    async def publish(self, version: int) -> None:
        """From now on, samples from the learner's weights."""

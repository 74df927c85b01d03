"""What the loop needs from whatever samples and trains."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from agl_ray.config import Config
from agl_ray.llm_proxy.policy_endpoint import ProxySettings
from agl_ray.runner.pool import WorkerSpec
from agl_ray.runs.folder import RunFolder
from agl_ray.store import LightningStore
from agl_ray.training.rl.updates import Update
from agl_ray.types import NamedResources
from agl_ray.types.training import Metrics, Outcome


@dataclass(frozen=True)
class Plan:
    """What a backend starts from."""

    config: Config
    run: RunFolder
    worker_spec: WorkerSpec | None
    proxy: ProxySettings
    store_host: str
    resources: NamedResources  # published beside `main_llm`
    max_context: int


class Remembers(Protocol):
    async def absorb(self, step: int, outcomes: Sequence[Outcome]) -> tuple[list[list[float]], Metrics]:
        """Takes in a step's tips and states. Returns the novelty of what each call saw."""


class Backend(Protocol):
    @property
    def store(self) -> LightningStore: ...

    @property
    def memory(self) -> Remembers | None:
        """EMPO2's."""

    async def supervise(self, training: Callable[[], Awaitable[None]]) -> None:
        """Runs `training` once the parts are up, and keeps them up. Raises RunError if it cannot."""

    async def roll_out(self) -> None:
        """Has the workers run all that is queued. It returns in a moment, and they go on."""

    async def take_times(self) -> Metrics:
        """The seconds that the busiest replica and the store have worked since the last call."""

    async def learn(self, updates: Sequence[Update]) -> Metrics:
        """One optimiser step for each update. The sampler may be paused until `publish`."""

    async def save(self, folder: Path) -> None:
        """Writes the learner's state. The sampler may be paused until `publish`."""

    async def publish(self, version: int) -> None:
        """From now on, samples from the learner's weights."""

"""What the loop needs from whatever samples and trains."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from agl_ray.store import LightningStore
from agl_ray.types import RolloutMode
from agl_ray.types.training import Credit, Metrics


class Backend(Protocol):
    store: LightningStore

    async def run_batch(self, step: int, mode: RolloutMode, on_progress: Callable[[int, int], None]) -> None:
        """Returns when every rollout of a queued batch has finished. `on_progress` gets (finished, all)."""

    async def learn(self, credits: Mapping[str, Credit]) -> Metrics:
        """One update from the rollouts that `credits` names. The sampler may be paused until `publish`."""

    async def save(self, folder: Path) -> None:
        """Writes the learner's state. Called between `learn` and `publish`."""

    async def publish(self, version: int) -> None:
        """From now on, samples from the learner's weights."""

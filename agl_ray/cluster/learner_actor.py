"""A learner rank as an actor."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from agl_ray.cluster.process import enter_run, return_free_memory, take_cores
from agl_ray.config import Config
from agl_ray.loop.run_folder import RunFolder
from agl_ray.store import LightningStore
from agl_ray.types.training import Credit, Metrics, Trajectory


class LearnerActor:
    def __init__(self, run: RunFolder, config: Config, index: int, one_node: bool, store: LightningStore) -> None:
        enter_run(run, "learner", index)
        from agl_ray.learner.learner import Learner
        from agl_ray.learner.sharding import Rank

        take_cores(config.learner.ranks)
        self._store = store
        rank = Rank(index, config.learner.ranks, run.scratch / "rendezvous", one_node)
        self._learner = Learner(config, rank, run.checkpoints.newest())

    def ready(self) -> list[str]:
        return self._learner.notices

    def step(self, batches: "list[ray.ObjectRef[Any]]", credits: Mapping[str, Credit]) -> Metrics:
        """Trains on the workers' batches. What they lack, or the object store has lost, is read from the store."""
        trajectories: dict[str, Trajectory] = {}
        for batch in batches:
            with suppress(RayError):
                trajectories |= ray.get(batch)
        if missing := [rollout_id for rollout_id in credits if rollout_id not in trajectories]:
            trajectories |= asyncio.run(self._store.get_trajectories(missing))
        metrics = self._learner.step(trajectories, credits)
        return_free_memory()
        return metrics | {"rollouts/reloaded": len(missing)}

    def export(self, folder: Path) -> None:
        self._learner.export(folder)
        return_free_memory()

    def save(self, folder: Path) -> None:
        self._learner.save(folder)

    def offload(self) -> None:
        self._learner.offload()

    def onload(self) -> None:
        self._learner.onload()

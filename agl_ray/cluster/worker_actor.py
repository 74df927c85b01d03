"""A rollout worker as an actor."""

import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import cloudpickle

from agl_ray.cluster.process import enter_run, return_free_memory
from agl_ray.litagent.imports import resolve_agent
from agl_ray.loop.run_folder import RunFolder
from agl_ray.runner import Runner
from agl_ray.runner.network import bypass_web_proxies
from agl_ray.store import LightningStore
from agl_ray.types import InputError
from agl_ray.types.training import Trajectory


@dataclass(frozen=True)
class PackedAgent:
    """An agent on its way to the workers, with the surroundings in which the driver imported it."""

    pickled: bytes
    import_path: list[str]
    working_folder: Path

    @classmethod
    def of(cls, agent: Any) -> "PackedAgent":
        try:
            pickled = cloudpickle.dumps(agent)
        except Exception as error:
            raise InputError(
                f"agent: it cannot be sent to the workers ({error}). "
                "Create clients and locks inside the rollout, or define the agent with @agl.rollout in a module."
            ) from None
        return cls(pickled, [str(Path(entry).absolute()) for entry in sys.path], Path.cwd())

    def unpack(self) -> Any:
        os.chdir(self.working_folder)
        sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        return resolve_agent(pickle.loads(self.pickled))


class WorkerActor:
    def __init__(
        self, run: RunFolder, index: int, worker_id: str, agent: PackedAgent, store: LightningStore, concurrency: int
    ) -> None:
        enter_run(run, "worker", index)
        bypass_web_proxies()
        self._store = store
        self._runner = Runner(agent.unpack(), store, worker_id, concurrency)

    async def ready(self) -> list[str]:
        return []

    async def run_queue(self) -> tuple[int, dict[str, Trajectory]]:
        """How many agents are stuck, and the trajectories to train on.

        These are returned, not `put`: the caller then owns them, and they outlive this process.
        """
        finished = await self._runner.run_queue()
        return_free_memory()
        training = [rollout.rollout_id for rollout in finished if rollout.mode == "train"]
        return self._runner.jobs.stuck, await self._store.get_trajectories(training)

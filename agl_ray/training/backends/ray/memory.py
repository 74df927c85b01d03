"""EMPO2's memory as an actor, and the handle by which proxy and driver reach it."""

from collections.abc import Sequence
from pathlib import Path

from agl_ray.config.schema import TipsConfig
from agl_ray.runs.folder import write_whole
from agl_ray.training.backends.ray.context import ActorContext, Heartbeat, actor_named
from agl_ray.types.training import Metrics, Outcome

_FILE = "memory.json"


class MemoryActor:
    """It keeps a copy on disk, from which it goes on after a restart."""

    def __init__(self, context: ActorContext, config: TipsConfig) -> None:
        heartbeat, run = Heartbeat(context, "memory"), context.run
        from agl_ray.algorithm.empo2.memory import Memory

        self._live = run.scratch / _FILE
        folder = run.scratch if self._live.exists() else run.checkpoints.newest()
        self._memory = Memory(config, folder and folder / _FILE)
        heartbeat.progress = lambda: None

    def recall(self, bucket: str, situation: str) -> list[str]:
        return self._memory.recall(bucket, situation)

    def absorb(self, step: int, outcomes: Sequence[Outcome]) -> tuple[list[list[float]], Metrics]:
        answer = self._memory.absorb(step, outcomes)
        self.save(self._live.parent)
        return answer

    def save(self, folder: Path) -> None:
        write_whole(folder / _FILE, self._memory.dumps())


class ActorMemory:
    def __init__(self, name: str) -> None:
        self._name = name

    async def recall(self, bucket: str, situation: str) -> list[str]:
        return await actor_named(self._name).recall.remote(bucket, situation)

    async def absorb(self, step: int, outcomes: Sequence[Outcome]) -> tuple[list[list[float]], Metrics]:
        return await actor_named(self._name).absorb.remote(step, outcomes)

    async def save(self, folder: Path) -> None:
        await actor_named(self._name).save.remote(folder)

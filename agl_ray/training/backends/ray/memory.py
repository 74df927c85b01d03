"""An algorithm's memory as an actor, and the handle by which proxy and driver reach it."""

from pathlib import Path
from typing import Any

from agl_ray.runs.folder import write_whole
from agl_ray.training.backend import MEMORY_FILE, MemorySpec
from agl_ray.training.backends.ray.context import ActorContext, Heartbeat, actor_named


class MemoryActor:
    """It keeps a copy on disk, from which it goes on after a restart."""

    def __init__(self, context: ActorContext, spec: MemorySpec) -> None:
        heartbeat, run = Heartbeat(context, "memory"), context.run
        self._scratch = run.scratch
        folder = run.scratch if (run.scratch / MEMORY_FILE).exists() else run.checkpoints.newest()
        self._memory = spec.start(folder / MEMORY_FILE if folder else None)
        heartbeat.progress = lambda: None

    def read(self, method: str, *arguments: Any) -> Any:
        return getattr(self._memory, method)(*arguments)

    def update(self, method: str, *arguments: Any) -> Any:
        answer = self.read(method, *arguments)
        self.save(self._scratch)
        return answer

    def save(self, folder: Path) -> None:
        write_whole(folder / MEMORY_FILE, self._memory.dumps())


class ActorMemory:
    """The memory actor's handle."""

    def __init__(self, context: ActorContext) -> None:
        self._name = context.name_of("memory")

    async def read(self, method: str, *arguments: Any) -> Any:
        return await actor_named(self._name).read.remote(method, *arguments)

    async def update(self, method: str, *arguments: Any) -> Any:
        return await actor_named(self._name).update.remote(method, *arguments)

    async def save(self, folder: Path) -> None:
        await actor_named(self._name).save.remote(folder)

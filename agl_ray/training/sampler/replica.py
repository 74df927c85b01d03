"""Starts an engine, and keeps it on the weights that its requests ask for."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from agl_ray.model.files import model_folder
from agl_ray.training.sampler.base import Engine, EngineSettings
from agl_ray.types.calls import FROZEN, Channel, Ids, OnTokens, Reply, Sampling, Weights
from agl_ray.types.training import Metrics


@dataclass
class Frozen:
    """A second engine, which keeps the weights that the run began with."""

    engine: Engine
    folder: str
    asleep: bool = False


class Replica:
    """An engine, and the version of the weights that it holds. One reply never mixes two versions.

    Every request names the newest weights, so a replica that restarted or missed an update catches up by itself.
    """

    def __init__(
        self, engine: Engine, base_folder: str, fetch: Callable[[str], str] = str, frozen: Frozen | None = None
    ) -> None:
        """`fetch` gives the local folder of published weights."""
        self._engine, self._fetch, self._frozen = engine, fetch, frozen
        self.engines = [engine, frozen.engine] if frozen else [engine]
        self._base_folder = base_folder
        self._held = Weights(0, None)
        self._asleep = False
        self._loaded = True
        self._gate = asyncio.Condition()  # held to change weights, and to let a request in
        self._in_flight = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._busy_s, self._counted_at = 0.0, time.perf_counter()

    @property
    def is_busy(self) -> bool:
        """Whether it is sampling or changing weights. Requests that wait for it to wake do not count."""
        return bool(self._in_flight) or self._gate.locked()

    async def generate(
        self, prompt: Ids, sampling: Sampling, at_least: Weights, on_tokens: OnTokens | None = None
    ) -> tuple[Reply, int]:
        """The reply, and the version that sampled it."""
        # Shielded, because a caller that gives up must not leave the weights half loaded.
        await asyncio.shield(self.serve(at_least))
        async with self._gate:
            await self._gate.wait_for(lambda: not self._asleep)
            engine, version = self._engine, self._held.version
            if at_least == FROZEN:
                assert self._frozen
                engine, version = self._frozen.engine, 0
            self._count_time()
            self._in_flight += 1
            self._idle.clear()
        try:
            return await engine.generate(prompt, sampling, on_tokens), version
        finally:
            self._count_time()
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    async def serve(self, weights: Weights, channel: Channel | None = None) -> None:
        """Moves to `weights` if they are newer. That also ends a sleep: the learner has finished its step."""
        async with self._gate:
            if weights.version <= self._held.version:
                if self._loaded or self._asleep:
                    return
                weights = self._held  # a load failed half way
            if not self._loaded or weights.path != self._held.path:
                source = channel or await self._folder_of(weights)
                await self._idle.wait()
                self._loaded = False
                await self._engine.load(source)
            if self._frozen and self._frozen.asleep:
                await self._frozen.engine.load(self._frozen.folder)
                self._frozen.asleep = False
            self._held, self._loaded, self._asleep = weights, True, False
            self._gate.notify_all()

    async def sleep(self) -> None:
        """Lets running requests finish, frees the device, and holds new ones until there are newer weights."""
        async with self._gate:
            await self._idle.wait()
            if not self._asleep:
                self._asleep, self._loaded = True, False
                await self._engine.sleep()
                if self._frozen:
                    self._frozen.asleep = True
                    await self._frozen.engine.sleep()

    def take_times(self) -> Metrics:
        """The time since the last call that the replica was busy, and how the engine spent it."""
        self._count_time()
        seconds, self._busy_s = {"sampler": self._busy_s, **self._engine.seconds}, 0.0
        self._engine.seconds.clear()
        return {f"time/{name}_s": each for name, each in seconds.items()}

    def _count_time(self) -> None:
        before, self._counted_at = self._counted_at, time.perf_counter()
        if self._in_flight:
            self._busy_s += self._counted_at - before

    async def _folder_of(self, weights: Weights) -> str:
        return await asyncio.to_thread(self._fetch, weights.path) if weights.path else self._base_folder


def start_engine(settings: EngineSettings) -> Engine:
    """Starts the engine that the settings name, and imports only that one."""
    if settings.kind == "vllm":
        from agl_ray.training.sampler.vllm_engine import VllmEngine

        return VllmEngine(settings)
    from agl_ray.training.sampler.torch_engine import TorchEngine

    return TorchEngine(settings)


def start_replica(settings: EngineSettings, fetch: Callable[[str], str] = str) -> Replica:
    """A frozen model gets an engine of its own beside the policy's, and half of the memory."""
    frozen = None
    if name := settings.frozen_model:
        settings = replace(settings, gpu_memory=settings.gpu_memory / 2)
        frozen = Frozen(start_engine(replace(settings, model=name)), str(model_folder(name)))
    return Replica(start_engine(settings), str(model_folder(settings.model)), fetch, frozen)

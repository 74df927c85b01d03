"""Starts an engine, and keeps it on the weights that its requests ask for."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from agl_ray.model.files import model_folder
from agl_ray.training.sampler.base import Engine, EngineSettings
from agl_ray.types.calls import FROZEN, Channel, Ids, OnTokens, Reply, Sampling, Weights
from agl_ray.types.training import Metrics


class Replica:
    """An engine, and the version of the weights that it holds. They may change in mid-reply.

    Every request names the newest weights, so a replica that restarted or missed an update catches up by itself.
    """

    def __init__(
        self,
        engine: Engine,
        base_folder: str,
        fetch: Callable[[str], str] = str,
        frozen: Engine | None = None,
        ask_for_weights: Callable[[], None] = lambda: None,
    ) -> None:
        """`fetch` gives the local folder of published weights, and `ask_for_weights` has the learner stream its own.

        The `frozen` engine keeps the weights that the run began with.
        """
        self._engine, self._frozen, self._fetch, self._ask_for_weights = engine, frozen, fetch, ask_for_weights
        self.engines = [engine, frozen] if frozen else [engine]
        self._base_folder = base_folder
        self._held = Weights(0, None)
        self._is_whole = True  # whether the engine has the held weights, and not none or half of them
        self._asleep = False
        self._gate = asyncio.Condition()  # held to change weights, and to let a request in
        self._in_flight = 0
        self._busy_s, self._counted_at = 0.0, time.perf_counter()

    @property
    def is_busy(self) -> bool:
        """Whether it is sampling or changing weights. Requests that wait for it to wake do not count."""
        return self._is_sampling or self._gate.locked()

    @property
    def _is_sampling(self) -> bool:
        return bool(self._in_flight) and self._is_whole and not self._asleep

    def lacks(self, weights: Weights) -> bool:
        return not self._is_whole or weights.path != self._held.path

    async def generate(
        self, prompt: Ids, sampling: Sampling, at_least: Weights, on_tokens: OnTokens | None = None
    ) -> tuple[Reply, int]:
        """The reply, and the version that sampled its first token."""
        # Shielded, because a caller that gives up must not leave the weights half loaded.
        await asyncio.shield(self._catch_up(at_least))
        async with self._gate:
            await self._gate.wait_for(lambda: self._can_serve(at_least))
            engine, version = self._engine, self._held.version
            if at_least == FROZEN:
                assert self._frozen
                engine, version = self._frozen, 0
            self._count_time()
            self._in_flight += 1

        def stamped(run: Reply) -> Reply:
            """A step without an update raises the version, and the engine does not hear of it."""
            return replace(run, versions=[max(each, version) for each in run.versions])

        try:
            listener = (lambda run: on_tokens(stamped(run))) if on_tokens else None
            reply = stamped(await engine.generate(prompt, sampling, listener))
            return reply, reply.versions[0] if reply.versions else version
        finally:
            self._count_time()
            self._in_flight -= 1

    async def serve(self, weights: Weights, channel: Channel | None = None) -> None:
        """Moves to `weights`, and ends a sleep. Streamed ones come over `channel`, or else it asks for them."""
        async with self._gate:
            await self._move_to(weights, channel)

    async def sleep(self, keep_weights: bool = False) -> None:
        """Frees the device, and holds all requests until `serve` or a request for newer weights."""
        async with self._gate:
            if not self._asleep:
                self._count_time()
                self._asleep, self._is_whole = True, self._is_whole and keep_weights
                await self._engine.sleep(keep_weights)
                if self._frozen:
                    await self._frozen.sleep(keep_weights=True)

    def _can_serve(self, at_least: Weights) -> bool:
        return self._is_whole and not self._asleep and self._held.version >= at_least.version

    async def _catch_up(self, weights: Weights) -> None:
        async with self._gate:
            if weights.version > self._held.version:
                await self._move_to(weights, None)
            elif not (self._is_whole or self._asleep):  # a load failed half way
                await self._move_to(self._held, None)

    async def _move_to(self, weights: Weights, channel: Channel | None) -> None:
        self._count_time()
        if self.lacks(weights):
            if weights.is_streamed and not channel:
                return await asyncio.to_thread(self._ask_for_weights)
            source = channel or await self._folder_of(weights)
            self._is_whole = False
            await self._engine.load(source, weights.version)
        elif self._asleep:
            await self._engine.load(None, weights.version)
        if self._frozen and self._asleep:
            await self._frozen.load(None)
        self._count_time()
        self._held, self._is_whole, self._asleep = weights, True, False
        self._gate.notify_all()

    def take_times(self) -> Metrics:
        """The time since the last call that the replica was busy, and how the engine spent it."""
        self._count_time()
        seconds, self._busy_s = {"sampler": self._busy_s, **self._engine.seconds}, 0.0
        self._engine.seconds.clear()
        return {f"time/{name}_s": each for name, each in seconds.items()}

    def _count_time(self) -> None:
        before, self._counted_at = self._counted_at, time.perf_counter()
        if self._is_sampling:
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


def start_replica(
    settings: EngineSettings, fetch: Callable[[str], str] = str, ask_for_weights: Callable[[], None] = lambda: None
) -> Replica:
    """A frozen model gets an engine of its own beside the policy's, and half of the memory."""
    frozen = None
    if name := settings.frozen_model:
        settings = replace(settings, gpu_memory=settings.gpu_memory / 2)
        frozen = start_engine(replace(settings, model=name, lora_rank=0))
    return Replica(start_engine(settings), str(model_folder(settings.model)), fetch, frozen, ask_for_weights)

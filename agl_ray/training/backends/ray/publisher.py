"""Gets the learner's weights to the replicas, and hands the device back and forth where the two take turns."""

import asyncio
import functools
import shutil

from agl_ray.config import Config
from agl_ray.runs.folder import RunFolder
from agl_ray.store import LightningStore
from agl_ray.training.backends.ray.learner import Learners
from agl_ray.training.backends.ray.placement import Layout
from agl_ray.training.backends.ray.sampler import LEARNER_HAS_GPU, WEIGHTS_WANTED, Sampler
from agl_ray.types import RunError
from agl_ray.types.calls import Weights

_TRIES = 5
_CHECK_S = 0.5


class Publisher:
    """Outside the learner's turn, the learner holds exactly the published weights, and so can send them again."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        run: RunFolder,
        store: LightningStore,
        learners: Learners,
        sampler: Sampler,
    ) -> None:
        self._config, self._layout, self._run = config, layout, run
        self._store, self._learners, self._sampler = store, learners, sampler
        self.is_updated = False  # whether the learner's weights differ from the published ones
        self._published = Weights(0, None)
        self._folders: list[str] = []  # that have been published, oldest first
        self._is_learners_turn = False
        self._lock = asyncio.Lock()

    @property
    def version(self) -> int:
        return self._published.version

    async def begin_learners_turn(self, may_update: bool) -> None:
        """The turn lasts until `publish`."""
        async with self._lock:
            if not self._is_learners_turn:
                self._is_learners_turn = True
                await self._hand_device_to_learner(keep_weights=not may_update or self._config.model.lora_rank > 0)

    async def publish(self, version: int) -> None:
        async with self._lock:
            self._published = await self._weights_of(version)
            if self._layout.samples:
                await self._hand_out()
                await self._store.publish_weights(self._run.id, self._published)
            self._is_learners_turn = self.is_updated = False
        # Earlier files stay for a request that was already on its way to a restarted replica.
        kept = 2 + self._config.train.max_staleness
        for folder in self._folders[:-kept]:
            shutil.rmtree(folder, ignore_errors=True)
        del self._folders[:-kept]

    async def keep_replicas_current(self) -> None:
        """Answers a replica that has restarted, or that a broadcast has missed."""
        while True:
            await asyncio.sleep(_CHECK_S)
            async with self._lock:
                if not self._is_learners_turn and (self._run.scratch / WEIGHTS_WANTED).exists():
                    await self._hand_out()

    async def revive_learner(self) -> None:
        async with self._lock:
            if self._layout.shares_gpus and not self._is_learners_turn:
                await self._hand_device_to_learner(keep_weights=True)
                await self._hand_out()
            else:
                await self._learners.ready()

    async def _weights_of(self, version: int) -> Weights:
        if not (self.is_updated and self._layout.samples):
            return Weights(version, self._published.path)
        if self._config.sampler.weight_transfer == "nccl" and not self._config.model.lora_rank:
            return Weights.in_learner(version)
        await self._learners.export(folder := self._run.scratch / f"weights-{version}", self._layout.engine == "vllm")
        self._folders.append(str(folder))
        return Weights(version, str(folder))

    async def _hand_device_to_learner(self, keep_weights: bool) -> None:
        held = self._run.scratch / LEARNER_HAS_GPU  # no replica starts while it is there, so none can be waited for
        if self._layout.takes_turns and not held.exists():
            await self._sampler.tell_all("sleep", keep_weights)
        if self._layout.shares_gpus:
            held.touch()
            await self._learners.call("onload")

    async def _hand_out(self) -> None:
        """Leaves every live replica awake, and on the published weights."""
        (self._run.scratch / WEIGHTS_WANTED).unlink(missing_ok=True)
        failure = None
        for _ in range(_TRIES):
            if self._layout.shares_gpus:
                await self._hand_device_to_sampler()
            if not (failure := await self._stream()):
                await self._sampler.tell_all("serve", self._published)
                return
        raise RunError(
            f"The weights did not reach the replicas in {_TRIES} tries: {failure}\nIf the network does not let them "
            "reach the learner's ranks, set sampler.weight_transfer=files."
        )

    async def _hand_device_to_sampler(self) -> None:
        if not await self._learners.answer():  # its new ranks need the whole device to redo their steps
            await self._hand_device_to_learner(keep_weights=True)
        await self._learners.call("offload")
        (self._run.scratch / LEARNER_HAS_GPU).unlink(missing_ok=True)

    async def _stream(self) -> str | None:
        """To the replicas that lack the published weights, if those are in the learner. Returns what went wrong."""
        weights = self._published
        if not (
            weights.is_streamed and (receivers := list(filter(None, await self._sampler.tell_all("lacking", weights))))
        ):
            return None
        receive = functools.partial(self._sampler.tell_all, "receive", weights, [each.name for each in receivers])
        return await self._learners.stream(
            receivers, self._layout.engine == "vllm", self._config.run.silence_s, receive
        )

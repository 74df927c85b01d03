"""The backend on which a Tinker service samples and trains. Store, proxy and workers stay here, without Ray."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from agl_ray.runner.pool import WorkerPool, no_runner
from agl_ray.runs.folder import RunFolder
from agl_ray.store import LightningStore
from agl_ray.training.backends.local import LocalBackend, worker_processes
from agl_ray.training.backends.tinker.engine import TinkerEngine
from agl_ray.training.backends.tinker.learner import TinkerLearner, TinkerSettings, connect, disconnect
from agl_ray.training.rl.schedule import learning_rate
from agl_ray.training.rl.updates import Update, combine_metrics
from agl_ray.training.sampler import Replica
from agl_ray.training.spec import RunSpec
from agl_ray.types.calls import Weights
from agl_ray.types.training import Metrics
from agl_ray.utils.concurrency import run_coroutine

_GRACE_S = 10.0


class TinkerBackend(LocalBackend):
    """The local backend, with the service as its sampler and learner."""

    _run: RunFolder

    def __init__(self, spec: RunSpec, run: RunFolder, base_url: str | None, settings: TinkerSettings) -> None:
        super().__init__(spec, run)
        self._base_url, self._settings, self._updated = base_url, settings, False

    async def supervise(self, training: Callable[[], Awaitable[None]], on_up: Callable[[], None]) -> None:
        """The pool looks after the workers, and the other components are in this process."""
        await self.publish(self._run.checkpoints.newest_step())
        on_up()
        await training()

    async def take_times(self) -> Metrics:
        return self._replica.take_times()

    async def learn(self, updates: Sequence[Update]) -> Metrics:
        trajectories = await self.store.get_trajectories(list({key for update in updates for key in update}))
        self._learner.learning_rate = rate = learning_rate(self._config.train, self._version + 1)
        metrics = combine_metrics([await asyncio.to_thread(self._learner.step, trajectories, each) for each in updates])
        self._updated = bool(metrics["train/updated"])
        for notice in (*self._learner.notices, *self._engine.notices):
            self._console.warn_once(notice, notice)
        return metrics | {"train/lr": rate}

    async def save(self, folder: Path) -> None:
        await asyncio.to_thread(self._learner.save, folder)

    async def saved(self) -> None:
        """`save` has already waited for the service."""

    async def publish(self, version: int) -> None:
        self._version = version
        if self._updated:
            self._path = await asyncio.to_thread(self._learner.export, f"step-{version}")
        await self.store.publish_weights(self.run_id, Weights(version, self._path))

    def _open_store(self, stack: ExitStack) -> LightningStore:
        store = stack.enter_context(self._run.open_store(self._config.store.url))
        # The workers would take what is queued at once, and run it on a replay's weights.
        run_coroutine(store.discard_unfinished_steps(self.run_id, keep_finished=True))
        return store

    def _workers(self, store: LightningStore) -> AbstractContextManager[WorkerPool]:
        count = self._config.rollout.workers
        return worker_processes(self._spec.worker or no_runner, store, count, bool(self._config.store.url), _GRACE_S)

    def _start_sampler(self, stack: ExitStack) -> Replica:
        self._console.activity("connecting to Tinker")
        service = connect(self._base_url)
        stack.push(lambda kind, *_: disconnect(service, "errored" if kind else "success"))
        self._learner = TinkerLearner(service, self._settings, self._run.checkpoints.newest())
        self._engine = TinkerEngine(service, self._settings.model_name)
        self._path = self._learner.export("start")  # not the base model, after a resume or from a checkpoint
        run_coroutine(self._engine.load(self._path))
        self._replica = Replica(self._engine, self._path)
        return self._replica

"""The backend on which a Tinker service samples and trains. Store, proxy and runners stay here, without Ray."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from agl_ray.execution import ClientServerExecutionStrategy
from agl_ray.llm_proxy.policy_endpoint import policy_app, policy_resource
from agl_ray.runner.pool import WorkerPool
from agl_ray.runs.console import RunConsole
from agl_ray.store import LightningStore, LightningStoreServer
from agl_ray.training.backends.base import Plan
from agl_ray.training.backends.tinker.engine import TinkerEngine
from agl_ray.training.backends.tinker.learner import TinkerLearner, TinkerSettings, connect, disconnect
from agl_ray.training.rl.updates import Update, combine_metrics
from agl_ray.training.sampler import Replica
from agl_ray.types import RunError
from agl_ray.types.calls import Weights
from agl_ray.types.training import Metrics
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.http import HttpServer

_POLL_S = 0.1


@contextmanager
def service_backend(
    plan: Plan, base_url: str | None, settings: TinkerSettings, console: RunConsole
) -> Iterator["ServiceBackend"]:
    config, run = plan.config, plan.run
    with ExitStack() as stack:
        # The runners are forked first, before the SDK has threads.
        strategy = ClientServerExecutionStrategy(
            "both", plan.store_host, config.store.port or 0, config.rollout.workers, managed_store=True
        )
        opened = stack.enter_context(run.open_store(config.store.url))
        # What is queued would be taken at once, on a replay's weights.
        run_coroutine(opened.discard_unfinished_steps(run.id, keep_finished=True))
        store, runners = stack.enter_context(strategy.running(plan.worker_spec, opened))
        if isinstance(store, LightningStoreServer):
            run.register("store", 0, store.endpoint)
        console.activity("connecting to Tinker")
        service = connect(base_url)
        stack.push(lambda kind, *_: disconnect(service, "errored" if kind else "success"))
        backend = ServiceBackend(plan, store, runners, service, settings, console)
        proxy = HttpServer(
            policy_app(config, plan.proxy, store, run.id, backend.generate), plan.proxy.host, plan.proxy.port, "proxy"
        )
        stack.callback(proxy.stop)
        run.register("proxy", 0, proxy.url)
        run_coroutine(store.update_resources(run.id, {"main_llm": policy_resource(config, proxy.url)} | plan.resources))
        run_coroutine(backend.publish(run.checkpoints.newest_step()))
        yield backend


class ServiceBackend:
    memory = None

    def __init__(
        self,
        plan: Plan,
        store: LightningStore,
        runners: WorkerPool,
        service: Any,
        settings: TinkerSettings,
        console: RunConsole,
    ) -> None:
        self.store = store
        self._run, self._runners, self._console = plan.run, runners, console
        self._learner = TinkerLearner(service, settings, plan.run.checkpoints.newest())
        self._engine = TinkerEngine(service, settings.model_name)
        self._path = self._learner.export("start")  # not the base model, after a resume or from a checkpoint
        self._updated = False
        run_coroutine(self._engine.load(self._path))
        self._replica = Replica(self._engine, self._path)

    async def generate(self, prompt: Any, sampling: Any, at_least: Weights, group: str | None) -> Any:
        return await self._replica.generate(prompt, sampling, at_least)

    async def supervise(self, training: Callable[[], Awaitable[None]]) -> None:
        """The runners have a supervisor of their own, and the other parts are in this process."""
        await training()

    async def roll_out(self) -> None:
        if self._runners.failed.is_set():
            raise RunError("A runner failed.")
        await asyncio.sleep(_POLL_S)

    async def take_times(self) -> Metrics:
        return self._replica.take_times()

    async def learn(self, updates: Sequence[Update]) -> Metrics:
        trajectories = await self.store.get_trajectories(list({key for update in updates for key in update}))
        metrics = combine_metrics([await asyncio.to_thread(self._learner.step, trajectories, each) for each in updates])
        self._updated = bool(metrics["train/updated"])
        for notice in (*self._learner.notices, *self._engine.notices):
            self._console.warn_once(notice, notice)
        return metrics

    async def save(self, folder: Path) -> None:
        await asyncio.to_thread(self._learner.save, folder)

    async def publish(self, version: int) -> None:
        if self._updated:
            self._path = await asyncio.to_thread(self._learner.export, f"step-{version}")
        await self.store.publish_weights(self._run.id, Weights(version, self._path))

"""Rollout workers as actors, and their handles."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agl_ray.litagent.source import resolve_agent
from agl_ray.runner import LitAgentRunner
from agl_ray.runner.alarms import allow_alarms_in_threads
from agl_ray.runner.network import bypass_web_proxies, share_default_certificates
from agl_ray.runner.pool import DIED, DONE, REPLACE, WorkerPool
from agl_ray.store import LightningStore
from agl_ray.training.backends.ray.context import ActorContext, Heartbeat
from agl_ray.training.backends.ray.proxy import Proxies
from agl_ray.training.backends.ray.user_code import PickledWorkerSpec
from agl_ray.training.backends.ray.watchdog import Deaths, as_run_error, is_death, plain_text
from agl_ray.types import AttemptedRollout
from agl_ray.types.training import Trajectory
from agl_ray.utils import access
from agl_ray.utils.heap import return_free_memory
from agl_ray.utils.imports import lasting_objects
from agl_ray.utils.processes import reap_after_this_process

_REPORT_EVERY_S = 0.25
# Whether it is busy, its stuck agents, how many rollouts it has finished, and those of them that are for training.
Report = tuple[bool, int, int, list[str]]
_POLL_S = 0.25  # for rollouts that outside runners finish
_QUIET_ROUNDS = 4  # of either, go by without a message while a worker is busy and none of its rollouts ends
_IDLE_POLL_S = 3.0  # for retries that are queued while the loop is learning
_COLLECT_S = 1.0

StartWorker = Callable[[int, str, bool], Any]  # (index, id, whether on the driver's node) -> actor


class WorkerActor:
    """A worker of a training run. It works only when the driver asks, so that nothing runs on a replay's weights."""

    def __init__(
        self,
        context: ActorContext,
        index: int,
        worker_id: str,
        pickled: PickledWorkerSpec,
        store: LightningStore,
        token: str | None,
        secrets: dict[str, str],
    ) -> None:
        self._heartbeat = Heartbeat(context, "worker", index)
        reap_after_this_process()
        if "CUDA_VISIBLE_DEVICES" not in ray.get_runtime_context().runtime_env.env_vars():
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the GPUs' memory is planned for the learner and the sampler
        os.environ.update(secrets)
        access.adopt(token)
        bypass_web_proxies()  # before the agent's module can make a client
        share_default_certificates()
        allow_alarms_in_threads()
        with lasting_objects():
            worker_spec = pickled.unpack()
            agent = resolve_agent(worker_spec.agent)
        assert isinstance(worker_spec.runner, LitAgentRunner)
        self._store, self._runner = store, worker_spec.runner
        self._runner.init(agent, hooks=worker_spec.hooks)
        self._runner.init_worker(worker_id, store)
        self._work: asyncio.Task[None] | None = None
        self._finished: list[AttemptedRollout] = []
        self._ticks = 0

    async def ready(self) -> str:
        """Its node."""
        loop = asyncio.get_running_loop()

        def tick() -> None:
            self._ticks += 1

        def progress() -> int:  # none if an async agent blocks this loop
            loop.call_soon_threadsafe(tick)
            return self._ticks

        self._heartbeat.progress = progress
        return ray.get_runtime_context().get_node_id()

    async def work(self, proxies: dict[str, str]) -> tuple[Report, dict[str, Trajectory]]:
        """Returns in a moment, and goes on until the queue is empty. `proxies` maps the run's URL to this node's.

        Trajectories are returned, not `put`: the caller then owns them, and they outlive this process.
        """
        self._runner.nearer_urls = proxies
        work = self._work = self._work or asyncio.create_task(self._runner.run_queue(self._finished.append))
        for _ in range(_QUIET_ROUNDS):
            await asyncio.wait([work], timeout=_REPORT_EVERY_S)
            if work.done() or self._finished:
                break
        if work.done():
            self._work = None
            work.result()
            if self._finished:
                return_free_memory()
        training = [rollout.rollout_id for rollout in self._finished if rollout.mode == "train"]
        report = self._work is not None, self._runner.jobs.stuck, len(self._finished), training
        self._finished.clear()
        return report, await self._store.get_trajectories(training) if training else {}


class RolloutWorkers:
    """The handle of a training run's workers. It tells them when to work, and collects their trajectories."""

    def __init__(
        self,
        start_actor: StartWorker,
        count: int,
        spreads: bool,
        proxies: Proxies,
        store: LightningStore,
        deaths: Deaths,
    ) -> None:
        self._start_actor, self._proxies = start_actor, proxies
        self._on_driver_node = set() if spreads else set(range(count))
        self._store, self._deaths = store, deaths
        self._up = [asyncio.Event() for _ in range(count)]
        self._wanted = [asyncio.Event() for _ in range(count)]
        self._released = False  # nothing runs during a replay, whose weights are old
        self._busy: set[int] = set()
        self._news = asyncio.Event()
        self._batches: dict[str, tuple[Any, int]] = {}  # by rollout: a reference to its batch, and the step
        self._step = 0

    async def keep_running(self) -> None:
        """They start after the proxy, which they need, and so leave more of a small machine to the sampler's start."""
        if self._up:
            await self._proxies.driver_node_url()
        await WorkerPool(self._start, len(self._up), self._store).keep_running()

    async def ready(self) -> None:
        for up in self._up:
            await up.wait()

    async def roll_out(self) -> None:
        self._released = True
        for wanted in self._wanted:
            wanted.set()
        for _ in range(_QUIET_ROUNDS):
            if await self._await_news() or not self._busy:
                return

    async def take_batches(self, rollout_ids: Set[str], kept_steps: int) -> list[Any]:
        """References to the trajectories, which stay in the object store. Those that no step takes are let go."""
        deadline = time.monotonic() + _COLLECT_S
        while self._busy and not rollout_ids <= self._batches.keys() and time.monotonic() < deadline:
            await self._await_news()
        taken = {self._batches.pop(name)[0] for name in rollout_ids & self._batches.keys()}
        self._step += 1
        self._batches = {name: held for name, held in self._batches.items() if held[1] >= self._step - kept_steps}
        return list(taken)

    async def _await_news(self) -> bool:
        """Whether rollouts have finished. That includes any that did while the caller was asking the store."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), _POLL_S)
        has_news = self._news.is_set()
        self._news.clear()
        return has_news

    def _start(self, index: int) -> "_DrivenWorker":
        worker_id = f"{index}-{uuid4().hex[:6]}"
        actor = self._start_actor(index, worker_id, index in self._on_driver_node)
        return _DrivenWorker(worker_id, actor, asyncio.ensure_future(self._drive(index, actor)))

    async def _drive(self, index: int, actor: Any) -> None:
        """Returns when the actor must be replaced."""
        started = False
        with as_run_error(f"Worker {index}"):
            try:
                proxies = await self._proxies.nearer_urls(await actor.ready.remote())
                self._up[index].set()
                started = True
                await self._keep_busy(index, actor, proxies)
            except RayError as error:
                if is_death(error):
                    # Once it works, the agent may be at fault, and rollout.max_attempts bounds that.
                    self._deaths.note("worker", index, error, strike=not started)
                elif started or index in self._on_driver_node:
                    raise
                else:
                    self._on_driver_node.add(index)
                    self._warn_of_return(error)
        self._busy.discard(index)

    async def _keep_busy(self, index: int, actor: Any, proxies: dict[str, str]) -> None:
        """Returns when it is idle but for agents that are stuck."""
        while True:
            if index not in self._busy:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wanted[index].wait(), _IDLE_POLL_S)
            if not self._released:
                await actor.ready.remote()
                continue
            self._wanted[index].clear()
            self._busy.add(index)
            # Never retried by Ray: a second run would sample other tokens. The store retries instead.
            report, batch = actor.work.options(num_returns=2).remote(proxies)
            busy, stuck, finished, training = await report
            self._batches |= dict.fromkeys(training, (batch, self._step))
            if not busy:
                self._busy.discard(index)
            if finished:
                self._news.set()
            if stuck and not busy:
                return

    def _warn_of_return(self, error: RayError) -> None:
        self._deaths.console.warn_once(
            "agent on the driver's node",
            "A worker could not load the agent, and moves to the driver's node. To spread the workers, send the "
            f"agent's files with rollout.runtime_env.working_dir.\n{plain_text(error).splitlines()[-1]}",
        )


@dataclass(frozen=True)
class _DrivenWorker:
    """A `WorkerActor` as the pool sees it."""

    worker_id: str
    actor: Any
    driving: asyncio.Future[None]

    def ending(self) -> str | None:
        if not self.driving.done():
            return None
        self.driving.result()
        return REPLACE

    def ask_to_stop(self) -> None:
        self.driving.cancel()

    def end(self) -> None:
        ray.kill(self.actor)


class _StandaloneActor:
    """A worker for a user's own algorithm. It takes rollouts until it is stopped."""

    def __init__(self) -> None:
        reap_after_this_process()
        self._stop = threading.Event()

    def work(self, worker_spec: PickledWorkerSpec, store: LightningStore, worker_id: int) -> None:
        asyncio.run(worker_spec.unpack()(store, worker_id, self._stop))

    def stop(self) -> None:
        self._stop.set()


class ActorWorker:
    """The handle of a standalone worker. It is on the driver's node, since store and proxy listen on its loopback."""

    def __init__(self, worker_spec: PickledWorkerSpec, store: LightningStore, worker_id: int) -> None:
        self.worker_id = worker_id
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor_class: Any = ray.remote(_StandaloneActor)
        self._actor = actor_class.options(num_cpus=0, scheduling_strategy=here, max_concurrency=2).remote()
        self._work = self._actor.work.remote(worker_spec, store, worker_id)

    def ending(self) -> str | None:
        if not ray.wait([self._work], timeout=0)[0]:
            return None
        try:
            ray.get(self._work)
        except RayError as error:
            return str(error) if isinstance(error, RayTaskError) else DIED
        return DONE

    def ask_to_stop(self) -> None:
        self._actor.stop.remote()

    def end(self) -> None:
        ray.kill(self._actor)

"""A rollout worker as an actor."""

import asyncio
import os

import ray

from agl_ray.cluster.packing import PackedCrew
from agl_ray.cluster.process import return_free_memory
from agl_ray.cluster.pulse import Pulse
from agl_ray.cluster.site import Site
from agl_ray.litagent.imports import resolve_agent
from agl_ray.runner import LitAgentRunner
from agl_ray.runner.certificates import share_default_certificates
from agl_ray.runner.network import bypass_web_proxies
from agl_ray.runner.reaper import reap_after_this_process
from agl_ray.serving import access
from agl_ray.store import LightningStore
from agl_ray.types import AttemptedRollout
from agl_ray.types.training import Trajectory

_REPORT_EVERY_S = 0.25
# Whether it is busy, its stuck agents, how many rollouts it has finished, and those of them that are for training.
Report = tuple[bool, int, int, list[str]]


class WorkerActor:
    def __init__(
        self,
        site: Site,
        index: int,
        worker_id: str,
        packed: PackedCrew,
        store: LightningStore,
        token: str | None,
        secrets: dict[str, str],
    ) -> None:
        self._pulse = Pulse(site, "worker", index)
        reap_after_this_process()
        os.environ.update(secrets)
        access.adopt(token)
        bypass_web_proxies()  # before the agent's module can make a client
        share_default_certificates()
        crew = packed.unpack()
        assert isinstance(crew.runner, LitAgentRunner)
        self._store, self._runner = store, crew.runner
        self._runner.init(resolve_agent(crew.agent), hooks=crew.hooks)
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

        self._pulse.progress = progress
        return ray.get_runtime_context().get_node_id()

    async def work(self, proxies: dict[str, str]) -> tuple[Report, dict[str, Trajectory]]:
        """Returns in a moment, and goes on until the queue is empty. `proxies` maps the run's URL to this node's.

        Trajectories are returned, not `put`: the caller then owns them, and they outlive this process.
        """
        self._runner.nearer_urls = proxies
        work = self._work = self._work or asyncio.create_task(self._runner.run_queue(self._finished.append))
        await asyncio.wait([work], timeout=_REPORT_EVERY_S)
        if work.done():
            self._work = None
            work.result()
            if self._finished:
                return_free_memory()
        training = [rollout.rollout_id for rollout in self._finished if rollout.mode == "train"]
        report = self._work is not None, self._runner.jobs.stuck, len(self._finished), training
        self._finished.clear()
        return report, await self._store.get_trajectories(training) if training else {}

"""Starts a run's actors side by side, each in its place."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from agl_ray.runs.console import RunConsole
from agl_ray.store import LightningStore, LightningStoreClient
from agl_ray.training.backends.base import Plan
from agl_ray.training.backends.ray.context import ActorContext, FileServerActor
from agl_ray.training.backends.ray.errors import as_run_error
from agl_ray.training.backends.ray.learner import LearnerActor, Learners
from agl_ray.training.backends.ray.memory import ActorMemory, MemoryActor
from agl_ray.training.backends.ray.pickling import PickledWorkerSpec
from agl_ray.training.backends.ray.placement import DRIVER_BUNDLE, LIGHT_CPU, MODEL_CPU, Layout, PlacementGroups
from agl_ray.training.backends.ray.proxy import Proxies, ProxyActor
from agl_ray.training.backends.ray.runtime_env import uploaded, without_secrets
from agl_ray.training.backends.ray.store import ActorStore, StoreActor
from agl_ray.training.backends.ray.watchdog import Deaths
from agl_ray.training.backends.ray.workers import RolloutWorkers, WorkerActor
from agl_ray.types.training import Metrics
from agl_ray.utils import access
from agl_ray.utils.access import LOOPBACK

_LASTING = {"max_restarts": -1, "max_task_retries": -1}  # the watchdog sets the limit


class Components:
    def __init__(
        self,
        plan: Plan,
        context: ActorContext,
        layout: Layout,
        groups: PlacementGroups,
        deaths: Deaths,
        console: RunConsole,
        alone: bool,
    ) -> None:
        """`alone` if the cluster is the run's own, and so will never have another node."""
        self.groups, self._plan, self._context, self._layout = groups, plan, context, layout
        config, self._token = plan.config, access.token()
        self.environment, self._secrets = without_secrets(uploaded(config.rollout.runtime_env))
        several_nodes = sum(node["Alive"] for node in ray.nodes()) > 1
        self._named: dict[str, Any] = {}
        if not alone:
            self._start_named("depot", FileServerActor, context, max_concurrency=8)
        self._actors_store: LightningStore = ActorStore(context.name_of("store"))
        self.store = LightningStoreClient(config.store.url) if config.store.url else self._actors_store
        if config.store.url and not several_nodes:
            self._actors_store = self.store
        else:  # an outside store may be on the driver's loopback
            address = config.store.url or (plan.store_host, config.store.port or 0)
            self._start_named("store", StoreActor, context, address, self._token, num_cpus=LIGHT_CPU)
        self.memory = None
        if config.algorithm.name == "empo2":
            self._start_named("memory", MemoryActor, context, config.tips)
            self.memory = ActorMemory(context.name_of("memory"))
        ranks = config.learner.ranks
        self.learners = Learners(self._start_rank, ranks, layout.sharers(config, ranks), plan.run.checkpoints, deaths)
        self.proxies = Proxies(self._start_proxy, context.driver_node)
        sent = Path((config.rollout.runtime_env or {}).get("working_dir", ""))
        self._worker_spec = plan.worker_spec and replace(
            PickledWorkerSpec.of(plan.worker_spec), sent_folder=sent if sent.is_absolute() else None
        )
        self.workers = RolloutWorkers(
            self._start_worker,
            config.rollout.workers,
            several_nodes,
            self.proxies.nearer_urls,
            self.store,
            deaths,
            console,
        )

    async def ready(self) -> None:
        async def of(name: str) -> None:
            with as_run_error(f"The {name}"):
                await self._named[name].__ray_ready__.remote()

        waits = self.proxies.driver_node_url(), self.workers.ready(), self.learners.call("node")
        await asyncio.gather(*map(of, self._named), *waits)

    async def take_store_times(self) -> Metrics:
        return await self._named["store"].take_times.remote() if "store" in self._named else {}

    def end(self) -> None:
        """Those that Ray would otherwise try to restart for ever, once their placement group has gone."""
        self.proxies.end()
        for actor in self._named.values():
            ray.kill(actor)

    def _start_named(self, name: str, shell: type, *arguments: Any, num_cpus: float = 0, **options: Any) -> None:
        options |= _LASTING | {"name": self._context.name_of(name), "num_cpus": num_cpus}
        self._named[name] = _placed(shell, self._bundle(DRIVER_BUNDLE), **options).remote(*arguments)

    def _start_rank(self, index: int) -> Any:
        gpus = 0.5 if self._layout.shares_gpus else int(self._layout.gpus)
        shell = _placed(LearnerActor, self._bundle(DRIVER_BUNDLE + 1 + index), num_cpus=MODEL_CPU, num_gpus=gpus)
        return shell.remote(self._context, self._plan.config, index, self._actors_store)

    def _start_proxy(self, index: int, node: str) -> Any:
        settings = self._plan.proxy
        if node == self._context.driver_node:
            shell = _placed(ProxyActor, self._bundle(DRIVER_BUNDLE), num_cpus=LIGHT_CPU, **_LASTING)
        else:
            settings = replace(settings, host=LOOPBACK, port=0)
            shell = _placed(ProxyActor, NodeAffinitySchedulingStrategy(node, soft=False), num_cpus=0, **_LASTING)
        config = self._plan.config
        return shell.remote(self._context, index, config, settings, self._actors_store, self.memory, self._token)

    def _start_worker(self, index: int, worker_id: str, on_driver_node: bool) -> Any:
        assert self.groups.workers
        place = (
            self._bundle(DRIVER_BUNDLE)
            if on_driver_node
            else PlacementGroupSchedulingStrategy(self.groups.workers, index)
        )
        shell = _placed(WorkerActor, place, num_cpus=0 if on_driver_node else LIGHT_CPU, runtime_env=self.environment)
        return shell.remote(
            self._context, index, worker_id, self._worker_spec, self._actors_store, self._token, self._secrets
        )

    def _bundle(self, index: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.groups.main, index)


def _placed(shell: type, strategy: Any, **options: Any) -> Any:
    return ray.remote(scheduling_strategy=strategy, **options)(shell)

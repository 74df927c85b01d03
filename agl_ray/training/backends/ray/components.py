"""Starts a run's actors side by side, each in its place."""

from collections.abc import Awaitable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from agl_ray.store import LightningStore, LightningStoreClient
from agl_ray.training.backends.ray.context import ActorContext, FileServerActor
from agl_ray.training.backends.ray.learner import LearnerActor, Learners
from agl_ray.training.backends.ray.memory import ActorMemory, MemoryActor
from agl_ray.training.backends.ray.placement import DRIVER_BUNDLE, LIGHT_CPU, MODEL_CPU, Layout, PlacementGroups
from agl_ray.training.backends.ray.proxy import Proxies, ProxyActor
from agl_ray.training.backends.ray.store import ActorStore, StoreActor
from agl_ray.training.backends.ray.user_code import PickledByValue, PickledWorkerSpec, uploaded, without_secrets
from agl_ray.training.backends.ray.watchdog import Deaths, as_run_error
from agl_ray.training.backends.ray.workers import RolloutWorkers, WorkerActor
from agl_ray.training.spec import RunSpec
from agl_ray.types.training import Metrics
from agl_ray.utils import access
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.heap import huge_page_variables

_RESTARTED_BY_RAY = {"max_restarts": -1, "max_task_retries": -1}  # the watchdog sets the limit


class Components:
    """Starts a run's actors, and holds their handles."""

    def __init__(self, spec: RunSpec) -> None:
        """Pickles users' code for the actors, so that a failure shows before Ray starts."""
        self._spec, self._config, self._token = spec, spec.config.shared(), access.token()
        sent_folder = Path((spec.config.rollout.runtime_env or {}).get("working_dir", ""))
        self._worker = PickledWorkerSpec.of(spec.worker, sent_folder) if spec.worker and spec.samples else None
        self._objective = PickledByValue(spec.objective, spec.user_modules)
        self._memory = PickledByValue(spec.memory, spec.user_modules)
        self._named: dict[str, Any] = {}

    def start(
        self, context: ActorContext, layout: Layout, groups: PlacementGroups, deaths: Deaths, alone: bool
    ) -> None:
        """`alone` if the cluster is the run's own, and so will never have another node."""
        config, self.groups, self._context, self._layout = self._config, groups, context, layout
        self.environment, self._secrets = without_secrets(uploaded(config.rollout.runtime_env))
        several_nodes = sum(node["Alive"] for node in ray.nodes()) > 1
        if not alone:
            self._start_named("file_server", FileServerActor, max_concurrency=8)
        self._actors_store: LightningStore = ActorStore(context.name_of("store"))
        self.store = LightningStoreClient(config.store.url) if config.store.url else self._actors_store
        if config.store.url and not several_nodes:
            self._actors_store = self.store
        else:  # an outside store may be on the driver's loopback
            address = config.store.url or (self._spec.store_host, config.store.port or 0)
            self._start_named("store", StoreActor, address, self._token, num_cpus=LIGHT_CPU)
        self.memory = None
        if self._spec.memory:
            self._start_named("memory", MemoryActor, self._memory)
            self.memory = ActorMemory(context)
        sharers = layout.sharers(config, config.learner.ranks)
        self.learners = Learners(self._start_rank, config.learner.ranks, sharers, context.run.checkpoints, deaths)
        self.proxies = Proxies(self._start_proxy, context.driver_node)
        if layout.samples:
            self.proxies.start()
        count = config.rollout.workers if layout.samples else 0
        self.workers = RolloutWorkers(self._start_worker, count, several_nodes, self.proxies, self.store, deaths)

    def ready(self) -> dict[str, Awaitable[Any]]:
        """By name, what to await until each is up. The learner starts when it is first called."""

        async def of(name: str) -> None:
            with as_run_error(f"The {name}"):
                await self._named[name].__ray_ready__.remote()

        named: dict[str, Awaitable[Any]] = {name: of(name) for name in self._named}
        if self._layout.samples:
            named |= {"proxy": self.proxies.driver_node_url(), "workers": self.workers.ready()}
        return named

    async def take_store_times(self) -> Metrics:
        return await self._named["store"].take_times.remote() if "store" in self._named else {}

    def end(self) -> None:
        """Kills the actors that Ray would otherwise try to restart for ever, once their placement group has gone."""
        self.proxies.end()
        for actor in self._named.values():
            ray.kill(actor)

    def _start_named(self, name: str, actor_class: type, *arguments: Any, num_cpus: float = 0, **options: Any) -> None:
        options |= _RESTARTED_BY_RAY | {"name": self._context.name_of(name), "num_cpus": num_cpus}
        self._named[name] = self._start(actor_class, self._bundle(DRIVER_BUNDLE), arguments, **options)

    def _start_rank(self, index: int) -> Any:
        place, gpus = (
            self._bundle(DRIVER_BUNDLE + 1 + index),
            0.5 if self._layout.shares_gpus else int(self._layout.gpus),
        )
        arguments = self._config, self._objective, index, self._actors_store
        return self._start(
            LearnerActor,
            place,
            arguments,
            num_cpus=MODEL_CPU,
            num_gpus=gpus,
            runtime_env={"env_vars": huge_page_variables()},
        )

    def _start_proxy(self, index: int, node: str) -> Any:
        settings = self._spec.proxy
        place: Any = self._bundle(DRIVER_BUNDLE)
        cpus = LIGHT_CPU
        if node != self._context.driver_node:
            settings, place = replace(settings, host=LOOPBACK, port=0), NodeAffinitySchedulingStrategy(node, soft=False)
            cpus = 0
        arguments = index, self._config, settings, self._actors_store, self._memory, self._token
        return self._start(ProxyActor, place, arguments, num_cpus=cpus, **_RESTARTED_BY_RAY)

    def _start_worker(self, index: int, worker_id: str, on_driver_node: bool) -> Any:
        assert self.groups.workers
        place, cpus = PlacementGroupSchedulingStrategy(self.groups.workers, index), LIGHT_CPU
        if on_driver_node:
            place, cpus = self._bundle(DRIVER_BUNDLE), 0
        arguments = index, worker_id, self._worker, self._actors_store, self._token, self._secrets
        return self._start(WorkerActor, place, arguments, num_cpus=cpus, runtime_env=self.environment)

    def _start(self, actor_class: type, place: Any, arguments: tuple[Any, ...], **options: Any) -> Any:
        remote: Any = ray.remote(scheduling_strategy=place, **options)(actor_class)
        return remote.remote(self._context, *arguments)

    def _bundle(self, index: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.groups.main, index)

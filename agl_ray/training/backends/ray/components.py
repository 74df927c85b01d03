"""Starts a run's actors side by side, each in its place."""

from collections.abc import Awaitable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from agl_ray.config import Config
from agl_ray.runs.console import RunConsole
from agl_ray.store import LightningStore, LightningStoreClient
from agl_ray.training.backends.ray.context import ActorContext, FileServerActor
from agl_ray.training.backends.ray.errors import as_run_error
from agl_ray.training.backends.ray.learner import LearnerActor, Learners
from agl_ray.training.backends.ray.memory import ActorMemory, MemoryActor
from agl_ray.training.backends.ray.pickling import PickledByValue, PickledWorkerSpec
from agl_ray.training.backends.ray.placement import DRIVER_BUNDLE, LIGHT_CPU, MODEL_CPU, Layout, PlacementGroups
from agl_ray.training.backends.ray.proxy import Proxies, ProxyActor
from agl_ray.training.backends.ray.runtime_env import uploaded, without_secrets
from agl_ray.training.backends.ray.store import ActorStore, StoreActor
from agl_ray.training.backends.ray.watchdog import Deaths
from agl_ray.training.backends.ray.workers import RolloutWorkers, WorkerActor
from agl_ray.training.spec import RunSpec
from agl_ray.types.training import Metrics
from agl_ray.utils import access
from agl_ray.utils.access import LOOPBACK

_RESTARTED_BY_RAY = {"max_restarts": -1, "max_task_retries": -1}  # the watchdog sets the limit


@dataclass(frozen=True)
class SentToActors:
    """What the actors get of a run's description. It is pickled before Ray starts, so that a failure shows at once."""

    config: Config
    worker: PickledWorkerSpec | None
    objective: PickledByValue
    memory: PickledByValue

    @classmethod
    def of(cls, spec: RunSpec) -> "SentToActors":
        folder = Path((spec.config.rollout.runtime_env or {}).get("working_dir", ""))
        worker = PickledWorkerSpec.of(spec.worker) if spec.worker else None
        if worker and folder.is_absolute():
            worker = replace(worker, sent_folder=folder)
        return cls(
            spec.config.shared(),
            worker,
            *(PickledByValue(each, spec.user_modules) for each in (spec.objective, spec.memory)),
        )


class Components:
    """The handles of a run's actors."""

    def __init__(
        self,
        spec: RunSpec,
        sent: SentToActors,
        context: ActorContext,
        layout: Layout,
        groups: PlacementGroups,
        deaths: Deaths,
        console: RunConsole,
        alone: bool,
    ) -> None:
        """`alone` if the cluster is the run's own, and so will never have another node."""
        self.groups, self._spec, self._sent, self._context, self._layout = groups, spec, sent, context, layout
        config, self._token = spec.config, access.token()
        self.environment, self._secrets = without_secrets(uploaded(config.rollout.runtime_env))
        several_nodes = sum(node["Alive"] for node in ray.nodes()) > 1
        self._named: dict[str, Any] = {}
        if not alone:
            self._start_named("file_server", FileServerActor, context, max_concurrency=8)
        self._actors_store: LightningStore = ActorStore(context.name_of("store"))
        self.store = LightningStoreClient(config.store.url) if config.store.url else self._actors_store
        if config.store.url and not several_nodes:
            self._actors_store = self.store
        else:  # an outside store may be on the driver's loopback
            address = config.store.url or (spec.store_host, config.store.port or 0)
            self._start_named("store", StoreActor, context, address, self._token, num_cpus=LIGHT_CPU)
        self.memory = None
        if spec.memory:
            self._start_named("memory", MemoryActor, context, sent.memory)
            self.memory = ActorMemory(context.name_of("memory"))
        ranks = config.learner.ranks
        self.learners = Learners(
            self._start_rank, ranks, layout.sharers(config, ranks), context.run.checkpoints, deaths
        )
        self.proxies = Proxies(self._start_proxy, context.driver_node)
        self.workers = RolloutWorkers(
            self._start_worker,
            config.rollout.workers,
            several_nodes,
            self.proxies.nearer_urls,
            self.store,
            deaths,
            console,
        )

    def ready(self) -> dict[str, Awaitable[Any]]:
        """By name, what to await until each is up."""

        async def of(name: str) -> None:
            with as_run_error(f"The {name}"):
                await self._named[name].__ray_ready__.remote()

        others = {
            "proxy": self.proxies.driver_node_url(),
            "workers": self.workers.ready(),
            "learner": self.learners.call("node"),
        }
        return {**{name: of(name) for name in self._named}, **others}

    async def take_store_times(self) -> Metrics:
        return await self._named["store"].take_times.remote() if "store" in self._named else {}

    def end(self) -> None:
        """Kills the actors that Ray would otherwise try to restart for ever, once their placement group has gone."""
        self.proxies.end()
        for actor in self._named.values():
            ray.kill(actor)

    def _start_named(self, name: str, actor_class: type, *arguments: Any, num_cpus: float = 0, **options: Any) -> None:
        options |= _RESTARTED_BY_RAY | {"name": self._context.name_of(name), "num_cpus": num_cpus}
        self._named[name] = _placed(actor_class, self._bundle(DRIVER_BUNDLE), **options).remote(*arguments)

    def _start_rank(self, index: int) -> Any:
        gpus = 0.5 if self._layout.shares_gpus else int(self._layout.gpus)
        actor_class = _placed(LearnerActor, self._bundle(DRIVER_BUNDLE + 1 + index), num_cpus=MODEL_CPU, num_gpus=gpus)
        return actor_class.remote(self._context, self._sent.config, self._sent.objective, index, self._actors_store)

    def _start_proxy(self, index: int, node: str) -> Any:
        settings = self._spec.proxy
        if node == self._context.driver_node:
            actor_class = _placed(ProxyActor, self._bundle(DRIVER_BUNDLE), num_cpus=LIGHT_CPU, **_RESTARTED_BY_RAY)
        else:
            settings = replace(settings, host=LOOPBACK, port=0)
            actor_class = _placed(
                ProxyActor, NodeAffinitySchedulingStrategy(node, soft=False), num_cpus=0, **_RESTARTED_BY_RAY
            )
        arguments = self._sent.config, settings, self._actors_store, self._sent.memory, self._token
        return actor_class.remote(self._context, index, *arguments)

    def _start_worker(self, index: int, worker_id: str, on_driver_node: bool) -> Any:
        assert self.groups.workers
        place = (
            self._bundle(DRIVER_BUNDLE)
            if on_driver_node
            else PlacementGroupSchedulingStrategy(self.groups.workers, index)
        )
        actor_class = _placed(
            WorkerActor, place, num_cpus=0 if on_driver_node else LIGHT_CPU, runtime_env=self.environment
        )
        return actor_class.remote(
            self._context, index, worker_id, self._sent.worker, self._actors_store, self._token, self._secrets
        )

    def _bundle(self, index: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.groups.main, index)


def _placed(actor_class: type, strategy: Any, **options: Any) -> Any:
    return ray.remote(scheduling_strategy=strategy, **options)(actor_class)

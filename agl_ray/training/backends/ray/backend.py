"""The Ray backend: starts the components, and carries out the loop's requests on them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.util.metrics import Gauge

from agl_ray.llm_proxy.policy_endpoint import policy_resource
from agl_ray.model.files import model_folder, refuse_quantised
from agl_ray.runner import LitAgentRunner
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from agl_ray.store import LightningStore
from agl_ray.training.backend import MemoryHandle
from agl_ray.training.backends.ray.components import Components
from agl_ray.training.backends.ray.context import ActorContext
from agl_ray.training.backends.ray.placement import check_engine, fit_to_cluster, release, reserve
from agl_ray.training.backends.ray.publisher import Publisher
from agl_ray.training.backends.ray.sampler import Sampler, serve_starting
from agl_ray.training.backends.ray.session import ray_session
from agl_ray.training.backends.ray.size_check import check_size
from agl_ray.training.backends.ray.user_code import check_runtime_env, keep_uploaded
from agl_ray.training.backends.ray.watchdog import Deaths, Watchdog, as_run_error, on_node
from agl_ray.training.rl.updates import Update, advantages_in
from agl_ray.training.spec import RunSpec
from agl_ray.types import InputError
from agl_ray.types.training import Metrics
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.http import url_of

_SAVE_CHECK_S = 0.1


def _clear_nodes(context: ActorContext) -> None:
    async def clear() -> None:
        others = {node["NodeID"] for node in ray.nodes() if node["Alive"]} - {context.driver_node}
        await asyncio.gather(*(on_node(node, ActorContext.clear_node, context) for node in others))

    run_coroutine(clear())


class RayBackend:
    """Store, proxy, workers and learner are actors in placement groups, and the sampler is a Serve app."""

    store: LightningStore
    memory: MemoryHandle | None

    def __init__(self, spec: RunSpec, run: RunFolder) -> None:
        """Refuses what it can before Ray starts. The weights are fetched last."""
        self._spec, self._config, self._run = spec, spec.config, run
        if spec.samples:
            check_engine(self._config)
        check_runtime_env(self._config.rollout.runtime_env or {})
        if spec.worker and not isinstance(spec.worker.runner, LitAgentRunner):
            raise InputError("runner: training on Ray needs a LitAgentRunner. Start any other as an outside runner.")
        self._components = Components(spec)
        refuse_quantised(self._config.model.name)
        check_size(spec, run)
        model_folder(self._config.model.name)

    @contextmanager
    def started(self, console: RunConsole) -> Iterator[None]:
        """Everything that is started here ends here: the actors go with their placement groups."""
        config, self._console, self._began = self._config, console, time.monotonic()
        with ExitStack() as stack:
            stack.enter_context(as_run_error("A component of the run"))
            console.activity("starting Ray")
            own_cluster = stack.enter_context(ray_session())
            export_to_prometheus(self._run)
            assert self._spec.objective
            teacher = config.teacher.name if "teacher" in self._spec.objective.roles(config) else None
            context = ActorContext.of(self._run, config.model.name, teacher)
            stack.enter_context(context.marking_checkpoints())
            self._sampler = Sampler(context, config.sampler.replicas)
            stack.callback(self._sampler.close)
            if not own_cluster:
                self._sampler.delete()  # what a killed driver left would hold resources
                release(context.tag)
                _clear_nodes(context)
                stack.callback(_clear_nodes, context)
            self._layout = fit_to_cluster(config, self._spec.samples)
            console.say(self._layout.describe(config))
            groups = stack.enter_context(reserve(config, self._layout, f"{context.tag}-{context.launch}"))
            if self._layout.samples:
                stack.enter_context(serve_starting())
            self._deaths = Deaths(self._run, console)
            self._components.start(context, self._layout, groups, self._deaths, own_cluster)
            self.store, self.memory = self._components.store, self._components.memory
            self._learners, self._workers = self._components.learners, self._components.workers
            self._publisher = Publisher(config, self._layout, self._run, self.store, self._learners, self._sampler)
            stack.callback(self._components.end)
            if not own_cluster:
                stack.callback(self._sampler.delete)  # a Serve app outlives its job
            stack.callback(console.activity, "stopping")
            yield

    async def supervise(self, training: Callable[[], Awaitable[None]], on_up: Callable[[], None]) -> None:
        can_train = asyncio.Event()

        async def start_and_train() -> None:
            await self._start()
            can_train.set()
            await training()

        async def keep_learner_running() -> None:
            await self._start_learner()
            await can_train.wait()
            on_up()
            if not self._layout.shares_gpus:  # there it can come back only in its own turn
                await self._learners.keep_running()

        watchdog = Watchdog(self._run, self._config.run, self._deaths, self._console)
        watchers = [
            watchdog.watch(),
            self._workers.keep_running(),
            keep_learner_running(),
            self._publisher.keep_replicas_current(),
            keep_uploaded(self._components.environment),
        ]
        main, *others = map(asyncio.ensure_future, [start_and_train(), *watchers])
        try:
            for next_to_end in asyncio.as_completed([main, *others]):
                await next_to_end
                if main.done():
                    return main.result()
        finally:
            for task in (main, *others):
                task.cancel()
            await asyncio.gather(main, *others, return_exceptions=True)

    async def _start(self) -> None:
        """Returns when the loop can begin. That needs the learner only if nothing is sampled, or to resume."""
        if not self._layout.samples:
            await self._wait_until_up({**self._components.ready(), "learner": self._learners.ready()})
            return await self.publish(self._run.checkpoints.newest_step())
        await self._start_with_sampler()
        for notices in await self._tell_replicas("notices"):
            self._show(notices)

    async def _start_learner(self) -> None:
        """The first rollouts do not need it. So it lets the small actors go first, and starts beside the sampler."""
        if self._layout.samples and not self._run.checkpoints.newest_step():
            await asyncio.gather(*self._components.ready().values())
        await self._learners.ready()
        self._show(self._learners.notices)

    def _show(self, notices: Sequence[str]) -> None:
        for notice in notices:
            self._console.warn_once(notice, notice)

    async def _start_with_sampler(self) -> None:
        if self._layout.shares_gpus:  # the sampler measures the free memory as it starts
            await self._learners.call("offload")
        components: dict[str, Awaitable[Any]] = {
            "sampler": self._sampler.deploy(self._spec, self._layout, self._components.groups.main)
        }
        if resumed_at := self._run.checkpoints.newest_step():
            components["learner"] = self._learners.ready()
        await self._wait_until_up(components | self._components.ready())
        llm = policy_resource(self._config, await self._components.proxies.driver_node_url())
        await self.store.update_resources(self._run.id, {"main_llm": llm} | self._spec.resources)
        if resumed_at:
            await self._publisher.begin_learners_turn(may_update=True)
            self._publisher.is_updated = True
        await self.publish(resumed_at)

    async def _tell_replicas(self, method: str) -> list[Any]:
        return await self._sampler.tell_all(method) if self._layout.samples else []

    async def _wait_until_up(self, components: Mapping[str, Awaitable[Any]]) -> None:
        pending = {asyncio.ensure_future(ready): name for name, ready in components.items()}
        while pending:
            self._console.starting(list(pending.values()), time.monotonic() - self._began)
            done, _ = await asyncio.wait(pending, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)  # raises the error of one that could not start
            pending = {task: name for task, name in pending.items() if task not in done}

    async def roll_out(self) -> None:
        await self._workers.roll_out()

    async def take_times(self) -> Metrics:
        replicas, store = await asyncio.gather(self._tell_replicas("take_times"), self._components.take_store_times())
        return max(replicas, key=lambda times: times["time/sampler_s"], default={}) | store

    async def learn(self, updates: Sequence[Update]) -> Metrics:
        wanted = {rollout_id for update in updates for rollout_id in update}
        batches = await self._workers.take_batches(wanted, self._config.train.max_staleness)
        await self._publisher.begin_learners_turn(may_update=self._may_update(updates))
        metrics = await self._learners.step(batches, updates, self._publisher.version)
        self._publisher.is_updated = bool(metrics["train/updated"])
        return metrics | self._deaths.end_step()

    def _may_update(self, updates: Sequence[Update]) -> bool:
        """If not, the replicas keep their weights, and nothing has to be sent."""
        objective, critic = self._spec.objective, self._config.critic
        assert objective
        if objective.critic and self._publisher.version < critic.warmup_steps:
            return False
        advantages = advantages_in(updates, is_per_token=False).values()
        return any(objective.computes_every_rollout or any(each) for each in advantages)

    async def save(self, folder: Path) -> None:
        await self._publisher.begin_learners_turn(may_update=False)
        await self._learners.start_saving(folder)
        if self._components.memory:
            await self._components.memory.save(folder)

    async def saved(self) -> None:
        while not await self._learners.has_saved():
            if not self._learners.is_up:
                await self._publisher.revive_learner()
            await asyncio.sleep(_SAVE_CHECK_S)

    async def publish(self, version: int) -> None:
        await self._publisher.publish(version)


def export_to_prometheus(run: RunFolder) -> None:
    """A metric's key is a label, since the names of reward parts are the user's."""
    gauge = Gauge("agl_metric", "The newest value of each key of an agl-ray run's metrics.", ("run", "key"))

    def publish(step: int, metrics: Metrics) -> None:
        for key, value in (metrics | {"step": run.steps[-1]["step"]}).items():
            gauge.set(value, {"run": run.path.name, "key": key})

    run.listeners.append(publish)
    here = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    run.register("metrics", 0, f"{url_of(here['NodeManagerAddress'], here['MetricsExportPort'])}/metrics")

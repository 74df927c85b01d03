"""The Ray backend: starts the parts, and carries out the loop's requests on them."""

import asyncio
import functools
import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray.util.metrics import Gauge

from agl_ray.llm_proxy.policy_endpoint import policy_resource
from agl_ray.model.files import has_weights, model_folder
from agl_ray.runner import LitAgentRunner
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from agl_ray.training.backends.base import Plan
from agl_ray.training.backends.ray.components import Components
from agl_ray.training.backends.ray.context import ActorContext
from agl_ray.training.backends.ray.errors import as_run_error
from agl_ray.training.backends.ray.pickling import PickledWorkerSpec
from agl_ray.training.backends.ray.placement import Layout, check_engine, fit_to_cluster, release, reserve
from agl_ray.training.backends.ray.runtime_env import check_runtime_env, keep_uploaded
from agl_ray.training.backends.ray.sampler import LEARNER_HAS_GPU, Sampler
from agl_ray.training.backends.ray.session import joins_a_cluster, ray_session
from agl_ray.training.backends.ray.watchdog import Deaths, Watchdog, on_node
from agl_ray.training.rl.updates import Update
from agl_ray.types import InputError
from agl_ray.types.calls import Weights
from agl_ray.types.training import Metrics
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.http import url_of


@contextmanager
def ray_backend(plan: Plan, console: RunConsole) -> Iterator["RayBackend"]:
    """Everything that is started here ends here: the actors go with their placement groups."""
    config = plan.config
    with ExitStack() as stack:
        stack.enter_context(as_run_error("A part of the run"))
        console.activity("starting Ray")
        own_cluster = stack.enter_context(ray_session())
        export_to_prometheus(plan.run)
        context = ActorContext.of(plan.run, config.model.name)
        sampler = Sampler(context, config.sampler.replicas)
        stack.callback(sampler.close)
        if not own_cluster:
            sampler.delete()  # what a killed driver left would hold resources
            release(context.tag)
            _clear_nodes(context)
            stack.callback(_clear_nodes, context)
        layout = fit_to_cluster(config)
        console.say(f"{layout.describe(config)} Loading it can take a minute or two.")
        console.activity("loading the model")
        groups = stack.enter_context(reserve(config, layout, f"{context.tag}-{context.launch}"))
        deaths = Deaths(plan.run, console)
        parts = Components(plan, context, layout, groups, deaths, console, own_cluster)
        stack.callback(parts.end)
        if not own_cluster:
            stack.callback(sampler.delete)  # a Serve app outlives its job
        stack.callback(console.activity, "stopping")
        yield RayBackend(plan, layout, parts, sampler, deaths, console)


def _clear_nodes(context: ActorContext) -> None:
    async def clear() -> None:
        others = {node["NodeID"] for node in ray.nodes() if node["Alive"]} - {context.driver_node}
        await asyncio.gather(*(on_node(node, ActorContext.clear_node, context) for node in others))

    run_coroutine(clear())


class RayBackend:
    def __init__(
        self, plan: Plan, layout: Layout, parts: Components, sampler: Sampler, deaths: Deaths, console: RunConsole
    ) -> None:
        self.store, self.memory = parts.store, parts.memory
        self._plan, self._config, self._run, self._layout = plan, plan.config, plan.run, layout
        self._parts, self._learners, self._workers, self._sampler = parts, parts.learners, parts.workers, sampler
        self._deaths, self._console = deaths, console
        self._updated, self._version = False, 0
        self._served: list[str | None] = [None]  # the paths of the weights that have been published, oldest first

    async def supervise(self, training: Callable[[], Awaitable[None]]) -> None:
        async def start_and_train() -> None:
            await self._start()
            await training()

        watchers = [Watchdog(self._run, self._config.run, self._deaths, self._console).watch(), self._workers.tend()]
        watchers.append(keep_uploaded(self._parts.environment))
        if not self._layout.shares_gpus:  # there it can come back only in its own turn
            watchers.append(self._learners.tend())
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
        if self._layout.shares_gpus:  # the sampler measures the free memory as it starts
            await self._learners.call("offload")
        deployed = self._sampler.deploy(self._plan, self._layout, self._parts.groups.main)
        await asyncio.gather(deployed, self._parts.ready())
        llm = policy_resource(self._config, await self._parts.proxies.driver_node_url())
        await self.store.update_resources(self._run.id, {"main_llm": llm} | self._plan.resources)
        if resumed_at := self._run.checkpoints.newest_step():
            await self._hand_device_to_learner()
            self._updated = True
        await self.publish(resumed_at)
        for notices in [self._learners.notices, *await self._sampler.tell_all("notices")]:
            for notice in notices:
                self._console.warn_once(notice, notice)

    async def roll_out(self) -> None:
        await self._workers.roll_out()

    async def take_times(self) -> Metrics:
        replicas, store = await asyncio.gather(self._sampler.tell_all("take_times"), self._parts.take_store_times())
        return max(replicas, key=lambda times: times["time/sampler_s"], default={}) | store

    async def learn(self, updates: Sequence[Update]) -> Metrics:
        wanted = {rollout_id for update in updates for rollout_id in update}
        batches = await self._workers.take_batches(wanted, self._config.train.max_staleness)
        await self._hand_device_to_learner()
        metrics = await self._learners.step(batches, updates, self._version)
        self._updated = bool(metrics["train/updated"])
        return metrics | self._deaths.end_step()

    async def save(self, folder: Path) -> None:
        await self._hand_device_to_learner()
        await self._learners.write("save", folder)
        if self.memory:
            await self.memory.save(folder)

    async def publish(self, version: int) -> None:
        if self._updated:
            self._served.append(str(folder := self._run.scratch / f"weights-{version}"))
            await self._learners.write("export", folder)
        if self._layout.shares_gpus:
            await self._learners.call("offload")
            (self._run.scratch / LEARNER_HAS_GPU).unlink(missing_ok=True)
        weights, self._version = Weights(version, self._served[-1]), version
        if self._updated and self._config.sampler.weight_transfer == "nccl":
            await self._broadcast(weights)
        await self.store.publish_weights(self._run.id, weights)
        await self._sampler.tell_all("serve", weights)
        # The ones before stay for a request that was already on its way to a restarted replica.
        kept = 2 + self._config.train.max_staleness
        for path in filter(None, self._served[:-kept]):
            shutil.rmtree(path, ignore_errors=True)
        del self._served[:-kept]

    async def _broadcast(self, weights: Weights) -> None:
        """A replica that this misses loads the files, as it does after a restart."""
        assert weights.path
        live = len(await self._sampler.tell_all("sleep"))  # so that no member waits for a long reply to end
        receivers = live * self._config.sampler.tensor_parallel
        receive = functools.partial(self._sampler.tell_all, "serve", weights)
        if failure := await self._learners.broadcast(
            Path(weights.path), receivers, self._config.run.silence_s, receive
        ):
            self._console.warn_once(
                f"broadcast {weights.version}",
                f"The weights of step {weights.version} go as files, since their broadcast failed: "
                f"{failure.splitlines()[-1]}",
            )

    async def _hand_device_to_learner(self) -> None:
        held = self._run.scratch / LEARNER_HAS_GPU
        if self._layout.takes_turns and not held.exists():
            await self._sampler.tell_all("sleep")
        if self._layout.shares_gpus:
            held.touch()
            await self._learners.call("onload")


def check_before_ray(plan: Plan) -> None:
    check_engine(plan.config)
    check_runtime_env(plan.config.rollout.runtime_env or {})
    if plan.worker_spec:
        if not isinstance(plan.worker_spec.runner, LitAgentRunner):
            raise InputError("runner: training on Ray needs a LitAgentRunner. Start any other as an outside runner.")
        PickledWorkerSpec.of(plan.worker_spec)
    folder = model_folder(plan.config.model.name, weights=False)
    if not has_weights(folder) and _is_one_machine():
        from agl_ray.model.size import check_fits

        check_fits(folder, plan.config)
    if plan.config.algorithm.name == "empo2":
        model_folder(plan.config.tips.encoder, key="tips.encoder")
    model_folder(plan.config.model.name)


def _is_one_machine() -> bool:
    if not joins_a_cluster():
        return True
    with ray_session():
        return sum(node["Alive"] for node in ray.nodes()) == 1


def export_to_prometheus(run: RunFolder) -> None:
    """A metric's key is a label, since the names of reward parts are the user's."""
    gauge = Gauge("agl_metric", "The newest value of each key of an agl-ray run's metrics.", ("run", "key"))

    def publish(step: int, metrics: Metrics) -> None:
        for key, value in (metrics | {"step": run.steps[-1]["step"]}).items():
            gauge.set(value, {"run": run.path.name, "key": key})

    run.listeners.append(publish)
    here = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    run.register("metrics", 0, f"{url_of(here['NodeManagerAddress'], here['MetricsExportPort'])}/metrics")

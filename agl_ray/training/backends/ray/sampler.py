"""The sampler as a Ray Serve app: its replicas, and the handle by which proxy and driver reach them."""

import asyncio
import functools
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.schema import ApplicationStatus
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from agl_ray.runs.folder import RunFolder
from agl_ray.training.backends.ray import private_api
from agl_ray.training.backends.ray.actor_process import take_cores
from agl_ray.training.backends.ray.context import ActorContext, Heartbeat
from agl_ray.training.backends.ray.placement import MODEL_CPU, Layout, bundles_of_replica
from agl_ray.training.backends.ray.sampler_calls import (
    BatchForwarder,
    BatchReceiver,
    CallBatcher,
    ReplicaRouter,
    Request,
    Sampled,
)
from agl_ray.training.sampler import EngineSettings, start_replica
from agl_ray.training.sampler.resuming import ResumableStream
from agl_ray.types import RunError
from agl_ray.types.calls import Channel, Ids, OnTokens, Receiver, Reply, Sampling, Weights
from agl_ray.types.training import Metrics
from agl_ray.utils.heap import return_free_memory
from agl_ray.utils.imports import collector_paused, lasting_objects

if TYPE_CHECKING:  # replicas import this module, and need little of what that one imports
    from agl_ray.training.spec import RunSpec

# Files in the run's scratch folder.
LEARNER_HAS_GPU = "learner-has-gpu"
WEIGHTS_WANTED = "weights-wanted"
MAX_IN_FLIGHT = 4096  # Serve's default of 5 would starve the batch
_ORPHAN_CHECK_S = 3
_DEPLOYMENT = "sampler"
_TRIES = 10
_SERVE_LOCK = threading.Lock()  # two runs of one process must not both start Serve


class EngineReplica(BatchReceiver):
    """A replica in the process that runs its engine."""

    def __init__(
        self,
        context: ActorContext,
        settings: EngineSettings,
        sharers: int,
        group: PlacementGroup,
        index: int | None = None,
        gpus: Sequence[str] = (),
    ) -> None:
        """`index` and `gpus` are given if this is not Serve's own process."""
        super().__init__()
        if gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if index is None:
            _leave_with(group)
            private_api.keep_serve_replica_on_loopback()
            index = serve.get_replica_context().rank.rank
        heartbeat = Heartbeat(context, "sampler", index)
        self._name, self._gpus = secrets.token_hex(8), settings.tensor_parallel
        print(f"Starting on the GPUs [{os.environ.get('CUDA_VISIBLE_DEVICES', '')}].", flush=True)
        heartbeat.progress = time.monotonic_ns  # the learner's turn may be long
        while settings.shares_gpu and context.on_driver_node("exists", context.run.scratch / LEARNER_HAS_GPU):
            time.sleep(0.5)
        heartbeat.progress = lambda: "starting"
        context.adopt_model()
        with lasting_objects():
            take_cores(sharers)
        with collector_paused():
            ask = functools.partial(context.on_driver_node, "write", context.run.scratch / WEIGHTS_WANTED, 0, b"")
            self._replica = start_replica(
                settings, lambda path: str(context.fetch(Path(path), 1 + settings.adapters)), ask
            )
        self._answered = self._checks = 0
        heartbeat.progress = lambda: f"busy {self._answered}" if self._replica.is_busy else self._checks

    async def generate(
        self, prompt: Ids, sampling: Sampling, at_least: Weights, on_tokens: OnTokens | None = None
    ) -> Sampled:
        result = await self._replica.generate(prompt, sampling, at_least, on_tokens)
        self._answered += 1
        return result

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self, method)(*arguments)

    async def lacking(self, weights: Weights) -> Receiver | None:
        here = ray.get_runtime_context().get_node_id()
        return Receiver(self._name, here, self._gpus) if self._replica.lacks(weights) else None

    async def receive(self, weights: Weights, names: Sequence[str], channel: Channel) -> str | None:
        """Only the replicas in `names` are expected. Returns what went wrong, which may be another member's death."""
        if self._name not in names:
            return None
        try:
            await self._replica.serve(weights, channel)
        except RuntimeError as error:
            return str(error)
        print(f"Received version {weights.version} by broadcast.", flush=True)
        return None

    async def serve(self, weights: Weights) -> None:
        await self._replica.serve(weights)
        print(f"Serving version {weights.version}, after {self._answered} calls in all.", flush=True)

    async def sleep(self, keep_weights: bool) -> None:
        await self._replica.sleep(keep_weights)
        return_free_memory()

    async def notices(self) -> list[str]:
        return [notice for engine in self._replica.engines for notice in engine.notices]

    async def take_times(self) -> Metrics:
        return self._replica.take_times()

    async def check_health(self) -> None:
        self._checks += 1
        for engine in self._replica.engines:
            engine.check_health()


class SharedGpuReplica(BatchForwarder):
    """A replica on the learner's GPUs. Serve cannot place one in our bundles, so it owns an actor that is there."""

    def __init__(self, context: ActorContext, settings: EngineSettings, sharers: int, group: PlacementGroup) -> None:
        _leave_with(group)
        private_api.keep_serve_replica_on_loopback()
        index = serve.get_replica_context().rank.rank
        bundles = bundles_of_replica(group, index, settings.tensor_parallel)
        places = [PlacementGroupSchedulingStrategy(group, bundle) for bundle in bundles]
        # Ray gives an actor the GPUs of only one bundle, so a split replica asks each of its bundles for its own.
        ask: Any = ray.remote(num_cpus=0, num_gpus=0.25)(_own_gpu)
        gpus = ray.get([ask.options(scheduling_strategy=place).remote() for place in places if len(places) > 1])
        actor: Any = ray.remote(num_cpus=0, num_gpus=0.5, scheduling_strategy=places[0])(EngineReplica)
        # More than Serve lets in, so that there is room for `serve`, which the requests may be waiting for.
        actor = actor.options(max_concurrency=2 * MAX_IN_FLIGHT)
        super().__init__(actor.remote(context, settings, sharers, group, index, gpus))
        ray.get(self._host.check_health.remote())

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self._host.call.remote(method, *arguments)

    async def check_health(self) -> None:
        await self._host.check_health.remote()


def _own_gpu() -> str:
    return str(ray.get_gpu_ids()[0])


def _leave_with(group: PlacementGroup) -> None:
    """A Serve app outlives a driver that is killed, and would hold its GPUs. The placement group does not."""
    app = serve.get_replica_context().app_name

    def watch() -> None:
        while placement_group_table(group).get("state", "REMOVED") != "REMOVED":
            time.sleep(_ORPHAN_CHECK_S)
        private_api.delete_app_without_waiting(app)

    threading.Thread(target=watch, name="agl-orphan", daemon=True).start()


class Sampler:
    """The handle of the Serve app."""

    def __init__(self, context: ActorContext, replicas: int) -> None:
        self._context, self._replicas = context, replicas
        self.name = f"{context.tag}-{context.launch}"
        self._last_outage = 0.0

    def last_outage(self) -> float:
        """The moment of `time.monotonic` at which a call last had to wait for a replica to be replaced."""
        return self._last_outage

    @functools.cached_property
    def _handle(self) -> Any:
        return serve.get_app_handle(self.name)

    @functools.cached_property
    def _batcher(self) -> CallBatcher:
        return CallBatcher(self._handle, self._replicas)

    async def generate(
        self, prompt: Ids, sampling: Sampling, at_least: Weights, replica: int | None, on_tokens: OnTokens | None = None
    ) -> tuple[Reply, int]:
        request = prompt, sampling, at_least
        if on_tokens is None:
            return await self._try_until_answered(request, replica, None)
        stream = ResumableStream(on_tokens)
        _, version = await self._try_until_answered(request, replica, stream)
        reply = stream.reply()
        return reply, reply.versions[0] if reply.versions else version  # a replica that has died may have begun it

    async def _try_until_answered(
        self, request: Request, replica: int | None, stream: ResumableStream | None
    ) -> Sampled:
        on_tokens = stream.add if stream else None
        for _ in range(_TRIES - 1):
            try:
                return await self._batcher.generate(request, replica, on_tokens)
            except (RayActorError, DeploymentUnavailableError):  # the replica died; Serve starts another
                self._last_outage = time.monotonic()
                if stream:
                    stream.start_again()
                await asyncio.sleep(1)
        return await self._batcher.generate(request, replica, on_tokens)

    async def tell_all(self, method: str, *arguments: Any) -> list[Any]:
        """Calls every live replica. One that is missed catches up from the weights named in its next request."""
        results = [each for each in await self._broadcast(method, arguments) if not isinstance(each, RayActorError)]
        if errors := [result for result in results if isinstance(result, BaseException)]:
            raise RunError(f"The sampler failed in `{method}`: {errors[0]}")
        return results

    async def _broadcast(self, method: str, arguments: tuple[Any, ...]) -> list[Any]:
        while True:
            with suppress(DeploymentUnavailableError):  # none is live; Serve starts another
                return await self._handle.broadcast("call", method, *arguments).results_async(return_exceptions=True)
            await asyncio.sleep(1)

    def close(self) -> None:
        """Ends the handle's reports to Serve's controller."""
        if (handle := vars(self).pop("_handle", None)) is not None:
            handle.shutdown()

    def delete(self) -> None:
        """Also the apps of this run's earlier launches."""
        with _SERVE_LOCK:
            for name in serve.status().applications:
                if name.startswith(self._context.tag):
                    serve.delete(name)

    async def deploy(self, spec: "RunSpec", layout: Layout, group: PlacementGroup) -> None:
        """Returns when every replica is up."""
        config, run = spec.config, self._context.run
        gpus = config.sampler.tensor_parallel if layout.gpus and not layout.shares_gpus else 0
        options: dict[str, Any] = {
            "name": _DEPLOYMENT,
            "num_replicas": self._replicas,
            "max_ongoing_requests": MAX_IN_FLIGHT,
            "ray_actor_options": {"num_cpus": MODEL_CPU, "num_gpus": gpus},
            "request_router_config": {"request_router_class": ReplicaRouter},
            "logging_config": {"log_level": "WARNING", "enable_access_log": False},
            "max_constructor_retry_count": 3,
            "health_check_period_s": 2,
            "health_check_timeout_s": 2 * config.run.silence_s,  # the watchdog comes first, and names the cause
            "graceful_shutdown_wait_loop_s": 0.1,
            "graceful_shutdown_timeout_s": 2,
        }
        settings = spec.engine_settings(layout.engine, layout.shares_gpus)
        deployment: Any = serve.deployment(**options)(SharedGpuReplica if layout.shares_gpus else EngineReplica)
        app = deployment.bind(self._context, settings, layout.sharers(config, self._replicas), group)
        await asyncio.to_thread(self._submit, app)
        deadline = time.monotonic() + config.run.stall_s
        while True:
            state = (await asyncio.to_thread(serve.status)).applications.get(self.name)
            if state and state.status == ApplicationStatus.RUNNING:
                return
            if state and state.status == ApplicationStatus.DEPLOY_FAILED:
                why = "\n".join(each.message for each in state.deployments.values()) or state.message
                raise RunError(f"The sampler did not start; see {run.logs}.\n{why}")
            # The watchdog minds a replica once it has a process.
            if time.monotonic() > deadline and (placed := _count_placed(run)) < self._replicas:
                raise RunError(
                    f"Within run.stall_s, the cluster found room for {placed} of sampler.replicas={self._replicas}. "
                    f"Each needs {MODEL_CPU} CPUs and {gpus} GPUs free on one node."
                )
            await asyncio.sleep(0.1)

    def _submit(self, app: Any) -> None:
        _start_serve()
        with _SERVE_LOCK:
            serve.run_many(
                [serve.RunTarget(app, self.name, route_prefix=None)],
                wait_for_ingress_deployment_creation=False,
                wait_for_applications_running=False,
            )


@contextmanager
def serve_starting() -> Iterator[None]:
    """Has Serve's controller start ahead of the other actors, since the replicas cannot start until it is up."""
    with ThreadPoolExecutor(1, "agl-serve-starter") as pool:
        pool.submit(_start_serve)  # if it fails, `Sampler.deploy` tries again, and raises
        yield


def _start_serve() -> None:
    logging.getLogger("ray.serve").addFilter(_errors_only)  # Serve resets the level itself
    with _SERVE_LOCK:
        if ray.util.get_current_placement_group():  # as in a trial of Ray Tune, which would capture the controller
            outside: Any = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT", max_calls=1)(serve.start)
            ray.get(outside.remote(proxy_location="Disabled"))
        serve.start(proxy_location="Disabled")


def _count_placed(run: RunFolder) -> int:
    return sum(entry["role"] == "sampler" for entry in run.processes())


def _errors_only(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR

"""The sampler: a Ray Serve app of replicas, and the handle by which proxy and driver reach it."""

import asyncio
import functools
import logging
import threading
import time
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.schema import ApplicationStatus
from ray.util.placement_group import PlacementGroup

from agl_ray.cluster.lanes import LaneRouter, Lanes
from agl_ray.cluster.placement import MODEL_CPU, Layout
from agl_ray.cluster.replicas import MAX_IN_FLIGHT, BundleGuest, EngineHost
from agl_ray.cluster.site import Site
from agl_ray.engines import EngineSettings
from agl_ray.loop.backend import Plan
from agl_ray.types import RunError
from agl_ray.types.training import Ids, Reply, Sampling, Weights

_DEPLOYMENT = "sampler"
_TRIES = 10
_SERVE_LOCK = threading.Lock()  # two runs of one process must not both start Serve


class Sampler:
    def __init__(self, site: Site, replicas: int) -> None:
        self._site, self._replicas = site, replicas
        self.name = f"{site.tag}-{site.launch}"
        self._last_outage = 0.0

    def last_outage(self) -> float:
        """The moment of `time.monotonic` at which a call last had to wait for a replica to be replaced."""
        return self._last_outage

    @functools.cached_property
    def _handle(self) -> Any:
        return serve.get_app_handle(self.name)

    @functools.cached_property
    def _lanes(self) -> Lanes:
        return Lanes(self._handle, self._replicas)

    async def generate(
        self, prompt: Ids, sampling: Sampling, at_least: Weights, group: str | None
    ) -> tuple[Reply, int]:
        for _ in range(_TRIES - 1):
            try:
                return await self._lanes.generate((prompt, sampling, at_least), group)
            except (RayActorError, DeploymentUnavailableError):  # the replica died; Serve starts another
                self._last_outage = time.monotonic()
                await asyncio.sleep(1)
        return await self._lanes.generate((prompt, sampling, at_least), group)

    async def tell_all(self, method: str, *arguments: Any) -> list[Any]:
        """Calls every live replica. One that is missed catches up from the weights named in its next request."""
        results = [each for each in await self._broadcast(method, arguments) if not isinstance(each, RayActorError)]
        if errors := [result for result in results if isinstance(result, BaseException)]:
            raise RunError(f"The sampler failed in `{method}`: {errors[0]}")
        return results

    async def _broadcast(self, method: str, arguments: tuple[Any, ...]) -> list[Any]:
        while True:
            with suppress(DeploymentUnavailableError):  # none is live; Serve starts another
                return await self._handle.broadcast(method, *arguments).results_async(return_exceptions=True)
            await asyncio.sleep(1)

    def close(self) -> None:
        """Ends the handle's reports to Serve's controller."""
        if (handle := vars(self).pop("_handle", None)) is not None:
            handle.shutdown()

    def delete(self) -> None:
        """Also the apps of this run's earlier launches."""
        with _SERVE_LOCK:
            for name in serve.status().applications:
                if name.startswith(self._site.tag):
                    serve.delete(name)

    async def deploy(self, plan: Plan, layout: Layout, group: PlacementGroup) -> None:
        """Returns when every replica is up."""
        config = plan.config
        gpus = config.sampler.tensor_parallel * (layout.gpus and not layout.shares_gpus)
        options: dict[str, Any] = {
            "name": _DEPLOYMENT,
            "num_replicas": self._replicas,
            "max_ongoing_requests": MAX_IN_FLIGHT,
            "ray_actor_options": {"num_cpus": MODEL_CPU, "num_gpus": gpus},
            "request_router_config": {"request_router_class": LaneRouter},
            "logging_config": {"log_level": "WARNING", "enable_access_log": False},
            "max_constructor_retry_count": 3,
            "health_check_period_s": 2,
            "health_check_timeout_s": 2 * config.run.silence_s,  # the watchdog comes first, and names the cause
            "graceful_shutdown_wait_loop_s": 0.1,
            "graceful_shutdown_timeout_s": 2,
        }
        settings = EngineSettings(
            layout.engine,
            config.model.name,
            config.model.precision,
            plan.max_context,
            config.sampler.gpu_memory,
            layout.shares_gpus,
            config.sampler.tensor_parallel,
            config.model.name if config.has_frozen_model else None,
        )
        deployment: Any = serve.deployment(**options)(BundleGuest if layout.shares_gpus else EngineHost)
        app = deployment.bind(self._site, settings, layout.sharers(config, self._replicas), group)
        await asyncio.to_thread(self._submit, app)
        deadline = time.monotonic() + config.run.stall_s
        while True:
            state = (await asyncio.to_thread(serve.status)).applications.get(self.name)
            if state and state.status == ApplicationStatus.RUNNING:
                return
            if state and state.status == ApplicationStatus.DEPLOY_FAILED:
                why = "\n".join(each.message for each in state.deployments.values()) or state.message
                raise RunError(f"The sampler did not start; see {plan.run.logs}.\n{why}")
            # The watchdog minds a replica once it has a process.
            if time.monotonic() > deadline and (placed := _count_placed(plan)) < self._replicas:
                raise RunError(
                    f"Within run.stall_s, the cluster found room for {placed} of sampler.replicas={self._replicas}. "
                    f"Each needs {MODEL_CPU} CPUs and {gpus} GPUs free on one node."
                )
            await asyncio.sleep(0.2)

    def _submit(self, app: Any) -> None:
        logging.getLogger("ray.serve").addFilter(_errors_only)  # Serve resets the level itself
        with _SERVE_LOCK:
            serve.start(proxy_location="Disabled")
            serve.run_many(
                [serve.RunTarget(app, self.name, route_prefix=None)],
                wait_for_ingress_deployment_creation=False,
                wait_for_applications_running=False,
            )


def _count_placed(plan: Plan) -> int:
    return sum(entry["role"] == "sampler" for entry in plan.run.processes())


def _errors_only(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR

"""What Serve runs as a replica of the sampler."""

import asyncio
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from agl_ray.cluster.lanes import LaneEnd
from agl_ray.cluster.placement import HOME_BUNDLE
from agl_ray.cluster.process import return_free_memory, take_cores
from agl_ray.cluster.pulse import Pulse
from agl_ray.cluster.site import Site
from agl_ray.engines import EngineSettings, start_replica
from agl_ray.serving import LOOPBACK
from agl_ray.types.training import Channel, Ids, Metrics, Reply, Sampling, Weights
from agl_ray.utils.collector import collector_paused

LEARNER_HAS_GPU = "learner-has-gpu"  # a file in the run's scratch folder
MAX_IN_FLIGHT = 4096  # Serve's default of 5 would starve the batch
_ORPHAN_CHECK_S = 3


class EngineHost(LaneEnd):
    """A replica in the process that runs its engine."""

    def __init__(
        self, site: Site, settings: EngineSettings, sharers: int, group: PlacementGroup, index: int | None = None
    ) -> None:
        super().__init__()
        if index is None:
            _leave_with(group)
            _listen_where_ray_does()
            index = serve.get_replica_context().rank.rank
        pulse = Pulse(site, "sampler", index)
        pulse.progress = time.monotonic_ns  # the learner's turn may be long
        while settings.shares_gpu and site.at_home("exists", site.run.scratch / LEARNER_HAS_GPU):
            time.sleep(0.5)
        pulse.progress = lambda: "starting"
        site.adopt_model()
        with collector_paused():
            take_cores(sharers)
            self._replica = start_replica(settings, lambda path: str(site.fetch(Path(path))))
        self._answered = self._checks = 0
        pulse.progress = lambda: f"busy {self._answered}" if self._replica.is_busy else self._checks

    async def generate(self, prompt: Ids, sampling: Sampling, at_least: Weights) -> tuple[Reply, int]:
        result = await self._replica.generate(prompt, sampling, at_least)
        self._answered += 1
        return result

    async def serve(self, weights: Weights, channel: Channel | None = None) -> None:
        await self._replica.serve(weights, channel)
        how = " by broadcast" if channel else ""
        print(f"Serving version {weights.version}{how}, after {self._answered} calls in all.", flush=True)

    async def sleep(self) -> None:
        await self._replica.sleep()
        return_free_memory()

    async def notices(self) -> list[str]:
        return [notice for engine in self._replica.engines for notice in engine.notices]

    async def take_times(self) -> Metrics:
        return self._replica.take_times()

    async def check_health(self) -> None:
        self._checks += 1
        for engine in self._replica.engines:
            engine.check_health()


class BundleGuest(LaneEnd):
    """A replica on a learner's GPU. Serve cannot place one in our bundles, so it owns an actor that is there."""

    def __init__(self, site: Site, settings: EngineSettings, sharers: int, group: PlacementGroup) -> None:
        super().__init__()
        _leave_with(group)
        _listen_where_ray_does()
        self._slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        index = serve.get_replica_context().rank.rank
        bundle = PlacementGroupSchedulingStrategy(group, HOME_BUNDLE + 1 + index)
        actor: Any = ray.remote(num_cpus=0, num_gpus=0.5, scheduling_strategy=bundle)(EngineHost)
        self._host = actor.options(max_concurrency=2 * MAX_IN_FLIGHT).remote(site, settings, sharers, group, index)
        ray.get(self._host.check_health.remote())

    async def generate(self, prompt: Ids, sampling: Sampling, at_least: Weights) -> tuple[Reply, int]:
        async with self._slots:  # the host's other slots stay free for `serve`, which these calls may be waiting for
            reply = self._host.generate.remote(prompt, sampling, at_least)
            try:
                return await reply
            except asyncio.CancelledError:
                ray.cancel(reply)
                raise

    async def serve(self, weights: Weights) -> None:
        await self._host.serve.remote(weights)

    async def sleep(self) -> None:
        await self._host.sleep.remote()

    async def notices(self) -> list[str]:
        return await self._host.notices.remote()

    async def take_times(self) -> Metrics:
        return await self._host.take_times.remote()

    async def check_health(self) -> None:
        await self._host.check_health.remote()


def _listen_where_ray_does() -> None:
    """Once our constructor returns, Serve opens a gRPC port on every interface, even if Ray keeps to loopback."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == LOOPBACK:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", LOOPBACK))


def _leave_with(group: PlacementGroup) -> None:
    """A Serve app outlives a driver that is killed, and would hold its GPUs. The placement group does not."""
    app = serve.get_replica_context().app_name

    def watch() -> None:
        while placement_group_table(group).get("state", "REMOVED") != "REMOVED":
            time.sleep(_ORPHAN_CHECK_S)
        serve.delete(app, _blocking=False)

    threading.Thread(target=watch, name="agl-orphan", daemon=True).start()

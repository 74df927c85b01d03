"""A crew as an actor, for an algorithm of the user's on a Ray that is already running."""

import asyncio
import threading
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agl_ray.cluster.packing import PackedCrew
from agl_ray.runner.crew import DIED, DONE
from agl_ray.runner.reaper import reap_after_this_process
from agl_ray.store import LightningStore


class _Host:
    def __init__(self) -> None:
        reap_after_this_process()
        self._stop = threading.Event()

    def work(self, crew: PackedCrew, store: LightningStore, worker_id: int) -> None:
        asyncio.run(crew.unpack().work(store, worker_id, self._stop))

    def stop(self) -> None:
        self._stop.set()


class ActorRunner:
    """On the driver's node, since store and proxy listen on its loopback."""

    def __init__(self, crew: PackedCrew, store: LightningStore, worker_id: int) -> None:
        self.worker_id = worker_id
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        shell: Any = ray.remote(_Host)
        self._actor = shell.options(num_cpus=0, scheduling_strategy=here, max_concurrency=2).remote()
        self._work = self._actor.work.remote(crew, store, worker_id)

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

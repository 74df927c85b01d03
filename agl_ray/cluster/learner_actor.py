"""A learner rank as an actor."""

import asyncio
import itertools
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from agl_ray.cluster.process import return_free_memory, take_cores
from agl_ray.cluster.pulse import Pulse
from agl_ray.cluster.site import Site
from agl_ray.config import Config
from agl_ray.rl.updates import Update
from agl_ray.store import LightningStore
from agl_ray.types.training import Channel, Metrics, Trajectory
from agl_ray.utils.collector import collector_paused

_BATCH_WAIT_S = 5  # longer means that its node has gone


class LearnerActor:
    def __init__(self, site: Site, config: Config, index: int, store: LightningStore) -> None:
        self._pulse = Pulse(site, "learner", index)
        self._site, self._config, self._index, self._store = site, config, index, store
        self._listener: int | None = None
        self._calls = itertools.count()

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def listen(self) -> tuple[str, int]:
        """Where ranks on several nodes meet, or the members of a broadcast."""
        address = ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port, self._listener = listener.getsockname()[1], listener.detach()
        return address, port

    def load(self, meeting: str | tuple[str, int], checkpoint: Path | None, sharers: int, thrift: int) -> list[str]:
        """`meeting` is a fresh name if all ranks are on one node. Returns what the learner has to announce."""
        with collector_paused():
            take_cores(sharers)
            from agl_ray.learner.learner import Learner
            from agl_ray.learner.sharding import Rank

        site, rank = self._site, Rank(self._index, self._config.learner.ranks)
        if isinstance(meeting, str):
            rank = replace(rank, rendezvous=site.scratch / meeting)
        else:
            rank = replace(rank, rendezvous=meeting, listener=self._listener)
        if not isinstance(meeting, str) or self._config.sampler.weight_transfer == "nccl":
            rank = replace(rank, interface=_cluster_interface())
        with self._working():
            site.adopt_model()
            checkpoint = checkpoint and site.fetch(checkpoint)
            with collector_paused():
                self._learner = Learner(self._config, rank, checkpoint, thrift)
        return self._learner.notices

    def step(self, batches: "list[ray.ObjectRef[Any]]", updates: Sequence[Update], version: int) -> Metrics:
        """Trains on the workers' batches. What they lack, or the object store has lost, is read from the store."""
        with self._working():
            trajectories: dict[str, Trajectory] = {}
            for batch in ray.wait(batches, num_returns=len(batches), timeout=_BATCH_WAIT_S)[0] if batches else ():
                with suppress(RayError):
                    trajectories |= ray.get(batch, timeout=_BATCH_WAIT_S)
            if missing := sorted({rollout_id for update in updates for rollout_id in update} - trajectories.keys()):
                trajectories |= asyncio.run(self._store.get_trajectories(missing))
            self._learner.version = version
            metrics = self._learner.learn(trajectories, updates)
        return metrics | {"rollouts/reloaded": len(missing)}

    def export(self, folder: Path) -> None:
        with self._working(), self._site.writing(folder) as place:
            self._learner.export(place)

    def broadcast(self, folder: Path, channel: Channel) -> None:
        from agl_ray.model.broadcast import send
        from agl_ray.model.loading import pick_device

        assert self._listener is not None
        with self._working():
            send(self._site.fetch(folder), channel, self._listener, pick_device())

    def save(self, folder: Path) -> None:
        with self._working(), self._site.writing(folder) as place:
            self._learner.save(place)

    def offload(self) -> None:
        with self._working():
            self._learner.offload()

    def onload(self) -> None:
        with self._working():
            self._learner.onload()

    @contextmanager
    def _working(self) -> Iterator[None]:
        call = next(self._calls)
        self._pulse.progress = lambda: f"{call}/{self._learner.packs_done if call else 0}"
        try:
            yield
        finally:
            self._pulse.progress = lambda: None
            return_free_memory()


def _cluster_interface() -> str:
    """Left alone, gloo takes whatever the host name resolves to, which is often loopback."""
    ours = ray.util.get_node_ip_address()
    return next(name for name, each in psutil.net_if_addrs().items() if ours in {one.address for one in each})

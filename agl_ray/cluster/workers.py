"""The driver's side of the rollout workers: keeps them busy, and replaces those that die or stick."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import RayError, RayTaskError

from agl_ray.cluster.failures import as_run_error
from agl_ray.runner.base import worker_name
from agl_ray.store import LightningStore, lifecycle
from agl_ray.types import RolloutMode

_POLL_S = 0.25


@dataclass
class _Worker:
    index: int
    id: str
    actor: Any
    call: asyncio.Future[int] | None = None  # its `run_queue` in progress
    called_at: float = 0.0


class WorkerPool:
    def __init__(self, start_actor: Callable[[int, str], Any], count: int, store: LightningStore, run_id: str) -> None:
        self._run_id = run_id
        self._start_actor = start_actor
        self._store = store
        self._workers = [self._start(index) for index in range(count)]

    @property
    def actors(self) -> list[Any]:
        return [worker.actor for worker in self._workers]

    async def run_batch(self, step: int, mode: RolloutMode, on_progress: Callable[[int, int], None]) -> list[Any]:
        """Returns references to the trajectories, which stay in the object store."""
        batches = []
        while True:
            counts = await self._store.count_batch(self._run_id, step, mode)
            finished, total = lifecycle.progress(counts)
            on_progress(finished, total)
            for worker in self._workers:
                if worker.call is None and counts.keys() & lifecycle.WAITING:
                    # Never retried by Ray: a second run would sample other tokens. The store retries instead.
                    stuck, batch = worker.actor.run_queue.options(num_returns=2).remote()
                    worker.call, worker.called_at = asyncio.ensure_future(stuck), time.time()
                    batches.append(batch)
            if calls := [worker.call for worker in self._workers if worker.call]:
                await asyncio.wait(calls, timeout=_POLL_S, return_when=asyncio.FIRST_COMPLETED)
            elif finished == total:
                return batches
            else:
                await asyncio.sleep(_POLL_S)
            for worker in list(self._workers):
                if not await self._is_sound(worker):
                    await self._replace(worker)

    async def _is_sound(self, worker: _Worker) -> bool:
        if worker.call is None:
            return True
        if not worker.call.done():
            if time.time() - worker.called_at < lifecycle.LEASE_S:
                return True
            record = await self._store.get_worker_by_id(worker_name(worker.id))
            return record is not None and time.time() - (record.last_heartbeat_time or 0) < lifecycle.LEASE_S
        call, worker.call = worker.call, None
        with as_run_error(f"Worker {worker.index}"):
            try:
                return call.result() == 0
            except RayError as error:
                if isinstance(error, RayTaskError):  # a fault of ours, which another process would repeat
                    raise
                return False

    async def _replace(self, worker: _Worker) -> None:
        if worker.call:
            worker.call.cancel()
        ray.kill(worker.actor)
        await self._store.release_worker(worker_name(worker.id))
        self._workers[worker.index] = fresh = self._start(worker.index)
        with as_run_error(f"Worker {worker.index}"):
            await fresh.actor.ready.remote()

    def _start(self, index: int) -> _Worker:
        worker_id = f"{index}-{uuid4().hex[:6]}"
        return _Worker(index, worker_id, self._start_actor(index, worker_id))

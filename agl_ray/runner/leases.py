"""A runner's heartbeats. They run on a background thread, since an agent may block the runner's event loop."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import psutil

from agl_ray.store import LightningStore
from agl_ray.types import AttemptedRollout
from agl_ray.utils.concurrency import in_background

logger = logging.getLogger(__name__)
_RENEW_S = 2.0


class Leases:
    """Renews the leases on a worker's running attempts, and learns which of them the store has ended."""

    def __init__(self, store: LightningStore, worker: str, stats_every_s: float) -> None:
        self._store, self._worker, self._stats_every_s = store, worker, stats_every_s
        self._held: dict[tuple[str, str], Future[None]] = {}
        self._users = 0

    @contextmanager
    def heartbeats(self) -> Iterator[None]:
        if not self._users:
            self._heartbeats = in_background(self._send_heartbeats())
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._heartbeats.cancel()

    @contextmanager
    def holding(self, rollout: AttemptedRollout) -> Iterator[Future[None]]:
        """Renews the attempt's lease. Yields a future that is done if the store ends or replaces the attempt."""
        key = rollout.rollout_id, rollout.attempt.attempt_id
        self._held[key] = superseded = Future[None]()
        try:
            yield superseded
        finally:
            self._held.pop(key, None)

    async def _send_heartbeats(self) -> None:
        next_stats = 0.0
        while True:
            try:
                if self._stats_every_s > 0 and time.monotonic() >= next_stats:
                    next_stats = time.monotonic() + self._stats_every_s
                    await self._store.update_worker(self._worker, _stats())
                held = {key[1]: key for key in self._held.copy()}  # by attempt id
                for ended in await self._store.renew_leases(self._worker, list(held.values())):
                    if superseded := self._held.pop(held[ended], None):
                        superseded.set_result(None)
            except Exception as error:
                logger.debug("%s could not renew its leases: %s", self._worker, error)
            await asyncio.sleep(min(_RENEW_S, self._stats_every_s) if self._stats_every_s > 0 else _RENEW_S)


def _stats() -> dict[str, object]:
    memory = psutil.virtual_memory()
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "cpu_usage_pct": psutil.cpu_percent(),
        "mem_used_gb": round(memory.used / 2**30, 2),
        "mem_total_gb": round(memory.total / 2**30, 2),
    }

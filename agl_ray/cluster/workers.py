"""The driver's side of the rollout workers: keeps them busy, and replaces those that die or stick."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Set
from contextlib import suppress
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import RayError

from agl_ray.cluster.failures import as_run_error, is_death, plain_text
from agl_ray.cluster.watchdog import Deaths
from agl_ray.loop.terminal import Terminal
from agl_ray.runner.base import worker_name
from agl_ray.store import LightningStore

_POLL_S = 0.25
_IDLE_POLL_S = 3.0  # for retries that are queued while the loop is learning
_COLLECT_S = 1.0

StartWorker = Callable[[int, str, bool], Any]  # (index, id, whether on the driver's node) -> actor
ProxiesOf = Callable[[str], Awaitable[dict[str, str]]]  # node -> what `WorkerActor.work` takes


class WorkerPool:
    def __init__(
        self,
        start_actor: StartWorker,
        count: int,
        spreads: bool,
        proxies_of: ProxiesOf,
        store: LightningStore,
        deaths: Deaths,
        terminal: Terminal,
    ) -> None:
        self._start_actor, self._spreads, self._proxies_of = start_actor, spreads, proxies_of
        self._store, self._deaths, self._terminal = store, deaths, terminal
        self._up = [asyncio.Event() for _ in range(count)]
        self._wanted = [asyncio.Event() for _ in range(count)]
        self._released = False  # nothing runs during a replay, whose weights are old
        self._busy: set[int] = set()
        self._news = asyncio.Event()
        self._batches: dict[str, tuple[Any, int]] = {}  # by rollout: a reference to its batch, and the step
        self._step = 0

    async def tend(self) -> None:
        await asyncio.gather(*map(self._tend, range(len(self._up))))

    async def ready(self) -> None:
        for up in self._up:
            await up.wait()

    async def roll_out(self) -> None:
        self._released = True
        for wanted in self._wanted:
            wanted.set()
        await self._await_news()

    async def take_batches(self, rollout_ids: Set[str], kept_steps: int) -> list[Any]:
        """References to the trajectories, which stay in the object store. Those that no step takes are let go."""
        deadline = time.monotonic() + _COLLECT_S
        while self._busy and not rollout_ids <= self._batches.keys() and time.monotonic() < deadline:
            await self._await_news()
        taken = {self._batches.pop(name)[0] for name in rollout_ids & self._batches.keys()}
        self._step += 1
        self._batches = {name: held for name, held in self._batches.items() if held[1] >= self._step - kept_steps}
        return list(taken)

    async def _await_news(self) -> None:
        self._news.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), _POLL_S)

    async def _tend(self, index: int) -> None:
        at_home = not self._spreads
        while True:
            worker_id, started = f"{index}-{uuid4().hex[:6]}", False
            actor = self._start_actor(index, worker_id, at_home)
            with as_run_error(f"Worker {index}"):
                try:
                    proxies = await self._proxies_of(await actor.ready.remote())
                    self._up[index].set()
                    started = True
                    await self._keep_busy(index, actor, proxies)
                except RayError as error:
                    if is_death(error):
                        # Once it works, the agent may be at fault, and rollout.max_attempts bounds that.
                        self._deaths.note("worker", index, error, strike=not started)
                    elif started or at_home:
                        raise
                    else:
                        at_home = True
                        self._warn_of_return(error)
            self._busy.discard(index)
            ray.kill(actor)
            await self._store.release_worker(worker_name(worker_id), died=True)

    async def _keep_busy(self, index: int, actor: Any, proxies: dict[str, str]) -> None:
        """Returns when it is idle but for agents that are stuck."""
        while True:
            if index not in self._busy:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wanted[index].wait(), _IDLE_POLL_S)
            if not self._released:
                await actor.ready.remote()
                continue
            self._wanted[index].clear()
            self._busy.add(index)
            # Never retried by Ray: a second run would sample other tokens. The store retries instead.
            report, batch = actor.work.options(num_returns=2).remote(proxies)
            busy, stuck, finished, training = await report
            self._batches |= dict.fromkeys(training, (batch, self._step))
            if not busy:
                self._busy.discard(index)
            if finished:
                self._news.set()
            if stuck and not busy:
                return

    def _warn_of_return(self, error: RayError) -> None:
        self._terminal.warn_once(
            "agent at home",
            "A worker could not load the agent, and moves to the driver's node. To spread the workers, send the "
            f"agent's files with rollout.runtime_env.working_dir.\n{plain_text(error).splitlines()[-1]}",
        )

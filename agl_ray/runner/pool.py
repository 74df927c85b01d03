"""What each worker runs, and the pool that keeps workers running."""

import asyncio
import copy
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from agl_ray.litagent.imports import resolve_agent
from agl_ray.runner.base import Runner, worker_name
from agl_ray.runner.runner import LitAgentRunner
from agl_ray.store import LightningStore
from agl_ray.types import ExecutionEvent, Hook, RunError
from agl_ray.utils.concurrency import in_background, run_coroutine

logger = logging.getLogger(__name__)
# How a worker ends. Any other text is the error of one that would only fail again.
DONE = "done"
DIED = "died"
REPLACE = "replace"  # like DIED, but its handle has already told the user
_POLL_S = 0.1

RunnerBundle = Callable[[LightningStore, int, ExecutionEvent], Coroutine[Any, Any, None]]  # (store, worker id, stop)


@dataclass(frozen=True)
class WorkerSpec:
    """An agent with its runner and hooks. Calling it is a `RunnerBundle`: it runs rollouts until it is stopped."""

    agent: Any  # whatever `resolve_agent` takes
    runner: Runner[Any]
    hooks: Sequence[Hook] = ()

    def with_concurrency(self, concurrency: int) -> "WorkerSpec":
        """Sets the runner's concurrency, unless it has one of its own."""
        if not isinstance(self.runner, LitAgentRunner) or self.runner.concurrency:
            return self
        runner = copy.copy(self.runner)
        runner.concurrency = concurrency
        return replace(self, runner=runner)

    async def __call__(self, store: LightningStore, worker_id: int, stop: ExecutionEvent) -> None:
        agent = resolve_agent(self.agent)
        with self.runner.run_context(agent=agent, store=store, hooks=self.hooks, worker_id=worker_id):
            await self.runner.iter(event=stop)


class WorkerHandle(Protocol):
    """A process, thread or actor in which a worker runs."""

    @property
    def worker_id(self) -> int | str: ...

    def ending(self) -> str | None:
        """None while it works."""

    def ask_to_stop(self) -> None: ...

    def end(self) -> None: ...


class WorkerPool:
    """Keeps `count` workers running. When one dies, its attempts go back to the store at once, and another starts."""

    def __init__(self, start: Callable[[int], WorkerHandle], count: int, store: LightningStore) -> None:
        self.finished = threading.Event()  # every worker is done, or one has failed for good
        self.error: Exception | None = None
        self._start, self._count, self._store = start, count, store
        self._workers: dict[int, WorkerHandle] = {}

    async def keep_running(self) -> None:
        """Returns when every worker is done. Raises RunError if one fails for good."""
        await asyncio.gather(*map(self._keep_one_running, range(self._count)))

    @contextmanager
    def running(self, grace_s: float) -> Iterator["WorkerPool"]:
        """Does `keep_running` on a thread. At the end, rollouts in flight get `grace_s` to finish."""
        stopping = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(stopping,), name="agl-worker-pool", daemon=True)
        try:
            for index in range(self._count):
                self._workers[index] = self._start(index)
            watcher.start()
            yield self
        except BaseException:
            grace_s = 0
            if not self.error:
                raise
        finally:
            stopping.set()
            if watcher.is_alive():
                watcher.join()
            self._stop(grace_s)
        if self.error:
            raise self.error

    async def _keep_one_running(self, index: int) -> None:
        while True:
            if index not in self._workers:
                self._workers[index] = self._start(index)
            worker = self._workers[index]
            while (ending := worker.ending()) is None:
                await asyncio.sleep(_POLL_S)
            self._workers.pop(index).end()
            name = worker_name(worker.worker_id)
            if ending == DONE:
                return
            if ending not in (DIED, REPLACE):
                logger.error("%s failed:\n%s", name, ending)
                raise RunError(f"A runner failed:\n{ending}")
            if ending == DIED:
                logger.warning("%s died or hung. Another takes its place.", name)
            with suppress(ConnectionError):  # then its leases run out
                await self._store.release_worker(name, died=True)
            await asyncio.sleep(_POLL_S)

    def _watch(self, stopping: threading.Event) -> None:
        try:
            with suppress(asyncio.CancelledError):
                run_coroutine(self.keep_running(), stopping.is_set)
        except Exception as error:
            self.error = error
        self.finished.set()

    def _stop(self, grace_s: float) -> None:
        workers, deadline = list(self._workers.values()), time.monotonic() + grace_s
        try:
            for worker in workers:
                worker.ask_to_stop()
            while time.monotonic() < deadline and any(worker.ending() is None for worker in workers):
                time.sleep(0.02)
        finally:
            cut_short = [worker_name(worker.worker_id) for worker in workers if worker.ending() != DONE]
            for worker in workers:
                worker.end()
            with suppress(TimeoutError, ConnectionError):  # then their leases run out
                in_background(asyncio.wait_for(self._release(cut_short), 3)).result()

    async def _release(self, names: list[str]) -> None:
        for name in names:
            await self._store.release_worker(name)


async def no_runner(store: LightningStore, worker_id: int, event: ExecutionEvent) -> None:
    """The bundle of a program without an agent."""

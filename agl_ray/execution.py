"""Where a Trainer's runners run, and how they reach the store."""

import asyncio
import copy
import logging
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from agl_ray.litagent.agent import copy_agent
from agl_ray.runner import LitAgentRunner
from agl_ray.runner.pool import RunnerBundle, ThreadWorker, WorkerHandle, WorkerPool, WorkerSpec, no_runner
from agl_ray.store import LightningStore, LightningStoreClient, LightningStoreServer
from agl_ray.store.client_server import DEFAULT_PORT, serving
from agl_ray.training.backends.local import worker_processes
from agl_ray.types import ExecutionEvent, InputError
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.http import url_of

logger = logging.getLogger(__name__)
_ROLES = ("both", "algorithm", "runner")
ThreadingEvent = threading.Event


AlgorithmBundle = Callable[[LightningStore, ExecutionEvent], Coroutine[Any, Any, None]]  # (store, stop)


async def no_algorithm(store: LightningStore, event: ExecutionEvent) -> None:
    """The bundle of a Trainer that only runs an agent."""
    while not event.is_set():
        await asyncio.sleep(0.1)


class ExecutionStrategy:
    """Decides where a Trainer's algorithm and runners run. A subclass needs only `execute`."""

    role = "both"
    n_runners = 1

    def execute(self, algorithm: AlgorithmBundle, runner: RunnerBundle, store: LightningStore) -> None:
        """Runs both, and sets the runners' event once the algorithm has ended."""
        raise NotImplementedError(f"{type(self).__name__} must override execute.")


class ClientServerExecutionStrategy(ExecutionStrategy):
    """Runners are processes, or actors if Ray is running, and reach the store over HTTP.

    The algorithm always runs in the caller's process, so `main_process` has no effect.
    """

    def __init__(
        self,
        role: str | None = None,
        server_host: str | None = None,
        server_port: int | None = None,
        n_runners: int = 1,
        graceful_timeout: float = 10.0,
        terminate_timeout: float = 10.0,
        main_process: str = "algorithm",
        managed_store: bool | None = None,
    ) -> None:
        self.role = role or os.environ.get("AGL_CURRENT_ROLE") or "both"
        if self.role not in _ROLES:
            raise InputError(f"role (or AGL_CURRENT_ROLE): {self.role!r} is not one of {', '.join(_ROLES)}.")
        port = os.environ.get("AGL_SERVER_PORT") or None
        if server_port is None and port and not port.isdecimal():
            raise InputError(f"AGL_SERVER_PORT: {port!r} is not a port number.")
        self.chosen_port = int(port) if server_port is None and port else server_port
        self.server_host = server_host or os.environ.get("AGL_SERVER_HOST") or LOOPBACK
        managed = os.environ.get("AGL_MANAGED_STORE", "1").lower() not in ("0", "false", "no", "off")
        self.managed_store = managed if managed_store is None else managed_store
        self.n_runners, self.graceful_timeout, self.main_process = n_runners, graceful_timeout, main_process

    @property
    def server_port(self) -> int:
        return DEFAULT_PORT if self.chosen_port is None else self.chosen_port

    def execute(self, algorithm: AlgorithmBundle, runner: RunnerBundle, store: LightningStore) -> None:
        with ExitStack() as stack:
            shared = isinstance(store, LightningStoreClient | LightningStoreServer)
            if not shared and not self.managed_store and self.role != "algorithm":
                raise InputError(
                    "managed_store=False: runners can then reach only a LightningStoreClient. Pass one as store."
                )
            if self.role == "runner" and not shared:
                store, shared = LightningStoreClient(url_of(self.server_host, self.server_port)), True
            elif isinstance(store, LightningStoreServer):
                stack.enter_context(serving(store))
            elif not shared and self.managed_store:
                store = self._serve(stack, store)
            pool = None
            if runner is not no_runner and self.role != "algorithm":
                pool = stack.enter_context(
                    worker_processes(runner, store, self.n_runners, shared, self.graceful_timeout)
                )
            _run_beside(pool, algorithm, store)

    def _serve(self, stack: ExitStack, store: LightningStore) -> LightningStore:
        try:
            return stack.enter_context(serving(LightningStoreServer(store, self.server_host, self.server_port)))
        except InputError:
            if self.chosen_port is not None or self.role == "algorithm":
                raise
        server = stack.enter_context(serving(LightningStoreServer(store, self.server_host, 0)))
        logger.warning("Port %d is in use, so the store is at %s.", DEFAULT_PORT, server.endpoint)
        return server


class SharedMemoryExecutionStrategy(ExecutionStrategy):
    """Runners are threads of this process, for debugging. The algorithm always has the caller's thread."""

    def __init__(self, n_runners: int = 1, main_thread: str = "runner", graceful_delay: float = 5.0) -> None:
        self.n_runners, self.main_thread, self.graceful_delay = n_runners, main_thread, graceful_delay

    def execute(self, algorithm: AlgorithmBundle, runner: RunnerBundle, store: LightningStore) -> None:
        if runner is no_runner:
            return _run_beside(None, algorithm, store)

        def start(index: int) -> WorkerHandle:
            if self.n_runners > 1 and isinstance(runner, WorkerSpec):
                return ThreadWorker(_own_copy(runner), store, index)
            return ThreadWorker(runner, store, index)

        with WorkerPool(start, self.n_runners, store).running(self.graceful_delay) as pool:
            _run_beside(pool, algorithm, store)


def _own_copy(worker: WorkerSpec) -> WorkerSpec:
    runner = copy.copy(worker.runner)
    if isinstance(runner, LitAgentRunner):
        runner.tracer = copy.copy(runner.tracer)
    return replace(worker, agent=copy_agent(worker.agent)[0], runner=runner)


def _run_beside(pool: WorkerPool | None, algorithm: AlgorithmBundle, store: LightningStore) -> None:
    """Runs the algorithm on the caller's thread, until it ends or a runner fails for good."""
    if algorithm is no_algorithm:
        with suppress(KeyboardInterrupt):
            (pool.finished if pool else threading.Event()).wait()
        return
    work = algorithm(store, threading.Event())

    async def until_a_runner_fails() -> None:
        task = asyncio.ensure_future(work)
        while not (task.done() or (pool and pool.error)):
            await asyncio.wait([task], timeout=0.2)
        if task.done():
            task.result()

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook's loop has this thread
        return run_coroutine(until_a_runner_fails())
    asyncio.run(until_a_runner_fails())

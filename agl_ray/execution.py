"""Where a Trainer's runners run, and how they reach the store."""

import copy
import logging
import os
import secrets
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from agl_ray.litagent.agent import copy_agent
from agl_ray.runner import LitAgentRunner
from agl_ray.runner.handles import ForkedWorker, ThreadWorker
from agl_ray.runner.pool import WorkerHandle, WorkerPool, WorkerSpec
from agl_ray.store import LightningStore, LightningStoreClient, LightningStoreServer
from agl_ray.store.client_server import DEFAULT_PORT
from agl_ray.types import InputError
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.http import url_of

logger = logging.getLogger(__name__)
_ROLES = ("both", "algorithm", "runner")
ThreadingEvent = threading.Event


class ExecutionStrategy(ABC):
    role = "both"
    n_runners: int

    @abstractmethod
    def running(
        self, worker_spec: WorkerSpec | None, store: LightningStore
    ) -> AbstractContextManager[tuple[LightningStore, WorkerPool]]:
        """Starts the runners. Yields the store that the algorithm should use, and their supervisor."""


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

    @contextmanager
    def running(
        self, worker_spec: WorkerSpec | None, store: LightningStore
    ) -> Iterator[tuple[LightningStore, WorkerPool]]:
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
            if worker_spec is None or self.role == "algorithm":
                yield store, WorkerPool(_no_member, store)
                return
            supervisor = WorkerPool(_starter(stack, worker_spec, store, shared), store)
            yield store, stack.enter_context(supervisor.running(self.n_runners, self.graceful_timeout))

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

    @contextmanager
    def running(
        self, worker_spec: WorkerSpec | None, store: LightningStore
    ) -> Iterator[tuple[LightningStore, WorkerPool]]:
        def start(index: int) -> WorkerHandle:
            assert worker_spec
            if self.n_runners == 1:
                return ThreadWorker(worker_spec, store, index)
            runner = copy.copy(worker_spec.runner)
            if isinstance(runner, LitAgentRunner):
                runner.tracer = copy.copy(runner.tracer)
            return ThreadWorker(
                replace(worker_spec, agent=copy_agent(worker_spec.agent)[0], runner=runner), store, index
            )

        with WorkerPool(start, store).running(self.n_runners if worker_spec else 0, self.graceful_delay) as supervisor:
            yield store, supervisor


@contextmanager
def serving(server: LightningStoreServer) -> Iterator[LightningStoreServer]:
    """A server that was already running stays up."""
    if server.is_running():
        yield server
        return
    run_coroutine(server.start())
    try:
        yield server
    finally:
        run_coroutine(server.stop())


def _no_member(index: int) -> WorkerHandle:
    raise AssertionError("there are no runners to start")


def _starter(
    stack: ExitStack, worker_spec: WorkerSpec, store: LightningStore, shared: bool
) -> Callable[[int], WorkerHandle]:
    """On a `shared` store, runners take ids that those of another Trainer will not have."""
    if not (os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and sys.modules["ray"].is_initialized())):
        return lambda index: ForkedWorker(worker_spec, store, None if shared else index)
    from agl_ray.training.backends.ray.pickling import PickledWorkerSpec
    from agl_ray.training.backends.ray.session import ray_session
    from agl_ray.training.backends.ray.workers import ActorWorker

    packed = PickledWorkerSpec.of(worker_spec)
    stack.enter_context(ray_session())
    return lambda index: ActorWorker(packed, store, secrets.randbelow(10**9) if shared else index)

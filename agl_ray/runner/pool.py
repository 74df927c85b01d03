"""What runs in each runner process, and the supervisor that keeps those processes up."""

import asyncio
import copy
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from agl_ray.litagent.imports import resolve_agent
from agl_ray.runner.base import Runner, worker_name
from agl_ray.runner.runner import LitAgentRunner
from agl_ray.store import LightningStore
from agl_ray.types import ExecutionEvent, Hook, RunError
from agl_ray.utils.concurrency import in_background

logger = logging.getLogger(__name__)
DONE, DIED = "done", "died"


@dataclass(frozen=True)
class WorkerSpec:
    agent: Any  # whatever `resolve_agent` takes
    runner: Runner[Any]
    hooks: Sequence[Hook] = ()

    def with_concurrency(self, concurrency: int) -> "WorkerSpec":
        """For a runner that has none of its own."""
        if not isinstance(self.runner, LitAgentRunner) or self.runner.concurrency:
            return self
        runner = copy.copy(self.runner)
        runner.concurrency = concurrency
        return replace(self, runner=runner)

    async def work(self, store: LightningStore, worker_id: int, stop: ExecutionEvent) -> None:
        agent = resolve_agent(self.agent)
        with self.runner.run_context(agent=agent, store=store, hooks=self.hooks, worker_id=worker_id):
            await self.runner.iter(event=stop)


class WorkerHandle(Protocol):
    """A process, thread or actor in which a worker_spec works."""

    worker_id: int

    def ending(self) -> str | None:
        """None while it works. Then DONE, DIED, or the error of a runner that would fail again."""

    def ask_to_stop(self) -> None: ...

    def end(self) -> None: ...


class WorkerPool:
    """Replaces a runner that dies, and hands its attempts back to the store at once."""

    def __init__(self, start: Callable[[int], WorkerHandle], store: LightningStore) -> None:
        self.failed = threading.Event()
        self.finished = threading.Event()  # no runner is left
        self._start, self._store = start, store
        self._members: dict[int, WorkerHandle] = {}
        self._stopping = threading.Event()
        self._error = ""

    @contextmanager
    def running(self, count: int, grace_s: float) -> Iterator["WorkerPool"]:
        """Raises RunError if a runner could not start. Rollouts in flight at the end get `grace_s` to finish."""
        watcher = threading.Thread(target=self._watch, name="agl-supervisor", daemon=True)
        try:
            for index in range(count):
                self._members[index] = self._start(index)
            watcher.start()
            yield self
        except BaseException:
            grace_s = 0
            if not self.failed.is_set():
                raise
        finally:
            self._stopping.set()
            if watcher.is_alive():
                watcher.join()
            self._stop(grace_s)
        if self.failed.is_set():
            raise RunError(f"A runner failed:\n{self._error}")

    def _watch(self) -> None:
        while self._members and not self._stopping.wait(0.1):
            for index, member in list(self._members.items()):
                if (ending := member.ending()) is None:
                    continue
                self._members.pop(index).end()
                if ending == DIED:
                    logger.warning("%s died or hung. Another takes its place.", worker_name(member.worker_id))
                    self._release(member, died=True)
                    if not self._stopping.wait(0.2):
                        self._members[index] = self._start(index)
                elif ending != DONE:
                    logger.error("%s failed:\n%s", worker_name(member.worker_id), ending)
                    self._error = ending
                    self.failed.set()
        self.finished.set()

    def _stop(self, grace_s: float) -> None:
        members, deadline = list(self._members.values()), time.monotonic() + grace_s
        try:
            for member in members:
                member.ask_to_stop()
            while time.monotonic() < deadline and any(member.ending() is None for member in members):
                time.sleep(0.02)
        finally:
            cut_short = [member for member in members if member.ending() != DONE]
            for member in members:
                member.end()
            if cut_short:
                self._release(*cut_short)

    def _release(self, *members: WorkerHandle, died: bool = False) -> None:
        async def release() -> None:
            async with asyncio.timeout(3):
                for member in members:
                    await self._store.release_worker(worker_name(member.worker_id), died)

        with suppress(TimeoutError, ConnectionError):  # then their leases run out
            in_background(release()).result()

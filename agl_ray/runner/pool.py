"""What each worker runs, the pool that keeps workers running, and the processes and threads that they run in."""

import asyncio
import copy
import functools
import logging
import multiprocessing
import os
import secrets
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from agl_ray.litagent.source import resolve_agent
from agl_ray.runner.alarms import allow_alarms_in_threads
from agl_ray.runner.base import Runner, worker_name
from agl_ray.runner.runner import LitAgentRunner
from agl_ray.store import LightningStore
from agl_ray.types import ExecutionEvent, Hook, RunError
from agl_ray.utils.concurrency import in_background, run_coroutine
from agl_ray.utils.processes import kill_tree, reap_after_this_process

logger = logging.getLogger(__name__)
# How a worker ends. Any other text is the error of one that would only fail again.
DONE = "done"
DIED = "died"
REPLACE = "replace"  # like DIED, but its handle has already told the user

SILENCE_S = 60.0  # as long as a lease: a process that holds the GIL for longer has lost its attempts anyway
_POLL_S = 0.1
_HEARTBEAT_S = 0.5
_MAX_REPORT_BYTES = 16000  # less than a pipe holds, so that writing it never blocks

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
        allow_alarms_in_threads()  # the agent's module may set one as it is imported
        agent = resolve_agent(self.agent)
        with self.runner.run_context(agent=agent, store=store, hooks=self.hooks, worker_id=worker_id):
            await self.runner.iter(event=stop)


async def no_runner(store: LightningStore, worker_id: int, event: ExecutionEvent) -> None:
    """The bundle of a program without an agent."""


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


class _Flag:
    """A flag that processes share. An Event would not do: a killed process could leave its lock held."""

    def __init__(self) -> None:
        self.shared = multiprocessing.RawValue("b", 0)

    def is_set(self) -> bool:
        return bool(self.shared.value)


class ForkedWorker:
    """A forked process, so the agent is neither pickled nor imported again. Its id is random if none is given."""

    _context: Any = multiprocessing.get_context("fork")

    def __init__(self, work: RunnerBundle, store: LightningStore, worker_id: int | None) -> None:
        self._stop, self._heartbeat = _Flag(), _Flag()
        self._reports, writer = self._context.Pipe(duplex=False)
        self._ending: str | None = None
        self._silent_s, self._checked_at = 0.0, time.monotonic()
        self.worker_id = secrets.randbelow(10**9) if worker_id is None else worker_id
        arguments = functools.partial(work, store, self.worker_id, self._stop), self._heartbeat, writer, os.getpid()
        self._process = self._context.Process(target=self._main, args=arguments, name="agl-runner")
        self._process.start()
        writer.close()

    @classmethod
    def _main(cls, work: Callable[[], Coroutine[Any, Any, None]], heartbeat: _Flag, reports: Any, parent: int) -> None:
        signal.signal(signal.SIGINT, lambda *_: None)  # the parent decides when it stops
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)  # the inherited one belongs to the parent's event loop
        threading.Thread(target=_send_heartbeats, args=(heartbeat, parent), daemon=True).start()
        try:
            reap_after_this_process()
            asyncio.run(work())
            report = DONE
        except Exception:
            report = traceback.format_exc()
        reports.send_bytes(report.encode(errors="replace")[-_MAX_REPORT_BYTES:])

    def ending(self) -> str | None:
        alive = self._process.is_alive() and not self._has_hung()
        if self._ending is None and self._reports.poll():
            with suppress(EOFError):
                self._ending = self._reports.recv_bytes().decode(errors="replace")
        return self._ending or (None if alive else DIED)

    def _has_hung(self) -> bool:
        now = time.monotonic()
        watched_s = min(now - self._checked_at, 1.0)  # a longer gap means that both were suspended, as by Ctrl-Z
        self._silent_s = 0 if self._heartbeat.is_set() else self._silent_s + watched_s
        self._heartbeat.shared.value, self._checked_at = 0, now
        return self._silent_s > SILENCE_S

    def ask_to_stop(self) -> None:
        self._stop.shared.value = 1

    def end(self) -> None:
        if self._ending:
            self._process.join(1)  # it may be flushing its output
        if self._process.is_alive():
            kill_tree(self._process.pid)
        self._process.join()
        self._reports.close()


class SpawnedWorker(ForkedWorker):
    """A fresh process, for a parent that samples too: torch does not work in a fork of a process that has used it."""

    _context = multiprocessing.get_context("spawn")

    @classmethod
    def _main(cls, *arguments: Any) -> None:
        sys.stdin = open(0, closefd=False)  # noqa: SIM115 (for a breakpoint in the agent)
        os.dup2(2, 1)  # standard output is for the report
        sys.stdout = sys.stderr
        logging.getLogger("agl_ray.runner").setLevel(logging.ERROR)  # the report has each failure, once
        super()._main(*arguments)


def _send_heartbeats(heartbeat: _Flag, parent: int) -> None:
    while os.getppid() == parent:
        heartbeat.shared.value = 1
        time.sleep(_HEARTBEAT_S)
    kill_tree(os.getpid())  # the parent has died


class ThreadWorker:
    """A thread of this process, with an event loop of its own."""

    def __init__(self, work: RunnerBundle, store: LightningStore, worker_id: int) -> None:
        self.worker_id = worker_id
        self._stop = threading.Event()
        self._ending: str | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(work(store, worker_id, self._stop))
        self._thread = threading.Thread(target=self._run, name="agl-runner", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            with suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._task)
            self._ending = DONE
        except BaseException:
            self._ending = traceback.format_exc()
        finally:
            self._loop.close()

    def ending(self) -> str | None:
        return self._ending

    def ask_to_stop(self) -> None:
        self._stop.set()

    def end(self) -> None:
        with suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(5)

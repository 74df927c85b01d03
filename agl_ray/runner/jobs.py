"""Runs agent code in a thread or a task, so that the runner can abandon it at a timeout."""

import asyncio
import contextvars
import functools
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agl_ray.types import AttemptedRollout, NamedResources

_CANCEL_GRACE_S = 1.0
_CALLERS = tuple(str(Path(__file__).parents[1] / package) for package in ("runner", "litagent"))


@dataclass(frozen=True)
class JobResult:
    """What agent code returned or raised. Errors are passed as values, so that SystemExit cannot stop an event loop."""

    result: Any = None
    error: BaseException | None = None


@dataclass
class Job:
    """One running call of an agent. `task` is set if the agent is async."""

    future: Future[JobResult]
    thread: threading.Thread
    task: asyncio.Task[None] | None = None

    def format_stack(self) -> str:
        """The stack at which the code is waiting."""
        frames = []
        waiting: Any = self.task.get_coro() if self.task else None
        while frame := getattr(waiting, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            waiting = waiting.cr_await
        blocks_thread = not self.task or getattr(self.task.get_coro(), "cr_running", False)
        if blocks_thread and (top := sys._current_frames().get(self.thread.ident or 0)):
            frames = list(traceback.walk_stack(top))[::-1]
        return "".join(traceback.format_list(agent_frames(traceback.StackSummary.extract(frames))))


class Jobs:
    """Starts and abandons jobs. A sync agent gets a thread for each rollout.

    Async agents share one event loop, as their clients expect. With a concurrency of 1 it is the caller's loop.
    Otherwise it is a separate one, so that the runner's timeouts work even if an agent blocks it.
    """

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread = threading.current_thread()
        self._abandoned: list[Job] = []

    @property
    def stuck(self) -> int:
        """The number of abandoned jobs that still run. Only ending the process stops them."""
        self._abandoned = [job for job in self._abandoned if not job.future.done()]
        return len(self._abandoned)

    def start(
        self, entry: Callable[..., Any], is_async: bool, rollout: AttemptedRollout, resources: NamedResources
    ) -> Job:
        """The job inherits the caller's context, and so its trace."""
        function = functools.partial(entry, rollout.input, resources=resources, rollout=rollout)
        return self._start_async(function) if is_async else self._start_sync(function)

    def _start_sync(self, function: Callable[[], Any]) -> Job:
        def run() -> None:
            try:
                job.future.set_result(JobResult(function()))
            except BaseException as error:
                job.future.set_result(JobResult(error=error))

        thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="agent", daemon=True)
        job = Job(Future(), thread)
        job.thread.start()
        return job

    def _start_async(self, function: Callable[[], Awaitable[Any]]) -> Job:
        async def run() -> None:
            job.task = asyncio.current_task()
            try:
                # It may have been abandoned while another agent blocked the loop.
                job.future.set_result(JobResult(None if job in self._abandoned else await function()))
            except BaseException as error:
                job.future.set_result(JobResult(error=error))

        if self._concurrency == 1:
            job = Job(Future(), threading.current_thread())
            job.task = asyncio.create_task(run())
            return job
        if self._loop is None or not self._loop_thread.is_alive():
            self._loop = asyncio.new_event_loop()
            self._loop.set_default_executor(ThreadPoolExecutor(self._concurrency + 32))  # for asyncio.to_thread
            self._loop_thread = threading.Thread(target=self._loop.run_forever, name="async-agents", daemon=True)
            self._loop_thread.start()
        job = Job(Future(), self._loop_thread)
        asyncio.run_coroutine_threadsafe(run(), self._loop)
        return job

    async def abandon(self, job: Job) -> None:
        self._abandoned.append(job)
        if job.task:
            job.task.get_loop().call_soon_threadsafe(job.task.cancel)
            await asyncio.wait([asyncio.wrap_future(job.future)], timeout=_CANCEL_GRACE_S)
            if not job.future.done() and job.thread is self._loop_thread:
                self._loop = None  # it may be blocked for good, so later rollouts get another


def agent_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """A stack without the frames of ours that lead up to the agent."""
    ours = [index for index, frame in enumerate(stack) if frame.filename.startswith(_CALLERS)]
    return stack[ours[-1] + 1 :] if ours else list(stack)

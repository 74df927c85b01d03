"""Runs agent code in a thread or a task, which can be abandoned at a timeout, and reports how it ended."""

import asyncio
import contextvars
import functools
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agl_ray.emitter import emit_reward
from agl_ray.runner.alarms import allow_alarms_in_threads
from agl_ray.traces.rewards import get_reward_value
from agl_ray.types import AttemptedRollout, AttemptStatus, NamedResources, Span, SpanCoreFields
from agl_ray.types.errors import RewardError, StoreUnavailableError, ToolUnavailableError
from agl_ray.types.statuses import Fault

_CANCEL_GRACE_S = 1.0
_CALLERS = tuple(str(Path(__file__).parents[1] / package) for package in ("runner", "litagent"))
_MAX_ERROR_CHARACTERS = 8000
_BROKEN_CONNECTIONS = {"NetworkError", "ProtocolError", "TimeoutException"}  # by name: there are two httpx libraries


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
        allow_alarms_in_threads()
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


@dataclass(frozen=True)
class Report:
    """How an attempt ended, as the runner tells it to the store."""

    status: AttemptStatus
    spans: list[SpanCoreFields] = field(default_factory=list)
    error_text: str | None = None
    fault: Fault | None = None  # set if a failure is not the model's fault
    error: BaseException | None = None

    @property
    def metadata(self) -> dict[str, Any]:
        return {key: value for key, value in (("error", self.error_text), ("fault", self.fault)) if value}


def report_on(job: JobResult, our_url: str) -> Report:
    if job.error:
        return report_on_error(job.error, fault_of(job.error, our_url))
    try:
        return Report("succeeded", _returned_spans(job.result))
    except (TypeError, ValueError) as error:
        return Report("failed", [], f"The agent's return value cannot be used. {error}", "reward", error)


def _returned_spans(result: Any) -> list[SpanCoreFields]:
    if result is None:
        return []
    if isinstance(result, list):
        from opentelemetry.sdk.trace import ReadableSpan

        kinds = {next((k for k in (Span, SpanCoreFields, ReadableSpan) if isinstance(s, k)), None) for s in result}
        if None in kinds or len(kinds) > 1:
            raise TypeError("A list must hold spans, all of one kind.")
        spans = [Span.from_opentelemetry(span, "", "", 0) for span in result] if ReadableSpan in kinds else result
        for span in spans:
            get_reward_value(span)  # raises on an unusable one
        return list(spans)
    if isinstance(result, dict):
        raise TypeError("It is a dict: return one number, or call emit_reward(parts, primary_key=...).")
    return [emit_reward(result, propagate=False)]


def report_on_error(error: BaseException, fault: Fault | None) -> Report:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = agent_frames(summary.stack)
    text = "".join(summary.format()).rstrip()
    if len(text) > _MAX_ERROR_CHARACTERS:
        half = _MAX_ERROR_CHARACTERS // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    return Report("failed", [], text, fault, error)


def fault_of(error: BaseException, our_url: str) -> Fault | None:
    """Whose fault an error is, or None if it is the agent's. Each request to our proxy has `our_url` in its URL."""
    causes = list(_causes(error, set()))
    if any(isinstance(cause, ToolUnavailableError | StoreUnavailableError) for cause in causes):
        return "infrastructure"
    if any(our_url in _url_of_broken_connection(cause) for cause in causes):
        return "infrastructure"
    return "reward" if any(isinstance(cause, RewardError) for cause in causes) else None


def _url_of_broken_connection(error: Any) -> str:
    if _BROKEN_CONNECTIONS.isdisjoint(kind.__name__ for kind in type(error).__mro__):
        return ""
    try:
        return str(error.request.url)
    except (AttributeError, RuntimeError):  # another library's error, or one that has no request
        return ""


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """The error and all that led to it, since frameworks and task groups wrap what they catch."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for inner in (error.__cause__ or error.__context__, *members):
        yield from _causes(inner, seen)

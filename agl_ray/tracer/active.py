"""Finds the attempt that a span belongs to, while many run in one process."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, Protocol

from agl_ray.types import Span
from agl_ray.types.spans import AnySpan
from agl_ray.utils.concurrency import TRACE, in_background

_open_traces: set["Trace"] = set()
_lock = threading.Lock()


class SpanSink(Protocol):
    """Where a tracer sends finished spans. Every store is one."""

    async def append_spans(self, rollout_id: str, attempt_id: str, spans: Sequence[AnySpan]) -> list[int]: ...


class Trace:
    """The destination of one attempt's spans."""

    def __init__(self, tracer: Any, store: SpanSink | None, rollout_id: str, attempt_id: str) -> None:
        self.tracer, self.rollout_id, self.attempt_id = tracer, rollout_id, attempt_id
        self.spans: list[Span] = []
        self.owns_process = True  # any other rollout that runs in this process has a trace open
        self.open_external_spans = 0  # spans of other libraries that have begun and not ended
        self.proxy_errors: dict[tuple[bool, str], str] = {}  # by (in a judge, model): why the last request failed
        self._store = store
        self._older_threads: set[threading.Thread] = set()
        self._always_alone = False
        self._opener = threading.current_thread()

    def count_external_span(self, change: int) -> None:
        with _lock:
            self.open_external_spans += change

    def record(self, finished: Any, *, store: bool = True) -> None:
        """Adds a finished span of the OpenTelemetry SDK. It waits for the store, to keep spans and calls in order."""
        span = Span.from_opentelemetry(finished, self.rollout_id, self.attempt_id, len(self.spans) + 1)
        if store and self._store:
            write = self._store.append_spans(self.rollout_id, self.attempt_id, [span])
            (span.sequence_id,) = in_background(write).result()
        self.spans.append(span)

    @contextmanager
    def activate(self) -> Iterator[None]:
        with _lock:
            self._always_alone = not _open_traces
            if self._always_alone:
                self._older_threads = set(threading.enumerate())
            for other in _open_traces:
                other._always_alone = False
            _open_traces.add(self)
        token = TRACE.set(self)
        try:
            yield
        finally:
            TRACE.reset(token)
            with _lock:
                _open_traces.remove(self)

    def is_only_owner_of(self, thread: threading.Thread) -> bool:
        """Whether `thread` can be working for no other rollout. The runner's thread also runs other tasks."""
        if self.owns_process and len(_open_traces) == 1:
            return thread is not self._opener
        return self._always_alone and thread not in self._older_threads


def current_trace() -> Trace | None:
    """The trace that the running code is sure to belong to."""
    try:
        return TRACE.get()
    except LookupError:  # a thread that the agent starts does not inherit the context
        with _lock:
            return next((trace for trace in _open_traces if trace.is_only_owner_of(threading.current_thread())), None)


def is_ambiguous_thread() -> bool:
    """Whether the running thread may be working for a rollout, but has no context that says which."""
    with _lock:
        elsewhere = all(trace._opener is not threading.current_thread() for trace in _open_traces)
        return bool(_open_traces) and elsewhere and TRACE not in copy_context()


def active_trace() -> Trace:
    """The trace that an emitter writes to. Only agents emit, so a process's only trace will do for any thread."""
    if trace := current_trace():
        return trace
    with _lock:
        traces = list(_open_traces)
    if not traces:
        raise RuntimeError("No rollout is running. Emit from inside an agent, or pass propagate=False.")
    if len(traces) == 1 and traces[0].owns_process:
        return traces[0]
    raise RuntimeError(
        "This thread could belong to more than one rollout. Start it with the rollout's context, as in "
        "Thread(target=contextvars.copy_context().run, args=(function,)), or use asyncio.to_thread."
    )

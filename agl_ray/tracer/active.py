"""Finds the attempt that a span belongs to, while many run in one process."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, Protocol

from agl_ray.types import Span
from agl_ray.types.spans import AnySpan
from agl_ray.utils.concurrency import TRACE, in_background

_open: set["Trace"] = set()
_lock = threading.Lock()


class SpanSink(Protocol):
    """Where a tracer sends finished spans. Every store is one."""

    async def append_spans(self, rollout_id: str, attempt_id: str, spans: Sequence[AnySpan]) -> list[int]: ...


class Trace:
    """The destination of one attempt's spans."""

    def __init__(self, tracer: Any, store: SpanSink | None, rollout_id: str, attempt_id: str) -> None:
        self.tracer, self.rollout_id, self.attempt_id = tracer, rollout_id, attempt_id
        self.spans: list[Span] = []
        self.owns_process = True  # no code of another rollout runs beside it, unless that has a trace open
        self.open_foreign_spans = 0  # those of other libraries that have begun and not ended
        self.proxy_errors: dict[tuple[bool, str], str] = {}  # why the last request of a kind got no answer from us
        self._store = store
        self._older_threads: set[threading.Thread] = set()
        self._always_alone = False
        self._opener = threading.current_thread()

    def count_foreign_span(self, change: int) -> None:
        with _lock:
            self.open_foreign_spans += change

    def record(self, finished: Any, *, store: bool = True) -> None:
        """Takes a span of the OpenTelemetry SDK. Waiting for the store keeps it in its place among the calls."""
        span = Span.from_opentelemetry(finished, self.rollout_id, self.attempt_id, len(self.spans) + 1)
        if store and self._store:
            write = self._store.append_spans(self.rollout_id, self.attempt_id, [span])
            (span.sequence_id,) = in_background(write).result()
        self.spans.append(span)

    @contextmanager
    def activate(self) -> Iterator[None]:
        with _lock:
            self._always_alone = not _open
            if self._always_alone:
                self._older_threads = set(threading.enumerate())
            for other in _open:
                other._always_alone = False
            _open.add(self)
        token = TRACE.set(self)
        try:
            yield
        finally:
            TRACE.reset(token)
            with _lock:
                _open.remove(self)

    def must_own(self, thread: threading.Thread) -> bool:
        """True when `thread` can be working for no other rollout. The runner's own also runs other tasks."""
        if self.owns_process and len(_open) == 1:
            return thread is not self._opener
        return self._always_alone and thread not in self._older_threads


def current_trace() -> Trace | None:
    """The trace that the running code is sure to belong to."""
    try:
        return TRACE.get()
    except LookupError:  # a thread that the agent starts does not inherit the context
        with _lock:
            return next((trace for trace in _open if trace.must_own(threading.current_thread())), None)


def own_trace() -> Trace | None:
    """The trace, only if the running code has inherited its context."""
    return TRACE.get(None)


def is_lost() -> bool:
    """Whether the running thread may be working for a rollout, but nothing says which."""
    with _lock:
        elsewhere = all(trace._opener is not threading.current_thread() for trace in _open)
        return bool(_open) and elsewhere and TRACE not in copy_context()


def active_trace() -> Trace:
    """The trace for an emitter, which only an agent calls."""
    if trace := current_trace():
        return trace
    with _lock:
        traces = list(_open)
    if not traces:
        raise RuntimeError("No rollout is running. Emit from inside an agent, or pass propagate=False.")
    if len(traces) == 1 and traces[0].owns_process:
        return traces[0]
    raise RuntimeError(
        "This thread could belong to more than one rollout. Start it with the rollout's context, as in "
        "Thread(target=contextvars.copy_context().run, args=(function,)), or use asyncio.to_thread."
    )

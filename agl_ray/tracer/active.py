"""What the running code belongs to: which of the attempts in this process, and which judge or named agent in it.

Each request tells the proxy its judge or agent. The spans say that too, but only after they end, which is too late to
choose the temperature. They also say it by their times, which is wrong for concurrent calls.
"""

import functools
import importlib
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any, Protocol

from agl_ray.traces.tree import agent_name
from agl_ray.types import Span
from agl_ray.types.spans import AnySpan
from agl_ray.utils.concurrency import TRACE, in_background

_open_traces: set["Trace"] = set()
_lock = threading.Lock()
ORIGIN_HEADER = "x-agl-origin"
HTTP_LIBRARIES = "httpx", "httpx2"  # under the OpenAI and Anthropic clients
_PROXY_FAILURES = (429, 500, 503)  # statuses that are not the agent's fault

_enclosing: ContextVar[tuple[Any, ...]] = ContextVar("agl_enclosing", default=())
_in_judge: ContextVar[bool] = ContextVar("agl_in_judge", default=False)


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


@contextmanager
def inside(span: Any, is_judge: bool) -> Iterator[None]:
    """Marks the code that runs within one of our own spans."""
    outer_spans, was_in_judge = _enclosing.get(), _in_judge.get()
    _enclosing.set((*outer_spans, span))
    _in_judge.set(was_in_judge or is_judge)
    try:
        yield
    finally:
        _enclosing.set(outer_spans)
        _in_judge.set(was_in_judge)


def read_origin(header: str | None) -> tuple[bool | None, str | None]:
    """Whether the call is a judge's, and its agent's name, which is empty outside all agents. None is unknown."""
    with suppress(ValueError, RecursionError):
        match json.loads(header or "null"):
            case [bool(in_judge), str() | None as agent]:
                return in_judge, agent
    return None, None


@functools.cache
def instrument_http() -> None:
    for name in HTTP_LIBRARIES:
        with suppress(ImportError):
            _instrument(importlib.import_module(name))


def _instrument(library: Any) -> None:
    original, original_async = library.Client.send, library.AsyncClient.send

    @contextmanager
    def watching(request: Any) -> Iterator[list[Any]]:
        """Adds the origin header. Notes whether the proxy answered, since the agent may swallow the error."""
        responses: list[Any] = []
        trace = TRACE.get(None)  # only code that has inherited a rollout's context
        if trace is None or f"/attempt/{trace.attempt_id}/" not in request.url.path:
            yield responses
            return
        request.headers[ORIGIN_HEADER] = _origin(trace)
        try:
            yield responses
        except (library.NetworkError, library.ProtocolError, library.TimeoutException) as error:
            trace.proxy_errors[_kind_of_call(request)] = repr(error)
            raise
        if (status := responses[0].status_code) in _PROXY_FAILURES:
            trace.proxy_errors[_kind_of_call(request)] = f"status {status}"
        elif trace.proxy_errors:
            trace.proxy_errors.pop(_kind_of_call(request), None)

    @functools.wraps(original)
    def send(client: Any, request: Any, **options: Any) -> Any:
        with watching(request) as responses:
            responses.append(original(client, request, **options))
        return responses[0]

    @functools.wraps(original_async)
    async def send_async(client: Any, request: Any, **options: Any) -> Any:
        with watching(request) as responses:
            responses.append(await original_async(client, request, **options))
        return responses[0]

    library.Client.send, library.AsyncClient.send = send, send_async


def _kind_of_call(request: Any) -> tuple[bool, str]:
    """Errors are kept by this key, so that a judge's successful call does not clear the policy's failed one."""
    with suppress(ValueError, LookupError, TypeError, RuntimeError):  # a body that is no chat request, or a stream
        return _in_judge.get(), str(json.loads(request.content)["model"])
    return _in_judge.get(), ""


def _origin(trace: Trace) -> str:
    names = (agent_name(span.attributes or {}) for span in reversed(_enclosing.get()))
    # Another library's span may name a nearer agent.
    agent = None if trace.open_external_spans else next(filter(None, names), "")
    return json.dumps([_in_judge.get(), agent])

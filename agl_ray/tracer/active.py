"""Finds the attempt that an emitted span belongs to, while many run in one process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from agl_ray.types import SpanCoreFields

_current: ContextVar["Trace"] = ContextVar("agl_trace")
_open: set["Trace"] = set()
_lock = threading.Lock()


class Trace:
    """The destination of one attempt's spans."""

    def __init__(self, record: Callable[[SpanCoreFields], None]) -> None:
        self.record = record
        self._older_threads: set[threading.Thread] = set()
        self._always_alone = False

    @contextmanager
    def activate(self) -> Iterator[None]:
        with _lock:
            self._always_alone = not _open
            if self._always_alone:
                self._older_threads = set(threading.enumerate())
            for other in _open:
                other._always_alone = False
            _open.add(self)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            with _lock:
                _open.remove(self)

    def must_own(self, thread: threading.Thread) -> bool:
        """True when no other rollout can have started `thread`: none has been open since before it began."""
        return self._always_alone and thread not in self._older_threads


def active_trace() -> Trace:
    if trace := _current.get(None):
        return trace
    # A thread that the agent starts does not inherit the context.
    with _lock:
        traces = list(_open)
    if not traces:
        raise RuntimeError("No rollout is running. Emit from inside an agent, or pass propagate=False.")
    if traces[0].must_own(threading.current_thread()):
        return traces[0]
    raise RuntimeError(
        "This thread could belong to more than one rollout. Start it with the rollout's context, as in "
        "Thread(target=contextvars.copy_context().run, args=(function,)), or use asyncio.to_thread."
    )

"""The tracers. They differ in what they keep of an attempt."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from agl_ray.tracer.active import SpanSink, Trace, current_trace, instrument_http
from agl_ray.types import Span


class Tracer:
    """The base class of tracers. It collects the spans that an agent makes with the `emit_*` functions."""

    stores_spans = True
    keeps_user_spans = False
    keeps_client_calls = False
    worker_id: int | str | None = None
    _store: SpanSink | None = None
    _last: Trace | None = None

    def init(self, *args: Any, **kwargs: Any) -> None:
        """Called when the runner gets its agent."""

    def init_worker(self, worker_id: int | str, store: SpanSink | None = None) -> None:
        self.worker_id, self._store = worker_id, store
        instrument_http()

    def teardown_worker(self, worker_id: int | str) -> None:
        self.worker_id = self._store = None

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        """Called when the runner is torn down."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_store", "_last")}

    @contextmanager
    def lifespan(self, store: SpanSink | None = None) -> Iterator[None]:
        """Sets the tracer up and tears it down, for use without a runner."""
        self.init()
        self.init_worker(0, store)
        try:
            yield
        finally:
            self.teardown_worker(0)
            self.teardown()

    @asynccontextmanager
    async def trace_context(
        self,
        name: str | None = None,
        *,
        store: SpanSink | None = None,
        rollout_id: str | None = None,
        attempt_id: str | None = None,
    ) -> AsyncIterator[Any]:
        """Collects the spans made inside it. Given both ids, it stores each as it ends. Yields an SDK tracer."""
        from opentelemetry.trace import get_tracer

        if (rollout_id is None) != (attempt_id is None):
            raise ValueError("Give both rollout_id and attempt_id, or neither.")
        store = store or self._store
        if rollout_id and store is None:
            raise ValueError("There is no store for this attempt's spans. Pass one here, or to lifespan.")
        sink = store if rollout_id and self.stores_spans else None
        self._last = Trace(self, sink, rollout_id or "", attempt_id or "")
        with self._last.activate():
            yield get_tracer("agl_ray")  # not by `name`: the SDK keeps a tracer for each, for ever

    def get_last_trace(self) -> list[Span]:
        """The spans of the caller's own trace, or else of the newest."""
        own = current_trace()
        trace = own if own and own.tracer is self else self._last
        return list(trace.spans) if trace and self.stores_spans else []

    def get_langchain_handler(self, tags: list[str] | None = None) -> Any:
        return None


class DummyTracer(Tracer):
    """A tracer that keeps no spans. A reward that the agent returns is still stored."""

    stores_spans = False


class OtelTracer(Tracer):
    """A tracer that also keeps the agent's own OpenTelemetry spans. It leaves model calls to a proxy."""

    keeps_user_spans = True

    def init_worker(self, worker_id: int | str, store: SpanSink | None = None) -> None:
        from agl_ray.tracer.sdk import collect_user_spans

        super().init_worker(worker_id, store)
        collect_user_spans()

    def get_langchain_handler(self, tags: list[str] | None = None) -> Any:
        """A LangChain callback that names each chain and graph node, for `agent_match`."""
        from agl_ray.tracer.langchain import ChainSpans

        return ChainSpans()


def get_active_tracer() -> Tracer | None:
    trace = current_trace()
    return trace.tracer if trace else None

"""The LangChain callback of `OtelTracer`. LangChain is optional, so this is imported only on demand."""

from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from opentelemetry import trace as otel

from agl_ray.tracer.active import current_trace
from agl_ray.tracer.sdk import start_span


class ChainSpans(BaseCallbackHandler):
    """Makes a span for each chain and graph node, which names the agent of the model calls inside it."""

    run_inline = True

    def __init__(self) -> None:
        self._trace = current_trace()
        self._open: dict[UUID, Any] = {}

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **details: Any) -> None:
        # A chain that runs inside a graph node takes the node's name.
        name = (details.get("metadata") or {}).get("langgraph_node") or details.get("name") or "chain"
        parent = self._open.get(details.get("parent_run_id") or run_id)
        context = otel.set_span_in_context(parent) if parent else None
        self._open[run_id] = start_span(f"chain.{name}", {"langchain.chain.type": name}, context=context)
        if trace := current_trace() or self._trace:
            trace.count_external_span(1)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **details: Any) -> None:
        if (span := self._open.pop(run_id, None)) and (trace := current_trace() or self._trace):
            span.end()
            trace.count_external_span(-1)
            trace.record(span)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if span := self._open.get(run_id):
            span.set_status(otel.StatusCode.ERROR, repr(error))
        self.on_chain_end(None, run_id=run_id)

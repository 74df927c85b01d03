"""The default tracer."""

from agl_ray.tracer.active import SpanSink
from agl_ray.tracer.base import OtelTracer


class AgentOpsTracer(OtelTracer):
    """An `OtelTracer` that also records the `openai` client's chat calls. It needs no AgentOps package or account."""

    def __init__(self, *, agentops_managed: bool = True, instrument_managed: bool = True, daemon: bool = True) -> None:
        self.keeps_client_calls = instrument_managed

    def init_worker(self, worker_id: int | str, store: SpanSink | None = None) -> None:
        super().init_worker(worker_id, store)
        if self.keeps_client_calls:
            from agl_ray.tracer.openai_client import instrument_openai

            instrument_openai()

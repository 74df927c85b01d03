"""Tracers collect the spans of each attempt."""

from agl_ray.tracer.tracers import AgentOpsTracer, DummyTracer, OtelTracer, Tracer, WeaveTracer, get_active_tracer

__all__ = ["AgentOpsTracer", "DummyTracer", "OtelTracer", "Tracer", "WeaveTracer", "get_active_tracer"]

"""Tracers collect the spans of each attempt."""

from agl_ray.tracer.agentops import AgentOpsTracer
from agl_ray.tracer.base import DummyTracer, OtelTracer, Tracer, get_active_tracer
from agl_ray.tracer.weave import WeaveTracer

__all__ = ["AgentOpsTracer", "DummyTracer", "OtelTracer", "Tracer", "WeaveTracer", "get_active_tracer"]

"""There is no Weave tracer. This says so to a program that imports one."""

from agl_ray.tracer.tracers import WeaveTracer

__all__ = ["WeaveTracer"]

"""Which rollout the running code belongs to."""

from agl_ray.tracer.active import Trace, active_trace

__all__ = ["Trace", "active_trace"]

"""Adapters turn spans into training data."""

from agl_ray.adapter.base import Adapter, OtelTraceAdapter, TraceAdapter, TraceToTripletBase
from agl_ray.adapter.messages import TraceToMessages
from agl_ray.adapter.triplet import LlmProxyTraceToTriplet, RewardMatchPolicy, TracerTraceToTriplet

__all__ = [
    "Adapter",
    "LlmProxyTraceToTriplet",
    "OtelTraceAdapter",
    "RewardMatchPolicy",
    "TraceAdapter",
    "TraceToMessages",
    "TraceToTripletBase",
    "TracerTraceToTriplet",
]

"""The public records. Those that only training needs are in `agl_ray.types.training`."""

from agl_ray.types.attributes import Attributes
from agl_ray.types.errors import InputError, RunError
from agl_ray.types.hooks import ExecutionEvent, Hook
from agl_ray.types.resources import LLM, NamedResources, PromptTemplate, ProxyLLM, Resource, ResourcesUpdate
from agl_ray.types.rollouts import (
    Attempt,
    AttemptedRollout,
    AttemptStatus,
    Dataset,
    EnqueueRolloutRequest,
    PaginatedResult,
    Rollout,
    RolloutConfig,
    RolloutMode,
    RolloutRawResult,
    RolloutStatus,
    Worker,
    WorkerStatus,
)
from agl_ray.types.spans import Event, Link, OtelResource, Span, SpanContext, SpanCoreFields, TraceStatus, Triplet

__all__ = [
    "LLM",
    "Attempt",
    "AttemptStatus",
    "AttemptedRollout",
    "Attributes",
    "Dataset",
    "EnqueueRolloutRequest",
    "Event",
    "ExecutionEvent",
    "Hook",
    "InputError",
    "Link",
    "NamedResources",
    "OtelResource",
    "PaginatedResult",
    "PromptTemplate",
    "ProxyLLM",
    "Resource",
    "ResourcesUpdate",
    "Rollout",
    "RolloutConfig",
    "RolloutMode",
    "RolloutRawResult",
    "RolloutStatus",
    "RunError",
    "Span",
    "SpanContext",
    "SpanCoreFields",
    "TraceStatus",
    "Triplet",
    "Worker",
    "WorkerStatus",
]

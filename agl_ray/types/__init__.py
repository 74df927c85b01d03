"""The public records. Those that only training needs are in `agl_ray.types.training`."""

from agl_ray.types.errors import InputError, RunError
from agl_ray.types.resources import LLM, NamedResources, PromptTemplate, ProxyLLM, ResourcesUpdate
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
    RolloutStatus,
    Worker,
)
from agl_ray.types.spans import Span, SpanCoreFields, TraceStatus

__all__ = [
    "LLM",
    "Attempt",
    "AttemptStatus",
    "AttemptedRollout",
    "Dataset",
    "EnqueueRolloutRequest",
    "InputError",
    "NamedResources",
    "PaginatedResult",
    "PromptTemplate",
    "ProxyLLM",
    "ResourcesUpdate",
    "Rollout",
    "RolloutConfig",
    "RolloutMode",
    "RolloutStatus",
    "RunError",
    "Span",
    "SpanCoreFields",
    "TraceStatus",
    "Worker",
]

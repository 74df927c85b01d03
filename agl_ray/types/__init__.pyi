from .errors import InputError as InputError, RunError as RunError, ToolUnavailableError as ToolUnavailableError
from .resources import (
    LLM as LLM,
    NamedResources as NamedResources,
    PromptTemplate as PromptTemplate,
    ProxyLLM as ProxyLLM,
    Resource as Resource,
    ResourcesUpdate as ResourcesUpdate,
    ResourceUnion as ResourceUnion,
)
from .rollouts import (
    Attempt as Attempt,
    AttemptedRollout as AttemptedRollout,
    Dataset as Dataset,
    EnqueueRolloutRequest as EnqueueRolloutRequest,
    ExecutionEvent as ExecutionEvent,
    Hook as Hook,
    PaginatedResult as PaginatedResult,
    Rollout as Rollout,
    RolloutConfig as RolloutConfig,
    RolloutMode as RolloutMode,
    RolloutRawResult as RolloutRawResult,
    TaskInput as TaskInput,
    Worker as Worker,
)
from .spans import (
    Attributes as Attributes,
    Event as Event,
    Link as Link,
    OtelResource as OtelResource,
    Span as Span,
    SpanContext as SpanContext,
    SpanCoreFields as SpanCoreFields,
    TraceStatus as TraceStatus,
    Triplet as Triplet,
)
from .statuses import AttemptStatus as AttemptStatus, RolloutStatus as RolloutStatus, WorkerStatus as WorkerStatus

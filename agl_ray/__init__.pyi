# The public API: what type checkers see, and what `__init__.py` imports on first use.
from .adapter import (
    Adapter as Adapter,
    LlmProxyTraceToTriplet as LlmProxyTraceToTriplet,
    OtelTraceAdapter as OtelTraceAdapter,
    RewardMatchPolicy as RewardMatchPolicy,
    TraceAdapter as TraceAdapter,
    TracerTraceToTriplet as TracerTraceToTriplet,
    TraceToMessages as TraceToMessages,
    TraceToTripletBase as TraceToTripletBase,
)
from .algorithm import (
    APO as APO,
    EMPO2 as EMPO2,
    GRPO as GRPO,
    PPO as PPO,
    SFT as SFT,
    VERL as VERL,
    Algorithm as Algorithm,
    Baseline as Baseline,
    Distill as Distill,
    FastAlgorithm as FastAlgorithm,
    GiGPO as GiGPO,
    algo as algo,
)
from .config.schema import Section as Section
from .emitter import (
    emit_annotation as emit_annotation,
    emit_exception as emit_exception,
    emit_message as emit_message,
    emit_object as emit_object,
    emit_reward as emit_reward,
    emit_tips as emit_tips,
    find_final_reward as find_final_reward,
    find_reward_spans as find_reward_spans,
    get_message_value as get_message_value,
    get_object_value as get_object_value,
    get_reward_value as get_reward_value,
    get_rewards_from_span as get_rewards_from_span,
    is_reward_span as is_reward_span,
    operation as operation,
    reward as reward,
)
from .execution import (
    ClientServerExecutionStrategy as ClientServerExecutionStrategy,
    ExecutionStrategy as ExecutionStrategy,
    SharedMemoryExecutionStrategy as SharedMemoryExecutionStrategy,
    ThreadingEvent as ThreadingEvent,
)
from .litagent import (
    FunctionalLitAgent as FunctionalLitAgent,
    LitAgent as LitAgent,
    llm_rollout as llm_rollout,
    prompt_rollout as prompt_rollout,
    rollout as rollout,
)
from .litagent.command import CommandAgent as CommandAgent, run_command as run_command
from .llm_proxy import LLMProxy as LLMProxy, ModelConfig as ModelConfig
from .runner import LitAgentRunner as LitAgentRunner, Runner as Runner
from .store import (
    InMemoryLightningStore as InMemoryLightningStore,
    LightningStore as LightningStore,
    LightningStoreClient as LightningStoreClient,
    LightningStoreServer as LightningStoreServer,
    LightningStoreThreaded as LightningStoreThreaded,
    SqliteLightningStore as SqliteLightningStore,
)
from .store.mongo import MongoLightningStore as MongoLightningStore
from .tracer import (
    AgentOpsTracer as AgentOpsTracer,
    DummyTracer as DummyTracer,
    OtelTracer as OtelTracer,
    Tracer as Tracer,
    WeaveTracer as WeaveTracer,
    get_active_tracer as get_active_tracer,
)
from .trainer import BackgroundRun as BackgroundRun, Trainer as Trainer
from .training.rl.objective import LossTerm as LossTerm
from .types import (
    LLM as LLM,
    Attempt as Attempt,
    AttemptedRollout as AttemptedRollout,
    AttemptStatus as AttemptStatus,
    Attributes as Attributes,
    Dataset as Dataset,
    EnqueueRolloutRequest as EnqueueRolloutRequest,
    Event as Event,
    ExecutionEvent as ExecutionEvent,
    Hook as Hook,
    InputError as InputError,
    Link as Link,
    NamedResources as NamedResources,
    OtelResource as OtelResource,
    PaginatedResult as PaginatedResult,
    PromptTemplate as PromptTemplate,
    ProxyLLM as ProxyLLM,
    Resource as Resource,
    ResourcesUpdate as ResourcesUpdate,
    ResourceUnion as ResourceUnion,
    Rollout as Rollout,
    RolloutConfig as RolloutConfig,
    RolloutMode as RolloutMode,
    RolloutRawResult as RolloutRawResult,
    RolloutStatus as RolloutStatus,
    RunError as RunError,
    Span as Span,
    SpanContext as SpanContext,
    SpanCoreFields as SpanCoreFields,
    TaskInput as TaskInput,
    ToolUnavailableError as ToolUnavailableError,
    TraceStatus as TraceStatus,
    Triplet as Triplet,
    Worker as Worker,
    WorkerStatus as WorkerStatus,
)
from .utils.logs import (
    configure_logger as configure_logger,
    setup_logging as setup_logging,
    setup_module_logging as setup_module_logging,
)
from .utils.otel import make_link_attributes as make_link_attributes, make_tag_attributes as make_tag_attributes

__version__: str

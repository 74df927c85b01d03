"""Tasks, their rollouts and attempts, the workers that run them, and hooks round them. Times are epoch seconds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, Protocol, TypeVar

from pydantic import BaseModel, Field

from agl_ray.types.spans import Span
from agl_ray.types.statuses import AttemptStatus, RolloutStatus, WorkerStatus

MAX_TASK_BYTES = 16 * 2**20
MAX_TASK_DEPTH = 64
STEP_KEYS = ("global_steps", "train_mode")  # an algorithm may add these to a task, which stays the same task
SOURCE = "source"  # the key of a rollout's metadata that names its task's source
T_co = TypeVar("T_co", covariant=True)

TaskInput = Any  # a task is any JSON value
RolloutMode = Literal["train", "val", "test"]
RolloutRawResult = float | Sequence[Any] | None  # what an agent returns: a reward, spans, or nothing


class Dataset(Protocol[T_co]):
    """Tasks by index. A list qualifies, and so does a Hugging Face data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> T_co: ...


def encode_task(task: Any) -> str:
    """The task as JSON. Raises ValueError, saying why, if it would not reach the agent as it is."""
    level = [task]
    for _ in range(MAX_TASK_DEPTH + 1):
        dicts = [value for value in level if isinstance(value, dict)]
        if odd_keys := [key for value in dicts for key in value if not isinstance(key, str)]:
            raise ValueError(f"its key {odd_keys[0]!r} is not a string")
        lists = [value for value in level if isinstance(value, list | tuple)]
        level = [item for items in (*lists, *(value.values() for value in dicts)) for item in items]
        if not level:
            break
        if len(level) > MAX_TASK_BYTES:
            raise ValueError(f"it is larger than {MAX_TASK_BYTES >> 20} MiB")
    else:
        raise ValueError(f"it is nested more than {MAX_TASK_DEPTH} deep")
    try:
        text = json.dumps(task, allow_nan=False)
    except (TypeError, ValueError) as error:
        if "of type bytes" in str(error):
            raise ValueError("it holds bytes that are not JSON, nor a table's image that can be read") from None
        raise ValueError(f"it is not JSON ({error}); use strings, finite numbers, lists and dicts") from None
    if len(text) > MAX_TASK_BYTES:
        raise ValueError(f"it is larger than {MAX_TASK_BYTES >> 20} MiB; pass a path and let the agent read the file")
    return text


class RolloutConfig(BaseModel):
    """When an attempt is given up, and after which statuses it is retried. `max_attempts` includes the first."""

    timeout_seconds: float | None = None
    unresponsive_seconds: float | None = None
    max_attempts: int = Field(default=1, ge=1)
    retry_condition: list[AttemptStatus] = Field(default_factory=list)


class EnqueueRolloutRequest(BaseModel):
    """One rollout to queue with `enqueue_many_rollouts`."""

    input: Any
    mode: RolloutMode | None = None
    resources_id: str | None = None
    config: RolloutConfig | None = None
    metadata: dict[str, Any] | None = None


class Attempt(BaseModel):
    """One try at a rollout. `sequence_id` counts the rollout's attempts from 1."""

    rollout_id: str
    attempt_id: str
    sequence_id: int
    start_time: float
    end_time: float | None = None
    status: AttemptStatus = "preparing"
    worker_id: str | None = None
    last_heartbeat_time: float | None = None
    metadata: dict[str, Any] | None = None


class Rollout(BaseModel):
    """One run of the agent on one task, which may take several attempts."""

    rollout_id: str
    input: Any
    start_time: float
    end_time: float | None = None
    mode: RolloutMode | None = None
    resources_id: str | None = None
    status: RolloutStatus = "queuing"
    config: RolloutConfig = Field(default_factory=RolloutConfig)
    metadata: dict[str, Any] | None = None


class AttemptedRollout(Rollout):
    """A rollout with its current attempt, as runners and agents get it."""

    attempt: Attempt


AnyRollout = Annotated[AttemptedRollout | Rollout, Field(union_mode="left_to_right")]


class Worker(BaseModel):
    """What the store knows about a runner: its state, its heartbeats and its current attempt."""

    worker_id: str
    status: WorkerStatus = "unknown"
    heartbeat_stats: dict[str, Any] | None = None
    last_heartbeat_time: float | None = None
    last_dequeue_time: float | None = None
    last_busy_time: float | None = None
    last_idle_time: float | None = None
    current_rollout_id: str | None = None
    current_attempt_id: str | None = None


@dataclass(frozen=True)
class PaginatedResult(Sequence[T_co], Generic[T_co]):  # without Generic, pydantic leaves the items as dicts
    """One page of a query. `total` counts the matches on all pages."""

    items: Sequence[T_co]
    limit: int
    offset: int
    total: int

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self.items[index]

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, PaginatedResult) else list(self.items) == other


class Hook:
    """Callbacks round each attempt: override any of them. An exception in one is logged, and the attempt goes on."""

    async def on_rollout_start(self, *, agent: Any, runner: Any, rollout: AttemptedRollout) -> None:
        """Before the trace opens."""

    async def on_trace_start(self, *, agent: Any, runner: Any, tracer: Any, rollout: AttemptedRollout) -> None:
        """Inside the trace, before the agent runs."""

    async def on_trace_end(self, *, agent: Any, runner: Any, tracer: Any, rollout: AttemptedRollout) -> None:
        """Inside the trace, if the agent returned."""

    async def on_rollout_end(self, *, agent: Any, runner: Any, rollout: AttemptedRollout, spans: list[Span]) -> None:
        """Always, before the attempt is marked as ended. `spans` include the returned reward."""


class ExecutionEvent(Protocol):
    """The signal that stops a runner: an event of `threading`, `multiprocessing` or `asyncio`."""

    def is_set(self) -> bool: ...

"""Callbacks round each attempt, and the signal that stops a runner."""

from typing import Any, Protocol

from agl_ray.types.rollouts import AttemptedRollout
from agl_ray.types.spans import Span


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

"""The base class of agents."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from agl_ray.types import AttemptedRollout, NamedResources, RolloutMode, SpanCoreFields

T = TypeVar("T")
RolloutResult = float | Sequence[SpanCoreFields] | None


class LitAgent(Generic[T]):
    """Override `rollout` or `rollout_async`. Each rollout gets a copy of the agent, so state may live on `self`."""

    def rollout(self, task: T, resources: NamedResources, rollout: AttemptedRollout) -> RolloutResult:
        """Runs one task. Returns its reward, or None after calling `emit_reward`."""
        raise NotImplementedError(f"{type(self).__name__} must override rollout or rollout_async.")

    async def rollout_async(self, task: T, resources: NamedResources, rollout: AttemptedRollout) -> RolloutResult:
        raise NotImplementedError(f"{type(self).__name__} must override rollout or rollout_async.")

    def training_rollout(self, task: T, resources: NamedResources, rollout: AttemptedRollout) -> RolloutResult:
        return self.rollout(task, resources=resources, rollout=rollout)

    def validation_rollout(self, task: T, resources: NamedResources, rollout: AttemptedRollout) -> RolloutResult:
        return self.rollout(task, resources=resources, rollout=rollout)

    async def training_rollout_async(
        self, task: T, resources: NamedResources, rollout: AttemptedRollout
    ) -> RolloutResult:
        return await self.rollout_async(task, resources=resources, rollout=rollout)

    async def validation_rollout_async(
        self, task: T, resources: NamedResources, rollout: AttemptedRollout
    ) -> RolloutResult:
        return await self.rollout_async(task, resources=resources, rollout=rollout)

    def is_async(self) -> bool:
        return any(overrides(self, f"{prefix}rollout_async") for prefix in ("", "training_", "validation_"))


def overrides(agent: LitAgent[Any], method: str) -> bool:
    return getattr(type(agent), method) is not getattr(LitAgent, method)


def entry_point(agent: LitAgent[Any], mode: RolloutMode | None) -> Callable[..., Any]:
    """The method that runs a rollout in `mode`."""
    name = "training_rollout" if mode == "train" else "validation_rollout"
    return getattr(agent, f"{name}_async" if agent.is_async() else name)

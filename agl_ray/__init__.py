"""Reinforcement learning for any LLM agent, native to Ray.

Names are imported on first use, so an agent's process loads no torch, transformers or Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agl_ray.algorithm import GRPO
    from agl_ray.emitter import emit_reward
    from agl_ray.litagent import LitAgent, rollout
    from agl_ray.trainer import Trainer
    from agl_ray.types import (
        LLM,
        Attempt,
        AttemptedRollout,
        InputError,
        NamedResources,
        ProxyLLM,
        Rollout,
        RolloutConfig,
        RunError,
    )

__all__ = [
    "GRPO",
    "LLM",
    "Attempt",
    "AttemptedRollout",
    "InputError",
    "LitAgent",
    "NamedResources",
    "ProxyLLM",
    "Rollout",
    "RolloutConfig",
    "RunError",
    "Trainer",
    "emit_reward",
    "rollout",
]

_PACKAGES = {
    "GRPO": "algorithm",
    "LitAgent": "litagent",
    "Trainer": "trainer",
    "emit_reward": "emitter",
    "rollout": "litagent",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PACKAGES.get(name, 'types')}"), name)


def __dir__() -> list[str]:
    return __all__

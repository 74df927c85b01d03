"""The reward functions, at the path that Agent Lightning programs import them from.

Importing this module rebinds `agl_ray.reward` from the decorator to the module, so the module is made callable.
"""

import sys
from types import ModuleType

from agl_ray.emitter import emit_reward, reward
from agl_ray.traces.rewards import (
    find_final_reward,
    find_reward_spans,
    get_reward_value,
    get_rewards_from_span,
    is_reward_span,
)

__all__ = [
    "emit_reward",
    "find_final_reward",
    "find_reward_spans",
    "get_reward_value",
    "get_rewards_from_span",
    "is_reward_span",
    "reward",
]


class _Callable(ModuleType):
    __call__ = staticmethod(reward)


sys.modules[__name__].__class__ = _Callable

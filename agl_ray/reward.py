"""The reward functions, at the path that older programs import.

Importing it makes `agl_ray.reward` this module and no longer the decorator, so the module can be called as that.
"""

import sys
from types import ModuleType

from agl_ray.emitter import (
    emit_reward,
    find_final_reward,
    find_reward_spans,
    get_reward_value,
    get_rewards_from_span,
    is_reward_span,
    reward,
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

"""What an agent calls to report on its rollout, and the readers of those spans."""

from agl_ray.emitter.annotations import (
    emit_annotation,
    emit_exception,
    emit_message,
    emit_object,
    emit_tips,
    get_message_value,
    get_object_value,
)
from agl_ray.emitter.operations import operation
from agl_ray.emitter.rewards import emit_reward, reward
from agl_ray.traces.rewards import (
    find_final_reward,
    find_reward_spans,
    get_reward_value,
    get_rewards_from_span,
    is_reward_span,
)

__all__ = [
    "emit_annotation",
    "emit_exception",
    "emit_message",
    "emit_object",
    "emit_reward",
    "emit_tips",
    "find_final_reward",
    "find_reward_spans",
    "get_message_value",
    "get_object_value",
    "get_reward_value",
    "get_rewards_from_span",
    "is_reward_span",
    "operation",
    "reward",
]

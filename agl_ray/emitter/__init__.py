"""What an agent calls to report on its rollout."""

from agl_ray.emitter.reward import emit_reward, find_final_reward, get_reward_value

__all__ = ["emit_reward", "find_final_reward", "get_reward_value"]

"""Group-in-Group Policy Optimisation (arXiv 2505.10978)."""

from dataclasses import replace

import numpy as np

from agl_ray.algorithm.grpo import GRPO
from agl_ray.training.rl.advantages import Advantages, call_rewards, step_advantages
from agl_ray.types.training import Outcome


class GiGPO(GRPO):
    """To its episode's advantage, a call adds how it fared against the group's calls that saw the same observation."""

    _name = "gigpo"

    def _within(self, group: list[Outcome]) -> Advantages:
        settings = self.config.algorithm
        episodes = super()._within([replace(each, reward=sum(call_rewards(each))) for each in group]).values()
        steps = step_advantages(
            group, settings.gamma, settings.step_similarity, settings.divide_by_std, settings.intrinsic_coef
        )
        advantages = {
            outcome: tuple(np.add(episode, np.multiply(settings.step_weight, step)).tolist())
            for outcome, episode, step in zip(group, episodes, steps, strict=True)
        }
        # Discounting, or a step that nothing else saw, could lift a failed episode's call above a finished one's.
        finished = [each for each in group if each.ending == "finished"]
        failure_reward = self.config.rollout.failure_reward
        if finished and (failure_reward is None or all(failure_reward <= (each.reward or 0) for each in finished)):
            cap = min(min(advantages[each]) for each in finished)
            for failed in (each for each in group if each.ending == "failed"):
                advantages[failed] = tuple(min(advantage, cap) for advantage in advantages[failed])
        return dict(advantages)

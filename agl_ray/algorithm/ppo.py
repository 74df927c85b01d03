"""Proximal Policy Optimisation, with a critic."""

from agl_ray.algorithm.grpo import GRPO
from agl_ray.training.rl.advantages import Advantages, bonuses, call_rewards
from agl_ray.types.training import Outcome


class PPO(GRPO):
    """Makes a token more likely if what followed it earned more than the critic expected."""

    _name = "ppo"

    def _within(self, group: list[Outcome]) -> Advantages:
        """Only each call's reward: the learner has the critic, and makes advantages of them."""
        weight = self.config.algorithm.intrinsic_coef
        return {each: tuple(map(sum, zip(call_rewards(each), bonuses(each, weight), strict=True))) for each in group}

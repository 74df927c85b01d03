"""Group Relative Policy Optimisation."""

from collections.abc import Sequence

from agl_ray.algorithm.policy_gradient import PolicyGradient
from agl_ray.rl.advantages import grpo_credits
from agl_ray.types.training import Credit, Group


class GRPO(PolicyGradient):
    """Runs each task several times, and makes the rollouts that beat their group's mean more likely."""

    def assign_credit(self, groups: Sequence[Group]) -> dict[str, Credit]:
        return grpo_credits(groups, self.config.rollout.failure_reward)
